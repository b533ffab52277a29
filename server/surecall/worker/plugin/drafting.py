"""Drafts of variable length, from tokens that the grammar forces and tokens that a lookup predicts."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from cachetools import LRUCache
from llguidance import LLMatcher

from surecall.schema.forced_tokens import consume_forced_tokens, get_forced_tokens
from surecall.worker.plugin.token_index import MAX_MATCH_LENGTH, SEPARATOR, TokenIndex

MAX_FORCED_TOKENS = 256
MAX_HISTORY_TOKENS = 256 << 10
MAX_CORPUS_TOKENS = 512 << 10
MAX_TOTAL_CORPUS_TOKENS = 8 << 20
"""Over all cache salts, at up to 40 bytes a token."""


@dataclass(slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    """For each token, the estimated probability that it and all before it are accepted."""
    final_run: list[int] = field(default_factory=list)
    """The rest of the output up to its stop token, if all of it is forced. It needs no verification."""


class CorpusCache:
    """Earlier outputs by cache salt. Acceptance shows in timing, so keys must not share them."""

    def __init__(self) -> None:
        self._corpora = LRUCache[str | None, TokenIndex](
            MAX_TOTAL_CORPUS_TOKENS, lambda index: index.capacity
        )
        self._empty_corpus = TokenIndex(MAX_CORPUS_TOKENS)
        # Compile now, and not during the first request.
        self._empty_corpus.predict_tokens(self._empty_corpus, [], 1.0, 1.0, 1)

    def get_corpus(self, cache_salt: str | None) -> TokenIndex:
        return self._corpora.get(cache_salt, self._empty_corpus)

    def add_output(self, cache_salt: str | None, tokens: Sequence[int], prompt_length: int) -> None:
        """`tokens` include the prompt, whose end is the context of the output's first tokens."""
        corpus = self._corpora.pop(cache_salt, None) or TokenIndex(MAX_CORPUS_TOKENS)
        corpus.extend([SEPARATOR, *tokens[max(0, prompt_length - MAX_MATCH_LENGTH // 4) :]])
        self._corpora[cache_salt] = corpus


@dataclass(slots=True, kw_only=True)
class Drafter:
    """Drafts for one request."""

    matcher: LLMatcher | None
    stop_tokens: Set[int]
    uses_forced_tokens: bool
    history: TokenIndex | None = None
    """The request's tokens, or None to draft without lookups."""

    def propose_draft(self, last_token: int, corpus: TokenIndex, min_probability: float, limit: int) -> Draft:
        """Up to `limit` tokens that the grammar accepts after `last_token`. The matcher is left unchanged."""
        draft, probability, matcher = Draft(), 1.0, self.matcher
        tokens, probabilities = draft.tokens, draft.probabilities
        rollback_count = 0
        while len(tokens) < limit:
            previous = tokens[-1] if tokens else last_token
            if matcher and self.uses_forced_tokens and get_forced_tokens(matcher, previous, self.stop_tokens):
                if matcher is self.matcher:
                    # llguidance cannot roll back over a forced token that the grammar names by id.
                    matcher = matcher.deep_copy()
                run = consume_forced_tokens(matcher, previous, self.stop_tokens, MAX_FORCED_TOKENS)
                if run and run[-1] in self.stop_tokens:
                    # After predicted tokens the run is left out, since the next step finds it again.
                    draft.final_run = [] if tokens else run
                    break
                tokens += run[: limit - len(tokens)]
                probabilities += [probability] * (len(tokens) - len(probabilities))
            elif tokens:
                break
            if self.history is None:
                break
            predicted, cumulative = self.history.predict_tokens(
                corpus, tokens, probability, min_probability, limit - len(tokens)
            )
            predicted = cut_at_stop_token(predicted, self.stop_tokens)
            count = matcher.try_consume_tokens(predicted) if matcher and predicted else len(predicted)
            if not count:
                break
            rollback_count += count if matcher is self.matcher else 0
            tokens += predicted[:count]
            probabilities += cumulative[:count]
            probability = probabilities[-1]
        if self.matcher and rollback_count:
            self.matcher.rollback(rollback_count)
        return draft


def cut_at_stop_token(tokens: list[int], stop_tokens: Set[int]) -> list[int]:
    if stop_tokens.isdisjoint(tokens):
        return tokens
    return tokens[: next(index for index, token in enumerate(tokens) if token in stop_tokens)]


def select_uniform_length(drafts: list[Draft], lengths: Set[int], min_probability: float) -> int:
    """The one of `lengths` that yields the most, if every draft must be cut or padded to it."""
    return max(
        sorted(lengths),
        key=lambda length: sum(
            sum(draft.probabilities[:length]) - min_probability * length for draft in drafts
        ),
    )
