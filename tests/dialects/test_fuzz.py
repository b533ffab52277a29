"""An engine that ignores the grammar can fail a turn, but cannot produce an invalid response."""

import json
import random

import jsonschema

from support.turns import TOOLS, TWO_CALLS, run_turn
from surecall.core.errors import InvalidModelOutputError, WorkerDisconnectedError
from surecall.core.request import JsonFormat, ReasoningParams, ToolChoice
from surecall.engines.base import EngineOutput

SCHEMAS = {tool.name: tool.function["parameters"] for tool in TOOLS}
LINES_SCHEMA = {"type": "object", "properties": {"lines": {"type": "integer"}}, "required": ["lines"]}
FRAGMENTS = [*'"\\{}[],:\n\0字', "\\ud800", "NaN", "e99999999999999999999", "9" * 50, "[" * 200]


class FuzzEngine:
    """Generates a valid turn with a few tokens deleted, repeated or inserted, and sometimes disconnects."""

    max_model_len = 100_000

    def __init__(self, chat_format, turn, rng):
        tokenizer = chat_format.tokenizer
        self.rng = rng
        self.turn = tokenizer.encode_marked(tokenizer.mark_special_tokens(turn))
        self.fragments = [tokenizer.encode(fragment) for fragment in FRAGMENTS] + [
            [],
            [],
            tokenizer.encode("🦜")[:1],
        ]
        stray_tokens = {*self.turn, *chat_format.stop_tokens, len(tokenizer.token_bytes)}
        self.fragments += [[token] for token in sorted(stray_tokens)]

    async def generate(self, request):
        rng, tokens = self.rng, self.turn.copy()
        for _ in range(rng.randrange(3)):
            index = rng.randint(0, len(tokens))
            tokens[index : index + rng.choice([0, 1, 1, 6])] = rng.choice(self.fragments)
        disconnects = rng.random() < 0.1
        yield EngineOutput(tokens[: rng.randint(0, len(tokens)) if disconnects else request.max_tokens])
        if disconnects:
            raise WorkerDisconnectedError("the worker died")


def test_corrupted_output_gives_a_valid_response_or_an_error(family, model):
    outcomes = set()
    for seed in range(36):
        rng = random.Random(seed)
        output_format = JsonFormat(json.dumps(LINES_SCHEMA)) if seed % 3 == 0 else None
        calls = TWO_CALLS[: 1 + family.parallel] if seed % 2 else []
        text = "" if calls else rng.choice(['{"lines": 3}', ""]) if output_format else "Fine, 字."
        has_reasoning = family.has_reasoning and family.name != "kimi-k3" and seed % 5 < 2
        turn = family.render_output("Hm." * has_reasoning, text, calls).removeprefix(
            "<|open|>response<|sep|>"
        )
        model.engine = FuzzEngine(model.chat_format, turn, rng)
        choice = ToolChoice("required" if seed % 4 == 1 else "auto")
        try:
            response = run_turn(
                model,
                tool_choice=choice,
                output_format=output_format,
                reasoning=ReasoningParams(has_reasoning),
            )
        except (InvalidModelOutputError, WorkerDisconnectedError):
            outcomes.add("error")
            continue
        outcomes.add(response.finish.reason)
        for name, arguments in response.calls:
            jsonschema.validate(arguments, SCHEMAS[name])
        # A marker would be a pair of surrogates, which no encoding takes.
        json.dumps(response.message, ensure_ascii=False, allow_nan=False).encode()
        assert response.finish.usage.reasoning <= response.finish.usage.completion
        if response.finish.reason == "stop":
            assert choice.mode == "auto"
            if output_format:
                jsonschema.validate(json.loads(response.text), LINES_SCHEMA)
    assert outcomes >= {"error", "stop", "calls"}
