"""Clients of the three APIs. Each module translates a chat request, and parses its API's responses."""

from collections.abc import Callable
from dataclasses import dataclass

from surecall.bench.protocols import chat, messages, responses
from surecall.bench.response import TimedResponse
from surecall.core.request import Json


@dataclass(frozen=True)
class ProtocolAdapter:
    path: str
    translate_request: Callable[[Json], Json]
    read_body: Callable[[Json, TimedResponse], None]
    read_event: Callable[[Json, TimedResponse], None]


APIS = {
    "chat": ProtocolAdapter("/chat/completions", dict, chat.read_body, chat.read_event),
    "responses": ProtocolAdapter(
        "/responses", responses.translate_request, responses.read_body, responses.read_event
    ),
    "messages": ProtocolAdapter(
        "/messages", messages.translate_request, messages.read_body, messages.read_event
    ),
}
