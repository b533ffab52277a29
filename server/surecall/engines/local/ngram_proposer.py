"""Draft tokens by prompt lookup. Arguments and responses often repeat part of the context."""

from collections.abc import Iterator

import numpy as np

_MAX_MATCH_LENGTH = 8
_MAX_CANDIDATES = 8


def find_continuations(tokens: list[int], length: int) -> Iterator[list[int]]:
    """The tokens after earlier occurrences of the last tokens: longer matches first, then later ones."""
    history = np.array(tokens)
    ends = np.arange(len(tokens) - 1)
    match_lengths = np.zeros_like(ends)
    for offset in range(min(_MAX_MATCH_LENGTH, len(ends))):
        ends = ends[ends >= offset]
        ends = ends[history[ends - offset] == history[-1 - offset]]
        match_lengths[ends] += 1
    match_ends = np.flatnonzero(match_lengths)
    ranked_ends = match_ends[np.argsort(match_lengths[match_ends], kind="stable")][::-1]
    for end in ranked_ends[:_MAX_CANDIDATES]:
        yield tokens[end + 1 : end + 1 + length]
