"""Sampling under a grammar's bitmask, in torch. `fused_sampling` selects the same tokens on a GPU.

The token with the highest `logit + temperature * Gumbel noise` is an exact sample from the softmax. The noise
is a hash of the row's key and the token's id, so a sample does not depend on the rest of the batch.
"""

import torch
from torch import Tensor

HASH_MULTIPLIER = 0x45D9F3B
NOISE_BITS = 23
KEY_BITS = 31
_EXPECTED_NUCLEUS_SIZE = 256


def apply_bitmask(logits: Tensor, bitmask: Tensor) -> Tensor:
    """-inf for each token whose bit is clear. Token `t` is bit `t % 32` of int32 word `t // 32`."""
    bits = bitmask[..., None] >> torch.arange(32, dtype=torch.int32, device=bitmask.device) & 1
    return logits.masked_fill(bits.flatten(-2)[..., : logits.shape[-1]] == 0, -torch.inf)


def _hash_uint32(words: Tensor) -> Tensor:
    for _ in range(2):
        words = (words ^ words >> 16) * HASH_MULTIPLIER & 0xFFFFFFFF
    return words ^ words >> 16


def sample_tokens(logits: Tensor, bitmask: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
    """One allowed token for each row. Temperature 0 is greedy; `keys` are random numbers of KEY_BITS bits."""
    scores = apply_bitmask(logits.float(), bitmask)
    if temperatures.any():
        words = _hash_uint32(
            _hash_uint32(torch.arange(logits.shape[1], device=logits.device)) ^ keys[:, None]
        )
        uniform = ((words >> 32 - NOISE_BITS) + 0.5) / 2**NOISE_BITS
        scores -= temperatures[:, None] * (-uniform.log()).log()
    return scores.argmax(1)


def apply_penalties(
    logits: Tensor,
    all_tokens: Tensor,
    output_tokens: Tensor,
    repetition: float,
    presence: float,
    frequency: float,
) -> Tensor:
    """Penalise one row: `repetition` counts `all_tokens`, the other penalties only `output_tokens`."""
    logits = logits.to(torch.float32, copy=True)
    repeated = logits[all_tokens]
    logits[all_tokens] = torch.where(repeated > 0, repeated / repetition, repeated * repetition)
    counts = output_tokens.bincount(minlength=len(logits))
    limit = torch.finfo(logits.dtype).max
    return (logits - frequency * counts - presence * (counts > 0)).clamp(-limit, limit)


def truncate_logits(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """One masked row with its tail at -inf: top-k, then top-p, then min-p. Ties are all kept."""
    weights = ((logits.double() - logits.max()) / temperature).exp()
    if 0 < top_k < len(weights):
        weights *= weights >= weights.topk(top_k).values[-1]
    min_weight = min_p
    if top_p < 1:
        nucleus_mass = top_p * weights.sum()
        ranked = weights.topk(min(_EXPECTED_NUCLEUS_SIZE, len(weights))).values
        if ranked.sum() < nucleus_mass:
            ranked = weights.sort(descending=True).values
        min_weight = max(min_weight, float(ranked[(ranked.cumsum(0)[:-1] < nucleus_mass).sum()]))
    return logits.masked_fill((weights < min(min_weight, 1)) | (weights == 0), -torch.inf)
