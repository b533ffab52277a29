import pytest
import torch
from torch import nn

from surecall_kernels.linear import (
    ROW_GROUP,
    BlockedLinear,
    WideningLinear,
    has_native_bfloat16,
    repack_linear_layers,
)

has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
parametrize_layouts = pytest.mark.parametrize(
    "layout",
    [
        pytest.param(
            BlockedLinear, marks=pytest.mark.skipif(not has_native_bfloat16(), reason="no bfloat16")
        ),
        pytest.param(WideningLinear, marks=pytest.mark.skipif(not has_avx, reason="no AVX2")),
    ],
)


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@parametrize_layouts
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 7, 130])
def test_output_equals_rounded_float64_product(layout, bias, rows):
    linear = nn.Linear(200, 75, bias).bfloat16()
    inputs = torch.randn(1, rows, 200).bfloat16()
    outputs = layout(linear)(inputs)
    assert outputs.dtype == torch.bfloat16
    torch.testing.assert_close(outputs.double(), linear.double()(inputs.double()), rtol=2**-8, atol=1e-5)


@parametrize_layouts
def test_weights_outside_float16_range_are_preserved(layout):
    linear = nn.Linear(64, 48, bias=False).bfloat16()
    row_sizes = 2.0 ** torch.linspace(-60, 60, 48).round()[:, None]
    linear.weight[:] = (1 + torch.rand(48, 64)) * 2.0 ** -torch.randint(30, (48, 64)) * row_sizes
    linear.weight[:, ::2] *= -1
    linear.weight[5] = 0
    assert torch.equal(layout(linear)(torch.eye(64).bfloat16()), linear.weight.T)


@parametrize_layouts
def test_row_output_is_independent_of_group_count(layout):
    packed = layout(nn.Linear(1536, 576).bfloat16())
    inputs = torch.randn(168, 1536).bfloat16()
    expected = packed(inputs)
    for rows in range(ROW_GROUP, len(inputs), ROW_GROUP):
        assert torch.equal(packed(inputs[:rows]), expected[:rows])


@parametrize_layouts
def test_repacking_preserves_a_tied_embedding(layout):
    model = nn.Sequential(nn.Embedding(32, 16), nn.Sequential(nn.Linear(16, 32, bias=False))).bfloat16()
    model[1][0].weight = model[0].weight
    expected = model(torch.arange(32))
    repack_linear_layers(model, layout, torch.bfloat16)
    assert type(model[1][0]) is layout
    torch.testing.assert_close(model(torch.arange(32)), expected)
