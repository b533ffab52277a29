"""Converts a recording into chat requests, each with the tokens that the model must generate for it."""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
from llguidance import LLMatcher

from surecall.bench.replay.traces import RecordedMessage, Recording
from surecall.bench.simulator.control import get_script_seed
from surecall.config.catalog import ModelProfile
from surecall.core.errors import InvalidRequestError, PromptTooLongError
from surecall.core.request import (
    AssistantMessage,
    HistoryToolCall,
    InferenceRequest,
    Json,
    ReasoningParams,
    SamplingParams,
    SystemMessage,
    Tool,
    ToolMessage,
    UserMessage,
)
from surecall.dialects.detection import ChatFormat
from surecall.turn.preprocessor import RequestPreprocessor, prepare_request

MAX_TOKENS_STEP = 4096
"""`max_tokens` is a multiple of this, so that it does not reveal the length of the response."""


@dataclass(frozen=True)
class ReplayTurn:
    id: str
    request: Json
    expected: RecordedMessage
    latency_factor: float
    """The tool latency before this turn, as a multiple of the mean."""
    token_count: int
    """Of the prompt and the response."""


class UnreplayableTurnError(Exception):
    """The message is the reason, under which the turn is counted."""


@dataclass
class TurnBuilder:
    chat_format: ChatFormat
    max_model_len: int
    scripts: list[list[int]] = field(default_factory=list)
    """The response tokens of every turn so far. A turn's `seed` selects its entry."""
    skipped_turns: Counter[str] = field(default_factory=Counter)
    matchers: dict[str, LLMatcher] = field(default_factory=dict)

    @cached_property
    def preprocessor(self) -> RequestPreprocessor:
        return RequestPreprocessor(self.chat_format, ModelProfile())

    def build_turns(self, recording: Recording, max_turn_count: int | None = None) -> list[ReplayTurn]:
        """A skipped turn is not requested, but stays in the history of the later turns."""
        rng, messages = random.Random(str(recording.id)), recording.messages
        has_reasoning = any(message.get_reasoning() for message in messages)
        reasoning_params = ReasoningParams() if has_reasoning else ReasoningParams(enabled=False)
        tools = tuple(Tool.from_function(tool.function) for tool in recording.tools)
        history, wire_messages = tuple(map(_convert_message, messages)), [m.to_wire() for m in messages]
        common_fields: Json = {"tools": msgspec.to_builtins(recording.tools)} if tools else {}
        if not has_reasoning:
            common_fields["chat_template_kwargs"] = {"thinking": False}
        turns: list[ReplayTurn] = []
        for index, message in enumerate(history):
            if not (index and isinstance(message, AssistantMessage)) or len(turns) == max_turn_count:
                continue
            try:
                inference_request = InferenceRequest(history[:index], tools, reasoning=reasoning_params)
                script = self._render_response(message, reasoning_params)
                max_tokens = (len(script) // MAX_TOKENS_STEP + 1) * MAX_TOKENS_STEP
                prepared = prepare_request(
                    self.preprocessor, inference_request, SamplingParams(), self.max_model_len - max_tokens
                )
                self._check_grammar(prepared.grammar, script)
            except PromptTooLongError:
                self.skipped_turns["the prompt and max_tokens exceed --max-model-len"] += 1
            except (InvalidRequestError, UnreplayableTurnError) as error:
                self.skipped_turns[str(error)] += 1
            else:
                seed = get_script_seed(len(self.scripts))
                self.scripts.append(script)
                request = common_fields | {
                    "messages": wire_messages[:index],
                    "max_tokens": max_tokens,
                    "seed": seed,
                }
                turn_id, token_count = f"{recording.id}, message {index}", len(prepared.prompt) + len(script)
                turns.append(ReplayTurn(turn_id, request, messages[index], rng.expovariate(1), token_count))
        return turns

    def _render_response(self, response: AssistantMessage, reasoning_params: ReasoningParams) -> list[int]:
        """The tokens of `response` as the prompt format writes it, with the stop token."""
        question, results = UserMessage(("Go on.",)), [ToolMessage(call.id, ("",)) for call in response.calls]
        before = InferenceRequest((question,), reasoning=reasoning_params)
        after = InferenceRequest((question, response, *results, question), reasoning=reasoning_params)
        prompt, continued = (
            self.preprocessor.render_prompt(self.preprocessor.normalize_request(c)) for c in (before, after)
        )
        tokens = continued[len(prompt) :]
        stop_index = next(
            index for index, token in enumerate(tokens) if token in self.chat_format.stop_tokens
        )
        return tokens[: stop_index + 1]

    def _check_grammar(self, grammar: str, script: list[int]) -> None:
        if grammar not in self.matchers:
            # Consecutive turns share a grammar, so only the latest is kept.
            self.matchers = {
                grammar: LLMatcher(self.chat_format.tokenizer.ll_tokenizer, grammar, log_level=0)
            }
        matcher = self.matchers[grammar].deep_copy()
        for position, token in enumerate(script[:-1]):
            forced_tokens = matcher.compute_ff_tokens()
            if script[position : position + len(forced_tokens)] != forced_tokens:
                raise UnreplayableTurnError("the grammar forces other tokens than the recorded ones")
            if not matcher.try_consume_tokens([token]):
                raise UnreplayableTurnError("the grammar rejects the recorded response")
        if not (matcher.is_accepting() or matcher.validate_tokens(script[-1:])):
            raise UnreplayableTurnError("the grammar rejects the recorded response")


def _convert_message(
    message: RecordedMessage,
) -> SystemMessage | UserMessage | AssistantMessage | ToolMessage:
    parts = (message.content or "",)
    match message.role:
        case "system":
            return SystemMessage(parts)
        case "user":
            return UserMessage(parts)
        case "tool":
            return ToolMessage(message.tool_call_id or "", parts)
    calls = (HistoryToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ())
    return AssistantMessage(parts if message.content else (), message.get_reasoning(), tuple(calls))
