import asyncio
import json
import random

import pytest

from support.checkpoints import download_smollm2
from surecall.engines.local.ngram_proposer import find_continuations

pytestmark = pytest.mark.anyio
PROMPT = list(range(500, 530))


async def test_accepted_drafts_save_steps_and_keep_the_output(harness, steps):
    assert await harness.generate_tokens(PROMPT, 120) == harness.generate_reference(PROMPT, 120)
    assert len(steps) < 110


async def test_disabling_lookups_samples_the_same_tokens_one_per_step(
    harness, steps, start_engine, save_tiny_model
):
    with_lookups = [await harness.generate_tokens(PROMPT, 40, temperature=1, seed=seed) for seed in range(2)]
    assert len(steps) < 2 * 40
    harness = start_engine(*save_tiny_model(), uses_lookups=False)
    steps.clear()
    assert [
        await harness.generate_tokens(PROMPT, 40, temperature=1, seed=seed) for seed in range(2)
    ] == with_lookups
    assert len(steps) == 2 * 40


def test_longest_match_is_proposed_first():
    drafts = list(find_continuations([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], 2))
    assert drafts == [[3, 4], [5, 6]]
    assert list(find_continuations([7], 2)) == []


async def test_seeds_differ_from_each_other_and_from_no_seed(harness):
    outputs = [
        await harness.generate_tokens(PROMPT, temperature=2, seed=seed)
        for seed in (1, -1, 2**63 - 1, None, None)
    ]
    assert len(set(map(tuple, outputs))) == len(outputs)


@pytest.mark.parametrize("params", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}])
async def test_narrowest_truncation_equals_greedy_decoding(harness, params):
    assert await harness.generate_tokens(PROMPT, **{"temperature": 2} | params) == harness.generate_reference(
        PROMPT
    )


async def test_repetition_penalty_matches_transformers(harness):
    prompt = [*PROMPT, 1000, 1001]
    expected = harness.generate_reference(prompt, repetition_penalty=5.0)
    assert (
        await harness.generate_tokens(prompt, repetition_penalty=5.0)
        == expected
        != harness.generate_reference(prompt)
    )


async def test_presence_and_frequency_penalties_match_the_openai_formula(harness):
    def apply_penalties(input_ids, scores):
        counts = input_ids[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
        return scores - 0.5 * counts - 2 * (counts > 0)

    expected = harness.generate_reference(PROMPT, logits_processor=[apply_penalties])
    assert await harness.generate_tokens(PROMPT, presence_penalty=2, frequency_penalty=0.5) == expected
    assert await harness.generate_tokens(PROMPT, presence_penalty=2) != expected
    assert await harness.generate_tokens(PROMPT, frequency_penalty=0.5) != expected


async def test_forced_text_at_any_position_takes_no_step(harness, steps):
    grammar = 'start: "The answer is" (<[1000]> | <[1001]>) " and then" (<[1002]> | <[1003]>) " the end."'
    head, middle, tail = await harness.collect_outputs(PROMPT, 50, grammar)
    assert harness.tokenizer.decode_text(head.tokens) == "The answer is"
    assert harness.tokenizer.decode_text(middle.tokens[1:]) == " and then"
    assert harness.tokenizer.decode_text(tail.tokens[1:]) == " the end.<|im_end|>"
    assert len(steps) == 2


async def test_fully_forced_turn_does_not_run_the_model(harness, steps):
    assert (
        harness.tokenizer.decode_text(await harness.generate_tokens(PROMPT, 50, 'start: "Hello there"'))
        == "Hello there<|im_end|>"
    )
    assert steps == []


async def test_max_tokens_and_stop_tokens_truncate_a_forced_run(harness):
    grammar = "start: <[1000]> <[1001]> <[0]> <[1002]>"
    assert await harness.generate_tokens(PROMPT, 2, grammar) == [1000, 1001]
    assert await harness.generate_tokens(PROMPT, 9, grammar, stops=(0, 2)) == [1000, 1001, 0]


async def test_choice_between_stop_tokens_takes_no_step(harness, steps):
    grammar = "start: <[1000]> (<[0]> | <[1]>)"
    assert await harness.generate_tokens(PROMPT, 9, grammar, stops=(0, 1, 2)) == [1000, 0]
    assert steps == []


async def test_random_model_generates_valid_json(harness):
    fields = {"ok": {"type": "boolean"}, "word": {"type": "string", "pattern": "^[a-zé]{3,9}$"}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False, "type": "object"}
    grammar = f"start: %json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    runs = [harness.generate_tokens(PROMPT, 60, grammar, temperature=1, seed=seed) for seed in range(6)]
    for *body, end in await asyncio.gather(*runs):
        value = json.loads(harness.tokenizer.decode_text(body))
        assert (end, type(value["ok"])) == (harness.tokenizer.eos_token_id, bool)
        assert 3 <= len(value["word"]) <= 9


@pytest.mark.weights
async def test_seeded_bfloat16_output_is_independent_of_cache_and_batch(start_engine):
    harness = start_engine(download_smollm2())
    question = "Tell me a story about a lighthouse, " + "a very long and strange one, " * 18
    prompt = harness.tokenizer.encode_marked(
        harness.tokenizer.mark_special_tokens(
            f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        )
    )
    text = "start: /(?s:.{900})/"
    cold = await harness.generate_tokens(prompt, 40, text, temperature=1.5, seed=7)
    noise = random.Random(0).choices(range(100, 9000), k=50)
    runs = [
        harness.generate_tokens(prompt, 40, text, salt, temperature=1.5, seed=7) for salt in (None, "other")
    ]
    warm, batched, _ = await asyncio.gather(*runs, harness.generate_tokens(noise, 15))
    assert cold == warm == batched

    copied = await harness.generate_tokens(
        harness.tokenizer.encode("red, green, blue, " * 3 + "red,"), 4, text
    )
    assert harness.tokenizer.decode_text(copied) == " green, blue,"
