"""Time the fused Triton sampler beside mask-then-sample in torch. Needs a GPU."""

import sys
from functools import partial

import torch
import typer
from torch import Tensor
from triton.testing import do_bench

from surecall_kernels import fused_sampling, sampling

VOCAB_SIZE = 163_840


def mask_then_sample(logits: Tensor, bitmask: Tensor, temperatures: Tensor) -> Tensor:
    """The baseline. It uses exponential noise, which is faster than `torch.multinomial`."""
    weights = (sampling.apply_bitmask(logits, bitmask) / temperatures[:, None]).softmax(1)
    return weights.div_(torch.empty_like(weights).exponential_()).argmax(1)


def run_benchmark() -> None:
    """Time the fused sampler and torch at batch sizes 1 to 256. Needs a CUDA GPU."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, vocabulary {VOCAB_SIZE:,}, bfloat16, half of the tokens allowed")
    print("batch  torch us  fused us  ratio")
    for row_count in (2**power for power in range(9)):
        logits = 3 * torch.randn(row_count, VOCAB_SIZE, dtype=torch.bfloat16)
        bitmask = torch.randint(-(2**31), 2**31, (row_count, VOCAB_SIZE // 32), dtype=torch.int32)
        batch = (logits, bitmask, torch.ones(row_count))
        keys = torch.randint(2**sampling.KEY_BITS, (row_count,))
        mismatch_count = int(
            (fused_sampling.sample_tokens(*batch, keys) != sampling.sample_tokens(*batch, keys)).sum()
        )
        if (
            mismatch_count > 1
        ):  # The two logarithms round differently, which can change the result of a near-tie.
            sys.exit(f"The kernel and its reference differ on {mismatch_count} of {row_count} rows.")
        torch_us = 1000 * do_bench(partial(mask_then_sample, *batch), return_mode="median")
        fused_us = 1000 * do_bench(partial(fused_sampling.sample_tokens, *batch, keys), return_mode="median")
        print(f"{row_count:5} {torch_us:9.1f} {fused_us:9.1f} {torch_us / fused_us:5.1f}x")


if __name__ == "__main__":
    typer.run(run_benchmark)
