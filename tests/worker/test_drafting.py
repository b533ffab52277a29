"""Lookups, drafts and their cost model, without an engine."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from support.checkpoints import download_smollm2
from surecall.tokenizer.loader import load_tokenizer

pytest.importorskip("numba")

from surecall.worker.plugin.drafting import CorpusCache, Draft, Drafter, select_uniform_length
from surecall.worker.plugin.step_cost import MIN_PROBABILITY_RANGE, StepCostModel
from surecall.worker.plugin.token_index import TokenIndex

EMPTY = TokenIndex(64)


@given(st.lists(st.integers(0, 200_000), min_size=12, max_size=60, unique=True), st.integers(1, 8))
def test_lookup_continues_an_earlier_occurrence(tokens, repeated_count):
    index = TokenIndex(4096, tokens)
    index.extend(tokens[:repeated_count])
    predicted, probabilities = index.predict_tokens(EMPTY, [], 1.0, 0.0, 4)
    assert predicted == tokens[repeated_count : repeated_count + 4]
    assert probabilities == sorted(probabilities, reverse=True)


def test_lookup_prefers_the_frequent_continuation_to_the_latest():
    index = TokenIndex(4096)
    for number, continuation in enumerate([[7], [7], [7], [7], [8], []], 1):
        index.extend([*range(100 * number, 100 * number + 10), 1, 2, *continuation])
    assert index.predict_tokens(EMPTY, [], 1.0, 0.0, 1)[0] == [7]


def test_a_full_index_keeps_its_newest_tokens_in_bounded_memory():
    index = TokenIndex(2000)
    for start in range(0, 50_000, 100):
        index.extend(range(start, start + 100))
    assert index.capacity < 2200
    assert index.predict_tokens(EMPTY, [49_500, 49_501], 1.0, 0.0, 2)[0] == [49_502, 49_503]
    assert index.predict_tokens(EMPTY, [500, 501], 1.0, 0.0, 2)[0] == []


def test_a_corpus_serves_only_its_cache_salt():
    corpora, history = CorpusCache(), TokenIndex(64, [1, 2, 3])
    corpora.add_output("first key", [1, 2, 3, 40, 50], prompt_length=3)
    assert history.predict_tokens(corpora.get_corpus("first key"), [], 1.0, 0.0, 2)[0] == [40, 50]
    for salt in ("second key", None):
        assert history.predict_tokens(corpora.get_corpus(salt), [], 1.0, 0.0, 2)[0] == []


@pytest.mark.parametrize("seed", range(4))
def test_drafts_obey_the_grammar_and_leave_the_matcher_unchanged(seed):
    tokenizer, rng = load_tokenizer(download_smollm2()), random.Random(seed)
    grammar = 'start: (<[1000-1003]>+ <[2000]> " and then" <[2001]>){6} " done"'
    matcher, reference = (LLMatcher(tokenizer.ll_tokenizer, grammar, log_level=0) for _ in range(2))
    history = TokenIndex(4096, [rng.choice([1000, 1001, 2000, 5]) for _ in range(200)])
    drafter = Drafter(
        matcher=matcher, stop_tokens={tokenizer.eos_token_id}, uses_forced_tokens=True, history=history
    )
    token, drafted_count = 5, 0
    while not (draft := drafter.propose_draft(token, EMPTY, 0.01, 15)).final_run:
        assert reference.deep_copy().try_consume_tokens(draft.tokens) == len(draft.tokens) <= 15
        assert matcher.compute_bitmask() == reference.compute_bitmask()
        drafted_count += len(draft.tokens)
        token = rng.choice([index for index, bias in enumerate(reference.compute_logit_bias()) if bias])
        assert matcher.consume_token(token) and reference.consume_token(token)
        history.extend([token])
    assert drafted_count > 30
    assert tokenizer.decode_text(draft.final_run[:-1]).endswith(" done")


@pytest.mark.parametrize(("min_probability", "expected"), [(0.1, 7), (0.4, 3), (0.95, 0)])
def test_uniform_length_shrinks_as_tokens_cost_more(min_probability, expected):
    drafts = [Draft([1] * 7, [0.9, 0.9, 0.9, 0.6, 0.6, 0.6, 0.6]), Draft([1], [0.5])]
    assert select_uniform_length(drafts, {0, 1, 3, 7}, min_probability) == expected


@pytest.mark.parametrize("token_ms", [0, 0.5, 1.5])
def test_cost_model_finds_the_marginal_cost_despite_outliers(token_ms):
    model, rng = StepCostModel(), random.Random(0)
    for step in range(640):
        draft_count = rng.randrange(9)
        milliseconds = 6 + token_ms * draft_count + rng.gauss(0, 0.1) + 900 * (step % 50 == 0)
        model.record_step(1, draft_count, 2, milliseconds / 1000)
    expected = max(token_ms * 2 / (6 + token_ms * 4), MIN_PROBABILITY_RANGE[0])
    assert model.min_probability == pytest.approx(expected, rel=0.1)
