"""Applies `AdmissionPolicy` to a vLLM scheduler, by holding requests back from its waiting queue.

A held request is registered with vLLM like any other, so aborts and connectors need no special case.
"""

import math
import time
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from surecall.core.admission_hints import (
    CALL_MARKERS,
    NO_CAPACITY,
    REJECT_IF_FULL,
    get_tenant,
    has_call_marker,
)
from surecall.worker.plugin.admission import AdmissionPolicy, Footprint

SEGMENT_TOKENS = 256
"""The granularity at which shared prefixes are detected."""
GENERATION_PROMPT_TOKENS = 32
"""The end of a prompt that the next prompt may not repeat: templates rewrite the opening of a past turn."""
MIN_PREFILL_TOKENS = 1024
"""A step with this many tokens more than decoding needs measures the prefill rate."""
DECODE_TOKENS_PER_REQUEST = 8


def get_hint(request: Request, name: str) -> Any:
    params = request.sampling_params
    return params.extra_args.get(name) if params and params.extra_args else None


def is_awaiting_tool(request: Request) -> bool:
    """Whether the output has a tool call. A request aborted for a repair also resumes soon."""
    markers = get_hint(request, CALL_MARKERS)
    if request.status == RequestStatus.FINISHED_ABORTED or not isinstance(markers, str):
        return True
    return has_call_marker(request.output_token_ids, markers)


class AdmissionScheduler(Scheduler):
    """A mixin: list it before any subclass of `Scheduler`."""

    clock = staticmethod(time.monotonic)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        managers = self.kv_cache_manager.coordinator.single_type_managers
        full_attention = [manager for manager in managers if isinstance(manager, FullAttentionManager)]
        self._bounded_managers = [manager for manager in managers if manager not in full_attention]
        self._blocks_per_token = sum(1 / manager.block_size for manager in full_attention)
        self._hashes_per_segment = math.ceil(SEGMENT_TOKENS / self.hash_block_size)
        self._segment_tokens = self._hashes_per_segment * self.hash_block_size
        self.admission = AdmissionPolicy(
            self.kv_cache_config.num_blocks, self._segment_tokens * self._blocks_per_token, self.clock
        )
        self._rejectable_ids: list[str] = []
        self._step_started_at = self.clock()

    def _get_footprint(self, request: Request) -> Footprint:
        stride = self._hashes_per_segment
        segment_hashes = request.block_hashes[stride - 1 :: stride]
        tail_tokens = request.num_tokens - len(segment_hashes) * self._segment_tokens
        private_blocks = math.ceil(tail_tokens * self._blocks_per_token)
        for manager in self._bounded_managers:
            window_tokens = request.num_tokens - manager.get_num_skipped_tokens(request.num_tokens)
            private_blocks += math.ceil(window_tokens / manager.block_size) + 1
            if not request.is_finished():
                private_blocks += getattr(manager, "num_speculative_blocks", 0)
        return Footprint(segment_hashes=segment_hashes, private_blocks=private_blocks)

    def _enqueue_waiting_request(self, request: Request) -> None:
        # `add_request` registers a new request only after this call.
        if request.request_id not in self.requests:
            tenant = get_tenant(request.cache_salt)
            footprint = self._get_footprint(request)
            if not self.admission.add_request(request.request_id, tenant, request.block_hashes, footprint):
                if get_hint(request, REJECT_IF_FULL):
                    self._rejectable_ids.append(request.request_id)
                return
        super()._enqueue_waiting_request(request)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        hash_count = (request.num_prompt_tokens - GENERATION_PROMPT_TOKENS) // self.hash_block_size
        prefix_hash = (
            request.block_hashes[hash_count - 1] if 0 < hash_count <= len(request.block_hashes) else None
        )
        self.admission.finish_request(
            request.request_id,
            prefix_hash,
            self._get_footprint(request),
            awaits_tool=is_awaiting_tool(request),
        )
        return super()._free_request(request, *args, **kwargs)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request_id in self.admission.release_requests():
            super()._enqueue_waiting_request(self.requests[request_id])
        while self._rejectable_ids:
            if (request_id := self._rejectable_ids.pop()) in self.admission.held:
                # vLLM finishes the requests of this dict with their errors, after the step.
                self.grammar_compile_error_reqs[request_id] = RequestError("validation_error", NO_CAPACITY)
        if not self.running:
            self._step_started_at = self.clock()
        return super().schedule(throttle_prefills)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        now, token_count = self.clock(), scheduler_output.total_num_scheduled_tokens
        decode_tokens = DECODE_TOKENS_PER_REQUEST * len(scheduler_output.num_scheduled_tokens)
        if token_count >= decode_tokens + MIN_PREFILL_TOKENS and self._blocks_per_token:
            cache_fraction = token_count * self._blocks_per_token / self.admission.capacity_blocks
            self.admission.retention.record_prefill(cache_fraction, now - self._step_started_at)
        self._step_started_at = now
        return super().update_from_output(scheduler_output, model_runner_output)

    def get_request_counts(self) -> tuple[int, int]:
        running_count, waiting_count = super().get_request_counts()
        return running_count, waiting_count + len(self.admission.held)

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        # An idle engine sends no further stats, so its last ones must not count blocks that will be released.
        if stats and self.requests:
            resident_fraction = self.admission.blocks.total / self.admission.capacity_blocks
            stats.kv_cache_usage = min(max(stats.kv_cache_usage, resident_fraction), 1.0)
        return stats


def add_admission_control(scheduler_class: type[Scheduler]) -> type[Scheduler]:
    return type(scheduler_class.__name__, (AdmissionScheduler, scheduler_class), {})
