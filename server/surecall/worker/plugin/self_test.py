"""The start-up self-test: the loaded model's greedy output is the same with and without acceleration."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from surecall.worker.plugin.scheduler import AsyncDraftingScheduler, DraftingScheduler
from surecall.worker.settings import ACCELERATED_ID, PLAIN_ID

logger = init_logger("vllm.surecall")

# Copying is easy for any model, and fails unless jumped and drafted tokens were computed at their positions.
# The repeated words make lookups propose drafts that are partly rejected.
PROMPT = "Each line is written twice.\nThe old mill turns slowly.\nThe old mill turns slowly.\n"
FIRST_FORCED_TEXT = "Seven amber foxes counted forty quiet violins beside the frozen harbour.\nSeven amber"
SECOND_FORCED_TEXT = ".\nThe old foxes counted slowly beside the old harbour wall.\nThe old"
# The space after a forced text fixes its last token, which a longer one could otherwise replace.
GRAMMAR = f"""%llguidance {{}}
start: {json.dumps(FIRST_FORCED_TEXT)} WORDS {json.dumps(SECOND_FORCED_TEXT)} WORDS
WORDS: /( [a-z]{{1,12}}){{1,10}}/"""
MAX_TOKENS = 64
LOGPROB_TOLERANCE = 0.5
"""In nats. A GPU rounds differently for each batch shape, so tokens this close may be swapped."""
CLIENT_INDEX = -1


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    """The top tokens at each position."""


def find_first_mismatch(plain: Continuation, accelerated: list[int]) -> int | None:
    """The position at which the two differ, unless a near-tie explains it."""
    for position, (expected, token) in enumerate(zip(plain.tokens, accelerated, strict=False)):
        if token != expected:
            top = plain.logprobs[position] if plain.logprobs else {}
            is_tie = token in top and top[token] >= max(top.values()) - LOGPROB_TOLERANCE
            return None if is_tie else position
    return None if len(accelerated) == len(plain.tokens) > 0 else min(len(accelerated), len(plain.tokens))


class SelfTestScheduler(DraftingScheduler):
    """Runs the self-test as its first two requests. Clients' requests with a grammar wait for the result."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.self_test_passed: bool | None = None
        self.continuations: dict[str, Continuation] = {}

    def has_requests(self) -> bool:
        # The engine's loop calls this first. While the scheduler is being built, blocks cannot be hashed yet.
        if not self.continuations:
            self._add_test_request(PLAIN_ID)
        return super().has_requests()

    def _add_test_request(self, request_id: str) -> None:
        self.continuations[request_id] = Continuation()
        tokenizer = self.structured_output_manager.tokenizer
        assert tokenizer
        hash_function = get_hash_fn_by_name(self.cache_config.prefix_caching_hash_algo)
        hasher = get_request_block_hasher(self.hash_block_size, hash_function, self.num_hash_lookahead_tokens)
        constraint = StructuredOutputsParams(grammar=GRAMMAR)
        constraint._backend = "guidance"
        params = SamplingParams(
            temperature=0,
            max_tokens=MAX_TOKENS,
            structured_outputs=constraint,
            logprobs=5 if request_id == PLAIN_ID else None,
            stop_token_ids=[tokenizer.eos_token_id],
        )
        request = Request(
            request_id,
            tokenizer.encode(PROMPT),
            params,
            None,
            client_index=CLIENT_INDEX,
            cache_salt=request_id,
            block_hasher=hasher if self.cache_config.enable_prefix_caching else None,
        )
        self.structured_output_manager.grammar_init(request)
        self.add_request(request)

    def _finish_self_test(self) -> None:
        plain, accelerated = self.continuations[PLAIN_ID], self.continuations[ACCELERATED_ID].tokens
        self.self_test_passed = find_first_mismatch(plain, accelerated) is None
        if self.self_test_passed:
            state = "on" if self.settings.uses_forced_tokens else "off"
            logger.info("Jump-forward is %s, and drafts passed the start-up self-test.", state)
        else:
            logger.warning(
                "Jump-forward is off, and so are lookups: they failed the start-up self-test. "
                "Plain decoding gave %s, and accelerated decoding %s.",
                plain.tokens,
                accelerated,
            )
        self.settings.report_started()

    def is_accelerated(self, request: Request) -> bool:
        return bool(self.self_test_passed) or request.request_id == ACCELERATED_ID

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        has_grammar = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        if self.self_test_passed is None and has_grammar and request.client_index != CLIENT_INDEX:
            return False
        return super()._handle_blocked_waiting_request(request)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        batches = super().update_from_output(scheduler_output, model_runner_output)
        if test_batch := batches.pop(CLIENT_INDEX, None):
            self._record_outputs(test_batch)
        if self.self_test_passed is None and not self.continuations.keys() & self.requests.keys():
            if ACCELERATED_ID in self.continuations:
                self._finish_self_test()
            else:
                self._add_test_request(ACCELERATED_ID)
        return batches

    def _record_outputs(self, batch: EngineCoreOutputs) -> None:
        for output in batch.outputs:
            continuation = self.continuations[output.request_id]
            continuation.tokens += output.new_token_ids
            if output.request_id == PLAIN_ID and batch.packed_logprobs:
                tokens, logprobs, *_ = batch.packed_logprobs.slice_request(0, len(output.new_token_ids))
                rows = zip(tokens.tolist(), logprobs.tolist(), strict=True)
                continuation.logprobs += (dict(zip(*row, strict=True)) for row in rows)

    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        # The engine notifies each aborted request's frontend, and the self-test has none.
        finished = super().finish_requests(request_ids, finished_status)
        return [request for request in finished if request.client_index != CLIENT_INDEX]


class AsyncSelfTestScheduler(SelfTestScheduler, AsyncDraftingScheduler):
    pass
