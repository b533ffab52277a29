"""The tool loops of docs/clients.md, for each library and each API that it supports."""

import json
from unittest.mock import create_autospec

import pytest

from support.clients import PATHS, find_code_block, read_code_blocks
from surecall.api.protocols.chat.serializer import ChatSerializer
from surecall.api.protocols.messages.serializer import MessagesSerializer
from surecall.api.protocols.responses.serializer import ResponsesSerializer
from surecall.api.routers import streaming

SUPPORTED_APIS = {
    "OpenAI SDK": ["Chat", "Responses"],
    "Anthropic SDK": ["Messages"],
    "OpenAI Agents SDK": ["Chat", "Responses"],
    "pydantic-ai": ["Chat", "Responses", "Messages"],
    "LangChain": ["Chat", "Responses", "Messages"],
}
LIBRARY_API_PAIRS = [(library, api) for library, apis in SUPPORTED_APIS.items() for api in apis]
DROPS_REASONING = [("LangChain", "Chat")]
SERIALIZERS = {"Chat": ChatSerializer, "Responses": ResponsesSerializer, "Messages": MessagesSerializer}
CITIES = ["Paris", "東京"]
REASONING, PREAMBLE, FINAL_TEXT = "Two cities, so two calls.", "I will look.", "Both have 18 °C."


def read_example(library, api):
    return [
        find_code_block(library, api),
        *(block for block in read_code_blocks(library) if not block.startswith("# ")),
    ]


@pytest.fixture(autouse=True)
def queue_responses(server):
    server.engine.queue_response(REASONING, PREAMBLE, [("get_weather", {"city": city}) for city in CITIES])
    server.engine.queue_response("They are equal.", FINAL_TEXT)


@pytest.mark.parametrize(("library", "api"), LIBRARY_API_PAIRS)
def test_streamed_tool_loop_completes_in_two_turns(server, run_snippets, capsys, library, api):
    run_snippets(*read_example(library, api))

    assert capsys.readouterr().out == PREAMBLE + FINAL_TEXT
    assert {(path, json.loads(body)["stream"]) for path, body in server.requests} == {(PATHS[api], True)}
    first, second = server.engine.prompts
    assert second.startswith(first)
    for index, city in enumerate(CITIES, 1):
        assert f'tool="get_weather" index="{index}"<|sep|>It is 18 °C in {city}.<|close|>' in second
    first_turn = first + server.engine.tokenizer.decode_text(server.engine.outputs[0])
    assert second.startswith(first_turn) == ((library, api) not in DROPS_REASONING)


@pytest.mark.parametrize(("library", "api"), LIBRARY_API_PAIRS)
def test_keep_alives_do_not_change_output(server, run_snippets, capsys, monkeypatch, library, api):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_INTERVAL_SECONDS", 0.002)
    server.engine.delay = 0.006
    keep_alive = create_autospec(
        SERIALIZERS[api].encode_keep_alive, side_effect=SERIALIZERS[api].encode_keep_alive
    )
    monkeypatch.setattr(SERIALIZERS[api], "encode_keep_alive", keep_alive)

    run_snippets(*read_example(library, api))

    assert keep_alive.call_count > 2, "Responses opens each stream with one"
    assert capsys.readouterr().out == PREAMBLE + FINAL_TEXT
    assert server.engine.prompts[1].count("It is 18 °C in") == len(CITIES)


@pytest.mark.parametrize(("library", "api"), LIBRARY_API_PAIRS)
def test_stream_error_raises_in_client(server, run_snippets, library, api):
    server.engine.disconnect_after.extend([1] * 100)

    with pytest.raises(Exception, match="the worker died"):
        run_snippets(*read_example(library, api))


def test_tool_runner_resends_history_after_thread_is_rejected(server, run_snippets):
    run_snippets(*read_example("Anthropic SDK", "Messages"))

    bodies = [json.loads(body) for _, body in server.requests]
    assert [(body.get("thread"), len(body["messages"])) for body in bodies] == [
        ({"type": "create"}, 1),
        (None, 1),
        (None, 3),
    ]


def test_tool_runner_without_thread_sends_one_request_per_turn(server, run_snippets):
    run_snippets(
        find_code_block("Anthropic SDK", "Messages").replace("stream=True", "stream=True, thread=False")
    )

    assert len(server.requests) == len(server.turns) == 2
