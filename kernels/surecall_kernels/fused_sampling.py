"""`sampling.sample_tokens` as a Triton kernel that reads the logits once and writes no copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surecall_kernels import sampling

BLOCK_SIZE = 2048
_MULTIPLIER = tl.constexpr(sampling.HASH_MULTIPLIER)
_NOISE_SHIFT = tl.constexpr(32 - sampling.NOISE_BITS)
_NOISE_STEP = tl.constexpr(2.0**-sampling.NOISE_BITS)


@triton.jit
def _hash_uint32(words):
    words = (words ^ (words >> 16)) * _MULTIPLIER
    words = (words ^ (words >> 16)) * _MULTIPLIER
    return words ^ (words >> 16)


@triton.jit
def sample_blocks(
    logits,
    bitmask,
    temperatures,
    keys,
    scores,
    best_tokens,
    vocab_size,
    logits_stride,
    bitmask_stride,
    block_size: tl.constexpr,
):
    row, block_index = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block_index * block_size + tl.arange(0, block_size)
    is_in_range = tokens < vocab_size
    words = tl.load(bitmask + row * bitmask_stride + (tokens >> 5), mask=is_in_range, other=0)
    score = tl.load(logits + row * logits_stride + tokens, mask=is_in_range, other=0).to(tl.float32)

    noise = _hash_uint32(_hash_uint32(tokens.to(tl.uint32)) ^ tl.load(keys + row).to(tl.uint32))
    uniform = ((noise >> _NOISE_SHIFT).to(tl.float32) + 0.5) * _NOISE_STEP
    score -= tl.load(temperatures + row) * tl.log(-tl.log(uniform))
    score = tl.where(((words >> (tokens & 31)) & 1) != 0, score, float("-inf"))

    best_score, index = tl.max(score, 0, return_indices=True)
    slot = row * tl.num_programs(1) + block_index
    tl.store(scores + slot, best_score)
    tl.store(best_tokens + slot, block_index * block_size + index)


def sample_tokens(logits: Tensor, bitmask: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
    """Rows may be strided, but each must be contiguous. Blocks give parallelism within one row."""
    row_count, vocab_size = logits.shape
    grid = (row_count, triton.cdiv(vocab_size, BLOCK_SIZE))
    scores = logits.new_empty(grid, dtype=torch.float32)
    best_tokens = logits.new_empty(grid, dtype=torch.int64)
    sample_blocks[grid](
        logits,
        bitmask,
        temperatures,
        keys,
        scores,
        best_tokens,
        vocab_size,
        logits.stride(0),
        bitmask.stride(0),
        BLOCK_SIZE,
    )
    return best_tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]
