"""Causal attention over a batch that concatenates the new tokens of several sequences."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass(eq=False)
class SequenceKVCache:
    """One sequence's keys and values. Each is contiguous, so attention reads it in place."""

    precision: torch.dtype
    """The dtype of the attention computation. Keys and values keep the model's dtype."""
    capacity: int = 0
    layers: dict[int, list[Tensor]] = field(default_factory=dict)
    """Keys, then values, each as (1, heads, positions, width)."""

    def write_layer(self, layer: int, start: int, *states: Tensor) -> list[Tensor]:
        """Store a layer's keys and values from position `start` on, and return the layer."""
        stored = self.layers.get(layer, [])
        if not stored or stored[0].shape[2] != self.capacity:
            resized = [new.new_empty(1, new.shape[1], self.capacity, new.shape[3]) for new in states]
            for old, buffer in zip(stored, resized, strict=False):
                buffer[:, :, :start] = old[:, :, :start]
            stored = self.layers[layer] = resized
        for buffer, new in zip(stored, states, strict=True):
            buffer.narrow(2, start, new.shape[2]).copy_(new)
        return stored

    def copy_from(self, source: "SequenceKVCache", start: int, end: int) -> None:
        for layer, states in source.layers.items():
            self.write_layer(layer, start, *(state[:, :, start:end] for state in states))


@dataclass(eq=False)
class AttentionSpan:
    """The positions of one sequence that a batch computes."""

    kv_cache: SequenceKVCache
    start: int
    end: int
    _biases: dict[int, Tensor] = field(default_factory=dict)

    def get_bias(self, window: int, device: torch.device) -> Tensor:
        """The additive mask: 0 where a query attends to a key, else -inf. It starts at the first such key."""
        if window not in self._biases:
            keys = torch.arange(max(0, self.start + 1 - window), self.end, device=device)
            distance = torch.arange(self.start, self.end, device=device)[:, None] - keys
            is_masked = (distance < 0) | (distance >= window)
            self._biases[window] = torch.where(is_masked, -torch.inf, 0).to(self.kv_cache.precision)
        return self._biases[window]


@dataclass(frozen=True)
class AttentionConfig:
    """One layer's attention options. None selects the standard behaviour."""

    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


def compute_batch_attention(
    spans: list[AttentionSpan],
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    config: AttentionConfig,
) -> Tensor:
    """(1, heads, tokens, width) in, (1, tokens, heads, width) out. Writes `key` and `value` to the caches."""
    outputs = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
    sizes = [span.end - span.start for span in spans]
    span_tensors = (torch.split(tensor, sizes, 2) for tensor in (outputs.transpose(1, 2), query, key, value))
    for span, output, queries, *states in zip(spans, *span_tensors, strict=True):
        bias = span.get_bias(config.window or span.end, query.device)
        visible_keys = slice(span.end - bias.shape[1], span.end)
        keys, values = (
            state[:, :, visible_keys].to(bias.dtype)
            for state in span.kv_cache.write_layer(layer, span.start, *states)
        )
        output.copy_(_compute_attention(queries.to(bias.dtype), keys, values, bias, config))
    return outputs


def _compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, config: AttentionConfig
) -> Tensor:
    if config.softcap is None and config.sinks is None:
        return scaled_dot_product_attention(queries, keys, values, bias, scale=config.scale, enable_gqa=True)
    groups = (keys.shape[1], -1)
    scores = (torch.unflatten(queries, 1, groups) @ keys.mT[:, :, None]).flatten(1, 2)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    scores *= config.scale or queries.shape[3] ** -0.5
    if config.softcap is not None:
        scores = (scores / config.softcap).tanh() * config.softcap
    scores += bias
    log_normalizer = scores.logsumexp(3, keepdim=True)
    if config.sinks is not None:
        log_normalizer = log_normalizer.logaddexp(config.sinks.view(-1, 1, 1).to(log_normalizer.dtype))
    weights = (scores - log_normalizer).exp().to(values.dtype)
    return (torch.unflatten(weights, 1, groups) @ values[:, :, None]).flatten(1, 2)
