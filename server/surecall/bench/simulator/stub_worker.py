"""A worker that computes nothing: it streams fixed responses from vLLM's token endpoint."""

import asyncio
import multiprocessing
import random
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import uvloop
from aiohttp import web

from surecall.bench.simulator.checkpoints import MAX_MODEL_LEN, render_script
from surecall.bench.workloads import Example, generate_text
from surecall.config.checkpoint import Checkpoint
from surecall.core.request import Json
from surecall.dialects.detection import ChatFormat
from surecall_models.registry import load_chat_format


class StubResponse(NamedTuple):
    reasoning_tokens: int
    is_paced: bool
    """Whether each token takes `STEP_INTERVAL_SECONDS`."""


STEP_INTERVAL_SECONDS = 0.02
IMMEDIATE_SEED, PACED_SEED, LONG_RUNNING_SEED = range(3)
RESPONSES_BY_SEED = {
    IMMEDIATE_SEED: StubResponse(20, is_paced=False),
    PACED_SEED: StubResponse(300, is_paced=True),
    LONG_RUNNING_SEED: StubResponse(20_000, is_paced=True),
}


@contextmanager
def start_stub_worker(checkpoint: Checkpoint, example: Example) -> Iterator[str]:
    """Yields the URL of a worker process whose responses all end with the call of `example`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = listener, checkpoint.source, example
        process = multiprocessing.get_context("spawn").Process(
            target=_run_server, args=arguments, daemon=True
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def _encode_events(chat_format: ChatFormat, reasoning_tokens: int, example: Example) -> list[bytes]:
    """One server-sent event per token."""
    tokens = render_script(chat_format, generate_text(reasoning_tokens, random.Random(0)), [example])
    choices: list[Json] = [{"token_ids": [token]} for token in [*tokens, chat_format.tokenizer.eos_token_id]]
    choices[-1]["finish_reason"] = "stop"
    return [b"data: %s\n\n" % msgspec.json.encode({"choices": [choice]}) for choice in choices]


def _run_server(listener: socket.socket, checkpoint_source: str, example: Example) -> None:
    chat_format = load_chat_format(Checkpoint.open(checkpoint_source))
    events_by_seed = {
        seed: _encode_events(chat_format, response.reasoning_tokens, example)
        for seed, response in RESPONSES_BY_SEED.items()
    }

    async def generate_tokens(request: web.Request) -> web.StreamResponse:
        # The body is not parsed, so that the length of the prompt costs the worker no time.
        body = await request.read()
        seed_offset = body.rindex(b'"seed":')
        seed = int(re.findall(rb"\d+", body[seed_offset : seed_offset + 12])[0])
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in events_by_seed[seed]:
            if RESPONSES_BY_SEED[seed].is_paced:
                await asyncio.sleep(STEP_INTERVAL_SECONDS)
            await response.write(event)
        return response

    async def list_models(request: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "stub", "max_model_len": MAX_MODEL_LEN}]})

    async def decode_tokens(request: web.Request) -> web.Response:
        body = await request.json()
        return web.json_response({"prompt": chat_format.tokenizer.decode_text(body["tokens"])})

    app = web.Application(client_max_size=1 << 30)
    app.add_routes([web.get("/health", list_models), web.get("/v1/models", list_models)])
    app.add_routes(
        [web.post("/detokenize", decode_tokens), web.post("/inference/v1/generate", generate_tokens)]
    )
    web.run_app(
        app, sock=listener, backlog=1024, print=None, handler_cancellation=True, loop=uvloop.new_event_loop()
    )
