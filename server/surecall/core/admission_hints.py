"""Hints from a frontend to a worker's admission control, in `vllm_xargs`. Stock vLLM ignores them."""

from collections.abc import Iterable

CALL_MARKERS = "surecall_call_markers"
"""The token sequences that open a tool call, as `encode_call_markers` writes them."""
REJECT_IF_FULL = "surecall_reject_if_full"
"""Fail with `NO_CAPACITY` instead of holding the request, so that the frontend can try another worker."""
NO_CAPACITY = "surecall: no KV cache capacity"


def _encode_tokens(token_ids: Iterable[int]) -> str:
    return f" {' '.join(map(str, token_ids))} "


def encode_call_markers(markers: Iterable[Iterable[int]]) -> str:
    return "|".join(map(_encode_tokens, markers))


def has_call_marker(token_ids: Iterable[int], encoded_markers: str) -> bool:
    output = _encode_tokens(token_ids)
    return any(marker in output for marker in encoded_markers.split("|") if marker)


def get_tenant(cache_salt: str | None) -> str:
    """Return the API key's part of `cache_salt`. The client's part follows a "."."""
    return (cache_salt or "").partition(".")[0]
