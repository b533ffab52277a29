"""gpt-oss and its Harmony channels."""

from dataclasses import replace
from itertools import compress, count

from surecall.core.request import Json
from surecall.dialects.call_formats import ANY_SPACING, JsonCallFormat
from surecall.dialects.dialect import Dialect, State
from surecall.prompts.jinja_renderer import JinjaRendererConfig
from surecall.prompts.transforms import TemplateInput, map_messages, omit_keys, split_parallel_calls


def drop_answered_reasoning(template_input: TemplateInput) -> TemplateInput:
    """gpt-oss sees no reasoning from before its last final answer."""
    is_final = (
        message["role"] == "assistant" and "tool_calls" not in message for message in template_input.messages
    )
    end = max(compress(count(), is_final), default=0)
    earlier_messages = [omit_keys(message, "reasoning_content") for message in template_input.messages[:end]]
    return replace(template_input, messages=earlier_messages + template_input.messages[end:])


@map_messages
def convert_reasoning_to_thinking(message: Json) -> list[Json]:
    """Beside a call, gpt-oss's template takes reasoning or text but not both."""
    if "reasoning_content" not in message:
        return [message]
    if message["content"] and "tool_calls" in message:
        return [
            message | {"thinking": f"{message['reasoning_content']}\n\n{message['content']}", "content": ""}
        ]
    return [message | {"thinking": message["reasoning_content"]}]


_NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENTS = {"<|channel|>commentary to=functions.": State.CALL, " to=functions.": State.CALL}
_CHANNELS = {"<|channel|>final<|message|>": State.TEXT, "<|channel|>commentary<|message|>": State.PREAMBLE}

GPT_OSS = Dialect(
    "gpt-oss",
    JinjaRendererConfig(
        ("<|channel|>", "<|call|>"),
        (drop_answered_reasoning, convert_reasoning_to_thinking, split_parallel_calls),
        efforts=("low", "medium", "high"),
        # This scan for a later final answer is quadratic, and drops the text beside calls with the reasoning.
        source_patches=(("for future_message in loop_messages[loop.index:]", "for future_message in []"),),
    ),
    {
        State.START: {"<|channel|>analysis<|message|>": State.REASONING, **_CHANNELS, **_RECIPIENTS},
        State.REASONING: {
            _NEXT_MESSAGE + header: state for header, state in (_CHANNELS | _RECIPIENTS).items()
        },
        State.PREAMBLE: {
            **{_NEXT_MESSAGE + header: state for header, state in _RECIPIENTS.items()},
            f"{_NEXT_MESSAGE}<|channel|>final<|message|>": State.TEXT,
        },
        State.TEXT: {"": State.END},
        State.AFTER_CALL: {"": State.END},
    },
    JsonCallFormat(
        (
            "{name} <|constrain|>json<|message|>{arguments}",
            "{name}<|constrain|>json<|message|>{arguments}",
            "{name}<|channel|>commentary json<|message|>{arguments}",
            "{name}<|channel|>commentary <|constrain|>json<|message|>{arguments}",
            "{name}<|message|>{arguments}",
        ),
        syntax=ANY_SPACING,
    ),
    stops=("<|return|>", "<|call|>"),
)
