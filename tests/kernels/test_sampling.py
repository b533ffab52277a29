import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from surecall_kernels import sampling


def pack_bitmask(allowed):
    padded = np.pad(allowed.numpy(), [(0, 0), (0, -allowed.shape[1] % 32)])
    return torch.from_numpy(np.packbits(padded, axis=1, bitorder="little").view(np.int32))


def build_random_batch(rows, size, density, seed, dtype=torch.float32):
    torch.manual_seed(seed)
    allowed = torch.rand(rows, size) < density
    allowed[torch.arange(rows), torch.randint(size, (rows,))] = True
    logits = (3 * torch.randn(rows, size + 5)).to(dtype)[:, :size]
    temperatures = torch.tensor([0.0, 0.7, 1.0, 2.0]).repeat(rows)[:rows]
    return allowed, (
        logits,
        pack_bitmask(allowed),
        temperatures,
        torch.randint(2**sampling.KEY_BITS, (rows,)),
    )


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_samples_follow_softmax_over_allowed_tokens(temperature):
    sample_count, size = 40_000, 40
    torch.manual_seed(1)
    logits, allowed = torch.randn(size), torch.arange(size) % 3 > 0
    keys = torch.randint(2**sampling.KEY_BITS, (sample_count,))
    bitmask, temperatures = (
        pack_bitmask(allowed.expand(sample_count, -1)),
        torch.full([sample_count], temperature),
    )
    counts = sampling.sample_tokens(logits.expand(sample_count, -1), bitmask, temperatures, keys).bincount(
        minlength=size
    )
    expected = sample_count * (logits[allowed] / temperature).softmax(0)
    assert not counts[~allowed].any()
    # Chi-squared with 25 degrees of freedom exceeds 52.6 with probability 0.001.
    assert ((counts[allowed] - expected) ** 2 / expected).sum() < 52.6


def test_greedy_selects_the_allowed_argmax():
    allowed, (logits, bitmask, _, keys) = build_random_batch(8, 1000, 0.1, seed=2)
    expected = torch.where(allowed, logits, -torch.inf).argmax(1)
    assert torch.equal(sampling.sample_tokens(logits, bitmask, torch.zeros(8), keys), expected)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 400, 5000]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_truncation_matches_transformers(seed, temperature, top_k, top_p, min_p):
    torch.manual_seed(seed)
    logits = torch.randn(1000).masked_fill(torch.rand(1000) < 0.2, -torch.inf)
    expected = logits[None].double() / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or 1000),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    kept = sampling.truncate_logits(logits, temperature, top_k, top_p, min_p)
    assert torch.equal(kept, logits.masked_fill(expected[0].isinf(), -torch.inf))


def test_only_repetition_penalty_counts_prompt_tokens():
    logits = torch.tensor([4.0, -4.0, 4.0, 4.0, 4.0])
    prompt, output_tokens = torch.tensor([0, 1, 1]), torch.tensor([2, 3, 3])
    penalised = sampling.apply_penalties(
        logits, torch.cat([prompt, output_tokens]), output_tokens, 2, 0.5, 0.25
    )
    assert penalised.tolist() == [2, -8, 2 - 0.5 - 0.25, 2 - 0.5 - 0.5, 4]
    assert logits.tolist() == [4, -4, 4, 4, 4]


def test_triton_kernel_matches_torch_sampling(tmp_path):
    """On a GPU if there is one, else in Triton's interpreter, which is chosen at import."""
    pytest.importorskip("triton")
    batches = [
        build_random_batch(4, size, density, seed=size, dtype=dtype)[1]
        for size in (1, 33, 2048, 5001)
        for density in (0, 0.5, 1)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    batches.append(build_random_batch(4, 163_840, 0.5, seed=0)[1])
    torch.save(batches, tmp_path / "batches.pt")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    program = (
        "import torch; from surecall_kernels.fused_sampling import sample_tokens as sample;"
        f"print([sample(*batch).tolist() for batch in torch.load('batches.pt', '{device}')])"
    )
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert json.loads(output) == [sampling.sample_tokens(*batch).tolist() for batch in batches]


def test_triton_kernel_compiles_for_hopper(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from surecall_kernels.fused_sampling import BLOCK_SIZE, sample_blocks

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = ["*bf16", "*i32", "*fp32", "*i64", "*fp32", "*i64", "i32", "i32", "i32", "constexpr"]
    signature = dict(zip(sample_blocks.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(sample_blocks, signature, {"block_size": BLOCK_SIZE})
    hopper = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    assert triton.compile(source, target=hopper).asm["cubin"]
