"""Makes vLLM emit scripts on a real GPU, while random weights do the computation that is timed.

vLLM's trace replay overwrites each sampled token, and accepts a draft token only if it equals the trace. It
indexes the trace by the model runner's token count minus the prompt length, so the position stays correct
when a request is sent again with appended tokens, after a jump or a preemption.
"""

from functools import cache
from pathlib import Path

import torch
from vllm.model_executor.model_loader import dummy_loader
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.sample.trace_replay import TraceReplayState

from surecall.bench.simulator.control import SimulatorControl, SimulatorStats, find_script


def initialize_weight(tensor: torch.Tensor, name: str = "") -> None:
    """vLLM's dummy weights are near zero, norms included, so a MoE router would not depend on the token."""
    if tensor.is_floating_point() and tensor.device.type != "meta":
        with torch.no_grad():
            if tensor.dim() <= 1:
                tensor.fill_(1)
            else:
                # Unit-variance embeddings keep the hidden states specific to their token.
                tensor.normal_(std=1 if tensor.size(0) > 100_000 else 0.02)


@cache
def patch_vllm(control_directory: str) -> None:
    control, stats = SimulatorControl(Path(control_directory)), SimulatorStats()
    original_update = Scheduler.update_from_output

    def add_request(self: TraceReplayState, req_idx: int, sampling_params: SamplingParams) -> None:
        # vLLM rejects `trace_decode_token_ids` beside a grammar, and the chat API has no such field.
        script = find_script(control.scripts, sampling_params.seed) or []
        self.trace_len.np[req_idx] = len(script)
        self.trace_token_ids.stage_write(req_idx, 0, script)

    def update_from_output(
        self: Scheduler, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if token_count := scheduler_output.total_num_scheduled_tokens:
            stats.steps += 1
            stats.tokens += token_count
            stats.request_steps += sum(map(bool, model_runner_output.sampled_token_ids or ()))
            control.write_stats(stats)
        return original_update(self, scheduler_output, model_runner_output)

    TraceReplayState.add_request = add_request  # type: ignore[method-assign]
    Scheduler.update_from_output = update_from_output  # type: ignore[method-assign]
    dummy_loader.initialize_single_dummy_weight = initialize_weight  # type: ignore[attr-defined,assignment]
