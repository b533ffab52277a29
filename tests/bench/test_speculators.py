"""The CPU model of vLLM's suffix speculator.

The expected values are worked out by hand from the kernels in vllm/v1/worker/gpu/spec_decode/suffix.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from surecall.bench.simulator.speculators import SuffixSpeculator, allocate_draft_budget


def build_sequence(tokens, prompt_length=0, request_id="request"):
    return SimpleNamespace(id=request_id, tokens=tokens, prompt_length=prompt_length)


def build_speculator(*documents, max_match_length=24):
    speculator = SuffixSpeculator(draft_length=3, max_match_length=max_match_length)
    for document in documents:
        speculator.add_output(build_sequence(document))
    return speculator


def propose_valid_tokens(speculator, tokens):
    draft = speculator.propose_draft(build_sequence(tokens))
    return draft.tokens[: draft.valid_count]


@pytest.mark.parametrize(
    ("tokens", "max_match_length", "expected"),
    [
        pytest.param([1, 2, 7, 8, 9, 2, 5, 1, 2], 24, [7, 8, 9], id="longest match"),
        pytest.param([1, 2, 7, 8, 9, 2, 5, 1, 2], 1, [5, 1, 2], id="match length limit"),
        pytest.param([2, 7, 3, 2, 8, 4, 2], 24, [8, 4, 2], id="latest of equal matches"),
        pytest.param([5, 5, 5], 24, [5], id="overlapping match"),
        pytest.param([1, 2, 3], 24, [], id="no match"),
    ],
)
def test_draft_continues_the_best_match_in_the_history(tokens, max_match_length, expected):
    assert propose_valid_tokens(build_speculator(max_match_length=max_match_length), tokens) == expected


def test_short_draft_is_padded_with_the_last_token_at_zero_confidence():
    draft = build_speculator([1, 2, 7]).propose_draft(build_sequence([1, 2]))
    assert (draft.tokens, draft.confidences) == ([7, 2, 2], [0.5, 0, 0])


@pytest.mark.parametrize(
    ("documents", "tokens", "expected"),
    [
        pytest.param([[1, 2, 7, 8, 9, 6]], [1, 2], [7, 8, 9], id="key of two tokens"),
        pytest.param([[1, 2, 7, 8, 9]], [3, 2], [], id="one token is no key"),
        pytest.param([[1, 2, 7], [1, 2, 7], [1, 2, 8]], [1, 2], [7], id="majority"),
        pytest.param([[1, 2, 7], [1, 2, 8]], [1, 2], [8], id="tied vote goes to the newest"),
        pytest.param([[1, 2, 7, 1, 2, 8]], [1, 2], [8], id="one entry per document and key"),
        pytest.param([[1, 2, 7]] * 8 + [[1, 2, 8]] * 5, [1, 2], [8], id="eight slots per key"),
        # Length 2 scores (2 + 2 + 2) / 3, and length 3 scores 1 / 1.
        pytest.param([[1, 2, 7, 8, 9]] * 2 + [[3, 1, 2, 5]], [3, 1, 2], [7, 8, 9], id="highest score"),
        # Length 2 scores (2 + 1) / 3, and length 3 scores 1 / 1.
        pytest.param(
            [[1, 2, 7, 8], [1, 2, 7], [3, 1, 2, 5]], [3, 1, 2], [5], id="tied score goes to the longer"
        ),
        # Length 4 scores 1 / 1. Length 2 scores (1 + 1 + 1) / 2, or (2 + 0) / 3 with a duplicate.
        pytest.param([[4, 3, 1, 2, 5], [1, 2, 7, 8, 9]], [4, 3, 1, 2], [7, 8, 9], id="both keys vote once"),
        pytest.param([[1, 2, 7]], [1, 2, 5, 1, 2], [5, 1, 2], id="equal length goes to the history"),
        pytest.param([[5, 1, 2, 7]], [1, 2, 5, 1, 2], [7], id="longer corpus match"),
    ],
)
def test_draft_follows_the_vote_of_the_corpus(documents, tokens, expected):
    assert propose_valid_tokens(build_speculator(*documents), tokens) == expected


@pytest.mark.parametrize(("tokens", "expected"), [([3, 4], [5, 6]), ([2, 3], [])])
def test_corpus_keeps_only_the_last_three_prompt_tokens(tokens, expected):
    speculator = build_speculator()
    speculator.add_output(build_sequence([1, 2, 3, 4, 5, 6], prompt_length=5))
    assert propose_valid_tokens(speculator, tokens) == expected


@pytest.mark.parametrize(
    ("match_length", "bucket"), [(1, 0), (6, 5), (7, 6), (10, 6), (11, 7), (20, 7), (21, 8)]
)
def test_match_length_selects_the_statistics_bucket(match_length, bucket):
    match = list(range(match_length))
    assert build_speculator().propose_draft(build_sequence([*match, 99, *match])).category == (False, bucket)


@pytest.mark.parametrize(
    ("verified_count", "accepted_count", "expected"),
    [(3, 3, [2 / 3] * 3), (3, 1, [2 / 3, 1 / 3, 1 / 2]), (1, 1, [2 / 3, 1 / 2, 1 / 2]), (0, 0, [1 / 2] * 3)],
)
def test_confidence_is_the_smoothed_acceptance_rate_of_the_category(verified_count, accepted_count, expected):
    speculator, sequence = build_speculator([1, 2, 7, 8, 9]), build_sequence([3, 4, 5, 6, 3, 4])
    speculator.record_acceptance(speculator.propose_draft(sequence), verified_count, accepted_count)
    assert speculator.propose_draft(sequence).confidences == pytest.approx(expected)
    assert speculator.propose_draft(build_sequence([1, 2], request_id="other")).confidences == [1 / 2] * 3


@pytest.mark.parametrize(("token_ms", "expected"), [(0, [2, 2]), (1, [1, 2]), (3, [0, 2]), (10, [0, 0])])
def test_stale_confidences_set_the_budget_and_current_ones_divide_it(token_ms, expected):
    # The stale survival probabilities 0.9, 0.81, 0.5 and 0.05 give 2, 2.9, 3.71, 4.21 and 4.26 expected
    # tokens for budgets 0 to 4, in 10 + budget * token_ms milliseconds.
    stale = np.array([[0.9, 0.9], [0.5, 0.1]])
    current = np.array([[0.3, 0.3], [0.9, 0.9]])
    assert allocate_draft_budget(stale, current, base_ms=10, token_ms=token_ms) == expected
