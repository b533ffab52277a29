"""The client against mock servers with valid and malformed responses."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from surecall.bench.client import open_session, probe_target, send_request
from surecall.bench.response import ReceivedToolCall
from surecall.bench.results import score_response
from surecall.bench.targets import Target
from surecall.core.errors import SetupError

pytestmark = pytest.mark.anyio
KEY = "sk-not-for-reports"


def encode_events(*documents):
    return "".join(
        f"event: x\r\ndata:{json.dumps(document, ensure_ascii=False)}\r\n\r\n" for document in documents
    ).encode()


def build_chunk(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def build_call_chunk(index, **function):
    return build_chunk(tool_calls=[{"index": index, "function": function}])


@asynccontextmanager
async def start_mock_server(
    *chunks,
    api="chat",
    status=200,
    content_type="text/event-stream",
    delay_seconds=0,
    timeout_seconds=30,
    **headers,
):
    async def handle_request(request):
        response = web.StreamResponse(status=status, headers={"content-type": content_type, **headers})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(delay_seconds)
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle_request)
    async with TestServer(app, host="127.0.0.1") as server, open_session(timeout_seconds) as session:
        yield session, Target("mock", str(server.make_url("/v1")), api, key=KEY)


async def receive_response(*chunks, **server_options):
    async with start_mock_server(*chunks, **server_options) as (session, target):
        return await send_request(session, target, b"{}")


BLOCK = {"type": "tool_use", "id": "", "name": "f", "input": {}}
ITEM = {"type": "function_call", "call_id": "", "name": "f", "arguments": ""}
FRAGMENTS = ['{"a":', '"é"}']
STREAMS = {
    "chat": [
        build_call_chunk(0, name="f"),
        *(build_call_chunk(0, arguments=fragment) for fragment in FRAGMENTS),
        build_chunk("tool_calls"),
    ],
    "responses": [
        {"type": "response.output_item.added", "output_index": 0, "item": ITEM},
        *(
            {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": fragment}
            for fragment in FRAGMENTS
        ),
        {
            "type": "response.output_item.done",
            "output_index": 0,
            "item": ITEM | {"arguments": "".join(FRAGMENTS)},
        },
        {"type": "response.completed", "response": {"status": "completed"}},
    ],
    "messages": [
        {"type": "content_block_start", "index": 0, "content_block": BLOCK},
        *(
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "input_json_delta", "partial_json": fragment},
            }
            for fragment in FRAGMENTS
        ),
        {"type": "message_stop"},
    ],
}


@pytest.mark.parametrize("api", STREAMS)
async def test_call_fragments_are_joined_at_any_chunk_boundary(api):
    response = await receive_response(*(byte.to_bytes() for byte in encode_events(*STREAMS[api])), api=api)
    assert (response.failure, list(response.calls.values())) == (
        None,
        [ReceivedToolCall("", "f", '{"a":"é"}')],
    )


@pytest.mark.parametrize("api", STREAMS)
async def test_stream_without_its_final_event_fails(api):
    assert (
        "ended before its final event"
        in (await receive_response(encode_events(*STREAMS[api][:-1]), api=api)).failure
    )


async def test_times_are_the_arrivals_of_the_first_token_and_the_last_argument():
    stream = [build_chunk(role="assistant", content=""), build_chunk(reasoning="Hm"), *STREAMS["chat"]]
    async with start_mock_server(*map(encode_events, stream), delay_seconds=0.02) as (session, target):
        response = await send_request(session, target, b"{}", arrivals := [])

    def get_arrival_time(text):
        return next(arrival_time for arrival_time, data in arrivals if text.encode() in data)

    assert (response.first_token_time, response.last_call_time, response.arrival_time) == (
        get_arrival_time("Hm"),
        get_arrival_time("é"),
        arrivals[-1][0],
    )
    assert response.to_message()["reasoning"] == "Hm"


@pytest.mark.parametrize(
    ("chunk", "server_options", "expected_message"),
    [
        (
            encode_events(build_chunk(content="Hi"), {"error": {"message": "out of memory"}}),
            {},
            "out of memory",
        ),
        (encode_events(build_chunk("abort")), {}, "abort"),
        (encode_events(build_chunk("stop", content=7)), {}, "not a response of the chat API"),
        (encode_events([]), {}, "not a response of the chat API"),
        (b"<html>", {"content_type": "text/html"}, "not a response of the chat API"),
        (b"", {"content_type": "application/json"}, "ended before its final event"),
        (b"", {"status": 307, "location": "/redirected"}, "status 307"),
        (f"bad\x1b key\n{KEY}".encode(), {"status": 401}, "status 401: bad key [key]"),
        (b": wait\n\n", {"delay_seconds": 0.3, "timeout_seconds": 0.05}, "timed out"),
    ],
)
async def test_server_error_is_recorded_as_a_failure(chunk, server_options, expected_message):
    assert expected_message in (await receive_response(chunk, **server_options)).failure


async def test_malformed_arguments_are_an_invalid_call_and_not_a_failure():
    response = await receive_response(
        encode_events(build_call_chunk(0, name="f", arguments='{"a":'), build_chunk("length"))
    )
    sample = score_response("", response, [{"f": {}}], {"tools": [{"name": "f"}]})
    assert (sample.failure, sample.valid, sample.is_correct, sample.is_truncated) == (
        None,
        [False],
        False,
        True,
    )


@pytest.mark.parametrize(("status", "message"), [(401, "valid key"), (404, "give --model")])
async def test_probe_rejects_an_unusable_server(status, message):
    async with start_mock_server(b"{}", status=status) as (session, target):
        with pytest.raises(SetupError, match=message):
            await probe_target(session, target)
