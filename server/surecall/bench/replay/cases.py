"""The cases of a replay: for each trace, the warm-up conversations and one case per concurrency level."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from surecall.bench.replay.traces import (
    RecordedFunction,
    RecordedMessage,
    RecordedTool,
    RecordedToolCall,
    Recording,
    Trace,
    allocate_conversations,
)
from surecall.bench.replay.turns import ReplayTurn, TurnBuilder
from surecall.bench.results import TraceSummary
from surecall.bench.workloads import FRAME_TOKENS, TOKENS_PER_RESULT, Example, generate_text
from surecall.core.errors import SetupError

MAX_DEFAULT_WARM_UP_COUNT = 8
FIRST_TOKEN_TURN_COUNT = 12
SHORT_RESULT_TOKENS = 100
LOAD_TURN_COUNT = 20


@dataclass(frozen=True)
class ReplayCase:
    name: str
    concurrency: int
    conversations: Sequence[Sequence[ReplayTurn]]
    warm_up: Sequence[Sequence[ReplayTurn]] = ()
    """Replayed before the case, and not timed."""
    background: Sequence[Sequence[ReplayTurn]] = ()
    """One conversation per further agent. They are not measured, and repeat until the case is done."""
    is_recorded: bool = True


@dataclass
class CaseBuilder:
    turn_builder: TurnBuilder
    concurrency: Sequence[int]
    cases: list[ReplayCase] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_trace(
        self,
        trace: Trace,
        warm_up_count: int | None,
        max_counts: Sequence[int] | None,
        max_turn_count: int | None,
    ) -> TraceSummary:
        builder, total, recordings = self.turn_builder, len(trace.recordings), iter(trace.recordings)
        if warm_up_count is None:
            warm_up_count = min(MAX_DEFAULT_WARM_UP_COUNT, total // 4)
        builder.skipped_turns.clear()
        counts = allocate_conversations(max(0, total - warm_up_count), self.concurrency, max_counts)

        def build_conversations(count: int) -> list[list[ReplayTurn]]:
            built = (
                builder.build_turns(recording, max_turn_count) for recording in islice(recordings, count)
            )
            return list(filter(None, built))

        warm_up, case_count = build_conversations(warm_up_count), len(self.cases)
        for requested, count in zip(self.concurrency, counts, strict=True):
            conversations = build_conversations(count)
            agent_count = min(requested, len(conversations))
            name = trace.name if agent_count == requested else f"{trace.name} (short of {requested} agents)"
            history_tokens = sum(turns[-1].token_count for turns in conversations)
            self.notes.append(
                f"{trace.name} at concurrency {requested}: {agent_count} agents, {len(conversations)} "
                f"conversations, {sum(map(len, conversations))} turns, {history_tokens:,} tokens of history."
            )
            if conversations:
                self.cases.append(ReplayCase(name, agent_count, conversations, warm_up))
                warm_up = []
        skipped_turns = dict(builder.skipped_turns)
        skipped = [
            f"Skipped turns of {trace.name}: {n}, because {reason}." for reason, n in skipped_turns.items()
        ]
        if len(self.cases) == case_count:
            summary = f"{trace.name} has no turn to measure after {warm_up_count} warm-up conversations."
            raise SetupError(" ".join([summary, *skipped]))
        self.notes += skipped
        return TraceSummary(total, trace.duplicate_count, warm_up_count, skipped_turns)

    def add_first_token(self, history_tokens: int, examples: Sequence[Example]) -> None:
        """One agent with a long cached history, alone or beside agents with short histories."""
        history_turn_count = history_tokens // TOKENS_PER_RESULT
        load_sizes = [SHORT_RESULT_TOKENS] * LOAD_TURN_COUNT
        result_sizes = [TOKENS_PER_RESULT - FRAME_TOKENS] * history_turn_count
        result_sizes += [SHORT_RESULT_TOKENS] * (FIRST_TOKEN_TURN_COUNT + 2)
        for concurrency in self.concurrency:
            recording = _generate_recording(f"long {concurrency}", result_sizes, examples)
            self.turn_builder.skipped_turns.clear()
            turns = self.turn_builder.build_turns(recording)[history_turn_count:]
            if len(turns) < FIRST_TOKEN_TURN_COUNT + 2:
                reasons = "; ".join(self.turn_builder.skipped_turns)
                raise SetupError(
                    f"The part first-token cannot run with --history {history_tokens}: {reasons}."
                )
            recordings = (
                _generate_recording(f"load {n}", load_sizes, examples) for n in range(concurrency - 1)
            )
            background = list(map(self.turn_builder.build_turns, recordings))
            name = f"first token after {history_tokens:,} tokens"
            self.cases.append(
                ReplayCase(name, concurrency, [turns[2:]], [turns[:2]], background, is_recorded=False)
            )


def _generate_recording(name: str, result_sizes: Sequence[int], examples: Sequence[Example]) -> Recording:
    """An agent that makes one call per entry of `result_sizes`, and gets a result of that many tokens."""
    rng, messages = random.Random(name), [RecordedMessage("user", f"Work through the case `{name}`.")]
    for index, token_count in enumerate(result_sizes):
        example = rng.choice(examples)
        function = RecordedFunction(example.name, msgspec.json.encode(example.arguments).decode())
        call = RecordedToolCall(f"call{index}", function)
        messages.append(RecordedMessage("assistant", reasoning=generate_text(20, rng), tool_calls=[call]))
        messages.append(RecordedMessage("tool", generate_text(token_count, rng), tool_call_id=call.id))
    return Recording(messages, [RecordedTool(example.tool["function"]) for example in examples], name)
