"""Worker disconnects, a reasoning budget, a stop string and a token limit, all in one turn."""

import json
import random

import pytest

from support.families import FAMILIES
from support.server import create_scripted_model
from support.turns import run_turn
from surecall.core.request import ReasoningParams

REASONING, TEXT = "Hm 🦜字, é so 🦜 then.", "See 🦜字 ; now"
CALLS = [("peek", {"path": "🦜字"}), ("weather", {"city": "Tromsø"})]


@pytest.mark.parametrize("name", ["kimi-k3", "hermes", "deepseek-v4", "gpt-oss"])
def test_failover_preserves_output_with_a_stop_string_and_token_limits(name):
    model, rng = create_scripted_model(name), random.Random(0)
    for _ in range(25):
        settings = {
            "reasoning": ReasoningParams(True, budget=rng.choice([None, 0, 3, 5, 9])),
            "stop": rng.choice([(), ("字 ;",), ("字 x",)]),
            "max_tokens": rng.choice([400, rng.randint(1, 60)]),
        }
        model.engine.reset()
        model.engine.queue_response(REASONING, TEXT, CALLS[: 1 + FAMILIES[name].parallel])
        model.engine.disconnect_after += [rng.randint(1, 25) for _ in range(3)]
        response = run_turn(model, **settings)
        usage = response.finish.usage
        assert usage.reasoning <= usage.completion <= settings["max_tokens"]
        assert REASONING.startswith(response.reasoning)
        json.dumps(response.message, ensure_ascii=False).encode()
        if settings["reasoning"].budget is None and settings["max_tokens"] == 400:
            assert (response.reasoning, response.text) == (
                REASONING,
                TEXT.partition("字 ;")[0] if "字 ;" in settings["stop"] else TEXT,
            )
