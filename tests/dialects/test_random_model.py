"""A model that samples at random under the mask produces no invalid response, in any family."""

import json
import random

import jsonschema
from llguidance import LLMatcher

from support.scripted import encode_call_endings, get_allowed_tokens, is_token_allowed
from support.turns import PEEK, build_tool, run_turn
from surecall.core.errors import InvalidModelOutputError
from surecall.core.request import JsonFormat, ReasoningParams, ToolChoice
from surecall.engines.base import EngineOutput

POINT_SCHEMA = {"type": "object", "properties": {"x": {"type": "number", "maximum": 5}}, "required": ["x"]}
TOOLS = [
    PEEK,
    build_tool("ping"),
    build_tool(
        "größe",
        ["code", "at"],
        code={"type": "string", "pattern": "^[0-9]+$", "maxLength": 2},
        at=POINT_SCHEMA,
        tags={"type": "array", "items": {"enum": ["a", 7, None]}, "uniqueItems": True, "maxItems": 3},
        either={"anyOf": [{"type": "integer", "minimum": 3}, {"type": "boolean"}]},
    ),
]
SCHEMAS = {tool.name: tool.function["parameters"] for tool in TOOLS}


class RandomEngine:
    """Prefers markers and punctuation, so that turns have structure and end."""

    max_model_len = 100_000

    def __init__(self, tokenizer, seed, endings):
        self.endings = endings
        self.tokenizer = tokenizer
        self.outputs = []
        self.rng = random.Random(seed)
        preferred_texts = ['"', "}", "]", ",", "<", "\n", "<tool_call>", "</parameter>\n", "</｜DSML｜"]
        self.preferred_runs = [
            tokenizer.encode_marked(tokenizer.mark_special_tokens(text)) for text in preferred_texts
        ]
        self.preferred_runs += [[token] for token in sorted(tokenizer.markers.values())]

    async def generate(self, request):
        matcher = LLMatcher(self.tokenizer.ll_tokenizer, request.grammar, log_level=0)
        tokens = []
        while len(tokens) < request.max_tokens and not request.stop_tokens & set(tokens[-1:]):
            step = matcher.compute_ff_tokens() or self.sample_tokens(matcher)
            assert step[-1] in request.stop_tokens or matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        self.outputs.append((request.grammar, tokens[: request.max_tokens]))
        yield EngineOutput(tokens[: request.max_tokens])

    def sample_tokens(self, matcher):
        mask = matcher.compute_bitmask()
        for run in self.endings:
            if self.rng.random() < 0.5 and matcher.validate_tokens(run) == len(run):
                return run
        runs = [
            run
            for run in self.preferred_runs
            if is_token_allowed(mask, run[0]) and matcher.validate_tokens(run) == len(run)
        ]
        if runs and self.rng.random() < 0.6:
            return self.rng.choice(runs)
        return [int(self.rng.choice(get_allowed_tokens(mask)))]


class ReplayEngine:
    """Streams the outputs of a `RandomEngine` token by token."""

    max_model_len = RandomEngine.max_model_len

    def __init__(self, outputs):
        self.outputs = iter(outputs)

    async def generate(self, request):
        grammar, tokens = next(self.outputs)
        assert request.grammar == grammar
        for token in tokens:
            yield EngineOutput([token])


def run_random_turn(model, seed):
    choice = ToolChoice(["required", "auto", "required", "none"][seed % 4])
    output_format = JsonFormat(json.dumps(POINT_SCHEMA)) if seed % 3 == 1 else None
    settings = {
        "tool_choice": choice,
        "output_format": output_format,
        "reasoning": ReasoningParams(seed % 5 > 1),
    }
    try:
        return run_turn(model, tools=TOOLS, max_tokens=300, **settings), choice.mode, output_format
    except InvalidModelOutputError as error:
        assert "malformed" not in str(error)
        return None, None, None


def test_no_invalid_call_no_marker_and_no_difference_when_streamed(family, model):
    tokenizer, delivered_count = model.chat_format.tokenizer, 0
    endings = encode_call_endings(tokenizer, family)
    for seed in range(12):
        model.engine = RandomEngine(tokenizer, seed, endings)
        response, mode, output_format = run_random_turn(model, seed)
        if response is None:
            continue
        model.engine = ReplayEngine(model.engine.outputs)
        streamed = run_random_turn(model, seed)[0]
        assert (streamed.message, streamed.finish) == (response.message, response.finish)
        for name, arguments in response.calls:
            jsonschema.validate(arguments, SCHEMAS[name] | {"additionalProperties": False})
        # A marker would be a pair of surrogates, which no encoding takes.
        json.dumps(response.message, ensure_ascii=False).encode()
        assert "<tool_call>" not in response.text or output_format or family.name != "smollm2"
        if response.finish.reason != "length":
            assert bool(response.calls) == (mode == "required") or mode == "auto"
            if output_format and not response.calls:
                jsonschema.validate(json.loads(response.text), POINT_SCHEMA)
        delivered_count += len(response.calls)
    assert delivered_count
