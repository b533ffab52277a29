"""Finds the tokens that a grammar forces."""

from collections.abc import Set

from llguidance import LLMatcher


def get_forced_tokens(matcher: LLMatcher, last_token: int, stop_tokens: Set[int]) -> list[int]:
    """Tokens that must follow `last_token`, if any. Where only stop tokens are allowed, one of them."""
    if forced := matcher.compute_ff_tokens():
        return forced
    # Where a token may repeat there is a choice, which spares free text the cost of a mask.
    if not matcher.is_stopped() and matcher.validate_tokens([last_token]):
        return []
    if matcher.is_error():
        return []
    return get_bitmask_forced_tokens(matcher.compute_bitmask(), stop_tokens)


def get_bitmask_forced_tokens(bitmask: bytes, stop_tokens: Set[int]) -> list[int]:
    """The only token that `bitmask` allows, if there is one. All stop tokens count as one token."""
    allowed = int.from_bytes(bitmask, "little")
    allowed_count = allowed.bit_count()
    if allowed_count == 1:
        return [allowed.bit_length() - 1]
    allowed_stop_tokens = [token for token in sorted(stop_tokens) if allowed >> token & 1]
    return allowed_stop_tokens[:1] if len(allowed_stop_tokens) == allowed_count else []


def consume_forced_tokens(
    matcher: LLMatcher, last_token: int, stop_tokens: Set[int], limit: int
) -> list[int]:
    """Advance `matcher` over up to `limit` forced tokens. A stop token ends the run and is not consumed."""
    run: list[int] = []
    while len(run) < limit and (forced := get_forced_tokens(matcher, last_token, stop_tokens)):
        forced = forced[: limit - len(run)]
        stop_index = next((index for index, token in enumerate(forced) if token in stop_tokens), len(forced))
        consumed_count = matcher.try_consume_tokens(forced[:stop_index])
        run += forced[:consumed_count]
        if consumed_count < len(forced):
            return [*run, forced[stop_index]] if consumed_count == stop_index else run
        last_token = run[-1]
    return run
