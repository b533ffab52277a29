"""Verifies a draft by sampling every position as plain decoding would, and keeping the prefix that matches.

vLLM's sampling noise is a function of the seed and the position. A request therefore gets the same tokens
whatever was drafted, which rejection sampling does not give. The acceptance probability is the same.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler


@triton.jit
def _match_drafts_kernel(
    targets, inputs, row_offsets, output, output_stride, output_counts, BLOCK_SIZE: tl.constexpr
):
    request = tl.program_id(0)
    start = tl.load(row_offsets + request)
    row_count = tl.load(row_offsets + request + 1) - start
    positions = tl.arange(0, BLOCK_SIZE)
    sampled = tl.load(targets + start + positions, mask=positions < row_count, other=-2)
    # The token drafted for a position is the input of the next row. The last row has none.
    drafted = tl.load(inputs + start + positions + 1, mask=positions + 1 < row_count, other=-1)
    output_count = tl.min(tl.where(sampled == drafted, BLOCK_SIZE, positions), axis=0) + 1
    tl.store(output + request * output_stride + positions, sampled, mask=positions < output_count)
    tl.store(output_counts + request, output_count)


class CoupledSampler(RejectionSampler):
    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: Any,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: Any,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: Any,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        targets, processed_logits = self.sampler.sample(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
            return_logprobs=True,
        )
        request_count, width = len(idx_mapping_np), self.num_speculative_steps + 1
        output = targets.new_empty(request_count, width)
        output_counts = targets.new_empty(request_count, dtype=torch.int32)
        _match_drafts_kernel[(request_count,)](
            targets, draft_sampled, cu_num_logits, output, width, output_counts, triton.next_power_of_2(width)
        )
        if replay := self.sampler.trace_replay_state:
            replay.apply_trace_to_verified(output, output_counts, draft_sampled, cu_num_logits, idx_mapping)
        return processed_logits, output, output_counts
