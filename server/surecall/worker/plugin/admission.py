"""Admission control: which conversations keep their history in the KV cache, and which requests wait.

A resident conversation has its blocks counted against the cache's capacity, while it runs and for a
retention time after each turn. Its requests start at once. Any other request starts when its history fits
beside the resident ones. The policy only counts blocks: it decides when a request starts, never its output.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from surecall.worker.plugin.retention import RetentionEstimator

MAX_HOLD_SECONDS = 120.0
"""A request that has been held this long starts even if its history does not fit."""
MIN_RESIDENCY_SECONDS = 30.0
"""After that, its conversation is not suspended for this long, so that the prefill serves several turns."""
HIGH_WATERMARK = 0.97
"""The fraction of the cache that resident conversations may use. The rest is for output in progress."""
LOW_WATERMARK = 0.9
"""Held requests start only up to this fraction, so that resident histories can grow."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """The KV cache blocks of one history."""

    segment_hashes: Sequence[Hashable]
    """One per full segment. Histories share a segment's blocks exactly if they share its hash."""
    private_blocks: float
    """The partial last segment, recurrent states and sliding windows."""


@dataclass(eq=False, slots=True, kw_only=True)
class ConversationState:
    tenant: str
    started_at: float
    footprint: Footprint
    is_resident: bool = False
    protected_until: float = 0.0
    arrived_at: float = 0.0
    """When its current request arrived."""


@dataclass(eq=False, slots=True, kw_only=True)
class IdlePeriod:
    """The time between a conversation's turns."""

    conversation: ConversationState
    prefix_hash: Hashable
    started_at: float
    awaits_tool: bool
    has_ended: bool = False


@dataclass(slots=True)
class BlockAccounting:
    """The blocks of resident conversations, with shared prefixes counted once."""

    blocks_per_segment: float
    total: float = 0.0
    by_tenant: dict[str, float] = field(default_factory=dict)
    _conversation_counts: Counter[str] = field(default_factory=Counter)
    _reference_counts: Counter[Hashable] = field(default_factory=Counter)

    def count_missing_blocks(self, footprint: Footprint) -> float:
        missing = itertools.filterfalse(self._reference_counts.__contains__, footprint.segment_hashes)
        return len(list(missing)) * self.blocks_per_segment + footprint.private_blocks

    def add_conversation(self, conversation: ConversationState) -> None:
        added = self.count_missing_blocks(conversation.footprint)
        self._reference_counts.update(conversation.footprint.segment_hashes)
        self._conversation_counts[conversation.tenant] += 1
        self.by_tenant[conversation.tenant] = self.by_tenant.get(conversation.tenant, 0) + added
        self.total += added
        conversation.is_resident = True

    def remove_conversation(self, conversation: ConversationState) -> None:
        for segment_hash in conversation.footprint.segment_hashes:
            if (count := self._reference_counts.pop(segment_hash)) > 1:
                self._reference_counts[segment_hash] = count - 1
        removed = self.count_missing_blocks(conversation.footprint)
        self.by_tenant[conversation.tenant] -= removed
        self.total -= removed
        self._conversation_counts[conversation.tenant] -= 1
        if not self._conversation_counts[conversation.tenant]:
            del self._conversation_counts[conversation.tenant], self.by_tenant[conversation.tenant]
        conversation.is_resident = False

    def set_footprint(self, conversation: ConversationState, footprint: Footprint) -> None:
        if was_resident := conversation.is_resident:
            self.remove_conversation(conversation)
        conversation.footprint = footprint
        if was_resident:
            self.add_conversation(conversation)


