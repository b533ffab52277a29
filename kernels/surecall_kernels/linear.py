"""Linear layers with their weights repacked once for the CPU's matrix kernels. Nothing is quantised."""

import math

import torch
from torch import Tensor, nn

ROW_GROUP = 3
"""With a multiple of this many rows, a row's result does not depend on the others. oneDNN and FBGEMM
sum a remainder of one or two rows in another order."""


def has_native_bfloat16() -> bool:
    """oneDNN also emulates bfloat16 on plain AVX-512, but there widening is faster."""
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class BlockedLinear(nn.Module):
    """oneDNN's blocked layout, which `nn.Linear` would rebuild on every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")
        return outputs


class WideningLinear(nn.Module):
    """FBGEMM's kernel, which reads float16 weights and multiplies in float32. It needs only AVX2.

    float16 has more mantissa than bfloat16 but less range, so each row is first scaled to the top of that
    range by a power of two. That is exact for every weight down to 2**-31 of its row's largest.
    """

    MAX_EXPONENT = math.frexp(torch.finfo(torch.float16).max)[1] - 1

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach().to(torch.float32, copy=True)
        row_maximums = torch.maximum(weight.amax(1), -weight.amin(1))
        self.scale = torch.exp2((row_maximums.frexp().exponent - self.MAX_EXPONENT).clamp(min=-126).float())
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.div_(self.scale[:, None]), None)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs.float(), self.packed)
        outputs *= self.scale
        if self.bias is not None:
            outputs += self.bias
        return outputs.to(inputs.dtype)


def select_linear_layout(
    device: torch.device, dtype: torch.dtype
) -> type[BlockedLinear | WideningLinear] | None:
    """Return None where no layout is faster than `nn.Linear`."""
    if device.type != "cpu" or dtype == torch.float32:
        return None
    if dtype == torch.bfloat16 and has_native_bfloat16():
        return BlockedLinear
    return WideningLinear if torch.backends.cpu.get_cpu_capability().startswith("AVX") else None


def repack_linear_layers(
    module: nn.Module, layout: type[BlockedLinear | WideningLinear], dtype: torch.dtype
) -> None:
    """Replace the linear layers of `dtype` one by one, so that peak memory grows by one layer only."""
    for name in [name for name, _ in module.named_modules()]:
        child = module.get_submodule(name)
        if type(child) is nn.Linear and child.weight.dtype == dtype:
            module.set_submodule(name, layout(child))
