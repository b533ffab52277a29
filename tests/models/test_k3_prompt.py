"""Kimi K3's native renderer."""

import json
from functools import cache

import pytest

from support.checkpoints import SHARED_DATA_DIRECTORY, needs_shared
from support.server import create_scripted_model
from support.turns import PEEK, get_prompt
from surecall.config.checkpoint import Checkpoint
from surecall.core.request import (
    AssistantMessage,
    HistoryToolCall,
    InferenceRequest,
    JsonFormat,
    ReasoningParams,
    SystemMessage,
    Tool,
    ToolChoice,
    ToolDeclarationMessage,
    ToolMessage,
    UserMessage,
)
from surecall.turn.history import normalize_history
from surecall_models.registry import load_chat_format

GOLDEN_PATH = SHARED_DATA_DIRECTORY / "kimi_k3_golden.jsonl"
CASES = {case["id"]: case for case in map(json.loads, GOLDEN_PATH.open())} if GOLDEN_PATH.exists() else {}
INVALID_HISTORIES = {"result_unknown_id", "result_missing", "error_orphan_result"}
GENERATION_PROMPT = '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>'


@cache
def load_vendor_chat_format():
    checkpoint = Checkpoint.open(str(SHARED_DATA_DIRECTORY / "tokenizers" / "kimi_k3"))
    return load_chat_format(checkpoint)


def parse_tools(raw_tools):
    return tuple(Tool.from_function(tool["function"]) for tool in raw_tools or ())


def parse_message(raw_message):
    content = raw_message.get("content") or ""
    parts = (content,) if isinstance(content, str) else tuple(part["text"] for part in content)
    if raw_message.get("tools"):
        return ToolDeclarationMessage(parse_tools(raw_message["tools"]))
    if raw_message["role"] == "tool":
        return ToolMessage(raw_message.get("tool_call_id", ""), parts)
    if raw_message["role"] != "assistant":
        return {"system": SystemMessage, "user": UserMessage}[raw_message["role"]](
            parts, raw_message.get("name")
        )
    calls = []
    for call in raw_message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        text = json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments or ""
        calls.append(HistoryToolCall(call["id"], call["function"]["name"], text))
    reasoning = raw_message.get("reasoning_content") or raw_message.get("reasoning") or ""
    return AssistantMessage(parts, reasoning, tuple(calls), raw_message.get("name"))


def parse_request(case):
    options = case["options"]
    choice, output_format = (
        options.get("tool_choice", "auto"),
        options.get("response_format", {"type": "text"}),
    )
    schema = json.dumps(output_format["json_schema"]["schema"]) if "json_schema" in output_format else None
    return InferenceRequest(
        tuple(map(parse_message, case["messages"])),
        parse_tools(case["tools"]),
        ToolChoice(choice)
        if isinstance(choice, str)
        else ToolChoice("required", (choice["function"]["name"],)),
        output_format=None if output_format["type"] == "text" else JsonFormat(schema),
        reasoning=ReasoningParams(options.get("thinking")),
        template_options=options,
    )


@needs_shared
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in INVALID_HISTORIES and "error" not in name]
)
def test_prompt_equals_the_ids_of_moonshots_encoder(name):
    case, chat_format = CASES[name], load_vendor_chat_format()
    request = parse_request(case)
    if name == "parallel_out_of_order":
        request = normalize_history(request)
    prompt = chat_format.renderer.render_prompt(request)
    if name == "no_generation_prompt":
        assert chat_format.tokenizer.decode_text(prompt[len(case["token_ids"]) :]) == GENERATION_PROMPT
        del prompt[len(case["token_ids"]) :]
    assert prompt == case["token_ids"]


@needs_shared
@pytest.mark.parametrize("name", sorted(INVALID_HISTORIES))
def test_histories_that_the_encoder_would_mislabel_get_one_result_per_call(name):
    messages = normalize_history(parse_request(CASES[name])).messages
    call_ids = [
        call.id for message in messages if isinstance(message, AssistantMessage) for call in message.calls
    ]
    assert [message.call_id for message in messages if isinstance(message, ToolMessage)] == call_ids


def test_directives_frame_the_messages():
    model = create_scripted_model()
    history = (
        UserMessage(("Q",)),
        AssistantMessage(("A",), "R", (HistoryToolCall("x", "peek", '{"path":"a","n":[1.50,2]}'),)),
    )
    prompt = get_prompt(
        model,
        *history,
        ToolMessage("x", ("ok",)),
        tools=[PEEK],
        tool_choice=ToolChoice("required"),
        reasoning=ReasoningParams(effort="medium"),
    )
    messages = model.chat_format.tokenizer.decode_text(prompt).split("<|close|>message<|sep|><|end_of_msg|>")
    assert messages[0].startswith('<|open|>message role="system" type="tool-declare"<|sep|># Tools')
    assert messages[1].endswith("`thinking_effort=high`.")
    assert messages[2:5] == [
        '<|open|>message role="user"<|sep|>Q',
        '<|open|>message role="assistant"<|sep|><|open|>think<|sep|>R<|close|>think<|sep|>'
        '<|open|>response<|sep|>A<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="peek"'
        ' index="1"<|sep|><|open|>argument key="path" type="string"<|sep|>a<|close|>argument<|sep|>'
        '<|open|>argument key="n" type="array"<|sep|>[1.50, 2]<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
        '<|open|>message role="tool" tool="peek" index="1"<|sep|>ok',
    ]
    assert "You MUST call tools" in messages[5]
    assert messages[6:] == [GENERATION_PROMPT]
