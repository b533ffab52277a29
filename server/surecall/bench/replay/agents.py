"""Closed-loop agents: each sends a turn, waits for the response and for its tool, and sends the next."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import aiohttp
import msgspec

from surecall.bench.client import encode_request, send_request
from surecall.bench.replay.traces import RecordedMessage
from surecall.bench.replay.turns import ReplayTurn
from surecall.bench.response import ReceivedToolCall, TimedResponse
from surecall.bench.results import Sample, compute_digest, score_response
from surecall.bench.targets import Target


@dataclass
class AgentPool:
    session: aiohttp.ClientSession
    target: Target
    tool_latency_seconds: float = 0
    responses: list[tuple[ReplayTurn, TimedResponse]] = field(default_factory=list)

    async def run_conversations(
        self, conversations: Iterable[Sequence[ReplayTurn]], concurrency: int
    ) -> None:
        queue = iter(conversations)
        await asyncio.gather(*(self._run_agent(queue) for _ in range(concurrency)))

    async def _run_agent(self, queue: Iterator[Sequence[ReplayTurn]]) -> None:
        for turns in queue:
            for index, turn in enumerate(turns):
                if index:
                    await asyncio.sleep(self.tool_latency_seconds * turn.latency_factor)
                response = await send_request(
                    self.session, self.target, encode_request(self.target, turn.request, True)
                )
                self.responses.append((turn, response))
                if response.failure == "timed out":
                    return  # A stalled server would cost the timeout again for every remaining turn.

    def score_responses(self) -> list[Sample]:
        """In the order of the recordings. `is_correct` is whether the response equals the recorded one."""
        samples = []
        for turn, response in sorted(self.responses, key=lambda pair: pair[0].request["seed"]):
            sample = score_response(turn.id, response, None, turn.request)
            is_equal = sample.digest == compute_digest(_build_response(turn.expected))
            samples.append(msgspec.structs.replace(sample, is_correct=is_equal and not sample.is_truncated))
        return samples


def _build_response(message: RecordedMessage) -> TimedResponse:
    functions = (call.function for call in message.tool_calls or ())
    calls = (ReceivedToolCall("", function.name, function.arguments or "{}") for function in functions)
    return TimedResponse([message.get_reasoning()], [message.content or ""], dict(enumerate(calls)))