class AdmissionPolicy:
    """Call `add_request` and `finish_request` once per request, and `release_requests` before each step."""

    def __init__(self, capacity_blocks: int, blocks_per_segment: float, clock: Callable[[], float]) -> None:
        self.capacity_blocks = capacity_blocks
        self.blocks = BlockAccounting(blocks_per_segment)
        self.retention = RetentionEstimator()
        self.held: dict[str, ConversationState] = {}
        """By request id, in order of arrival."""
        self._clock = clock
        self._running: dict[str, ConversationState] = {}
        self._idle_by_prefix: dict[Hashable, list[IdlePeriod]] = {}
        self._idle_residents: set[IdlePeriod] = set()
        self._timers: list[tuple[float, int, Callable[[IdlePeriod], None], IdlePeriod]] = []
        self._timer_ids = itertools.count()
        self._has_changed = False

    def add_request(
        self, request_id: str, tenant: str, block_hashes: Sequence[Hashable], footprint: Footprint
    ) -> bool:
        """Return True if the request starts now, and False if it is held."""
        now = self._run_timers()
        if idle := self._find_idle_period(block_hashes):
            conversation = idle.conversation
            self.blocks.set_footprint(conversation, footprint)
            self._suspend_conversations(now)
            self._end_idle_period(idle, now - idle.started_at)
        else:
            conversation = ConversationState(tenant=tenant, started_at=now, footprint=footprint)
        conversation.arrived_at = now
        self._has_changed = True
        if conversation.is_resident or self._can_admit(conversation, 0 if self.held else HIGH_WATERMARK):
            self._start_request(request_id, conversation, now)
            return True
        self.held[request_id] = conversation
        return False

    def finish_request(
        self, request_id: str, prefix_hash: Hashable | None, footprint: Footprint, *, awaits_tool: bool
    ) -> None:
        """`prefix_hash` is a block hash that the next prompt will contain, or None if there is none."""
        now = self._run_timers()
        self._has_changed = True
        if self.held.pop(request_id, None):
            return
        conversation = self._running.pop(request_id)
        if prefix_hash is None:
            self.blocks.remove_conversation(conversation)
            return
        self.blocks.set_footprint(conversation, footprint)
        idle = IdlePeriod(
            conversation=conversation, prefix_hash=prefix_hash, started_at=now, awaits_tool=awaits_tool
        )
        self._idle_by_prefix.setdefault(prefix_hash, []).append(idle)
        self._idle_residents.add(idle)
        retention_seconds = self.retention.get_retention_seconds(conversation.tenant, awaits_tool)
        for delay, action in (
            (retention_seconds, self._release_blocks),
            (self.retention.break_even_seconds, self._expire_conversation),
        ):
            heapq.heappush(self._timers, (now + delay, next(self._timer_ids), action, idle))
        self._suspend_conversations(now)

    def release_requests(self) -> list[str]:
        """Return the ids of the held requests that start now."""
        now = self._run_timers()
        released = []
        while self.held and (request_id := self._select_request(now)):
            self._start_request(request_id, self.held.pop(request_id), now)
            released.append(request_id)
        self._has_changed = False
        return released

    def _select_request(self, now: float) -> str | None:
        request_id, conversation = next(iter(self.held.items()))
        if now - conversation.arrived_at >= MAX_HOLD_SECONDS:
            conversation.protected_until = now + MIN_RESIDENCY_SECONDS
            return request_id
        if not self._has_changed:
            return None
        usage = self.blocks.by_tenant
        request_id, conversation = min(
            self.held.items(), key=lambda item: (usage.get(item[1].tenant, 0), item[1].started_at)
        )
        return (
            request_id if not self.blocks.by_tenant or self._can_admit(conversation, LOW_WATERMARK) else None
        )

    def _can_admit(self, conversation: ConversationState, watermark: float) -> bool:
        """Whether it fits below `watermark`, or within its tenant's share at the expense of other tenants."""
        missing_blocks = self.blocks.count_missing_blocks(conversation.footprint)
        if self.blocks.total + missing_blocks <= watermark * self.capacity_blocks:
            return True
        tenant_count = len(self.blocks.by_tenant) + (conversation.tenant not in self.blocks.by_tenant)
        tenant_blocks = self.blocks.by_tenant.get(conversation.tenant, 0) + missing_blocks
        return tenant_count > 1 and tenant_blocks <= LOW_WATERMARK * self.capacity_blocks / tenant_count

    def _start_request(self, request_id: str, conversation: ConversationState, now: float) -> None:
        self._running[request_id] = conversation
        if not conversation.is_resident:
            self.blocks.add_conversation(conversation)
            self._suspend_conversations(now)

    def _suspend_conversations(self, now: float) -> None:
        """Release idle conversations down to the high watermark: first after text, then the newest."""
        max_blocks, usage = HIGH_WATERMARK * self.capacity_blocks, self.blocks.by_tenant
        while self.blocks.total > max_blocks:
            candidates = [
                idle
                for idle in self._idle_residents
                if idle.conversation.protected_until <= now
                and usage[idle.conversation.tenant] > max_blocks / len(usage)
            ]
            if not candidates:
                return
            self._release_blocks(
                max(candidates, key=lambda idle: (not idle.awaits_tool, idle.conversation.started_at))
            )

    def _find_idle_period(self, block_hashes: Sequence[Hashable]) -> IdlePeriod | None:
        """The idle conversation with the longest prompt that `block_hashes` continues."""
        matches: Iterable[list[IdlePeriod] | None] = map(self._idle_by_prefix.get, reversed(block_hashes))
        periods = next(filter(None, matches), None)
        return periods[-1] if periods else None

    def _release_blocks(self, idle: IdlePeriod) -> None:
        if idle in self._idle_residents:
            self._idle_residents.remove(idle)
            self.blocks.remove_conversation(idle.conversation)
            self._has_changed = True

    def _expire_conversation(self, idle: IdlePeriod) -> None:
        self._release_blocks(idle)
        self._end_idle_period(idle, float("inf"))

    def _end_idle_period(self, idle: IdlePeriod, idle_seconds: float) -> None:
        idle.has_ended = True
        self._idle_residents.discard(idle)
        self._idle_by_prefix[idle.prefix_hash].remove(idle)
        if not self._idle_by_prefix[idle.prefix_hash]:
            del self._idle_by_prefix[idle.prefix_hash]
        self.retention.record_idle_time(idle.conversation.tenant, idle.awaits_tool, idle_seconds)

    def _run_timers(self) -> float:
        """Return the current time."""
        now = self._clock()
        while self._timers and self._timers[0][0] <= now:
            *_, action, idle = heapq.heappop(self._timers)
            if not idle.has_ended:
                action(idle)
        return now
