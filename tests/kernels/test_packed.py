"""Each form of the kernels for packed weights matches float64 arithmetic on the numbers that the weights stand for."""

import pytest
import torch

from inlaid.kernels import backend
from inlaid.kernels.fp8 import FP8, Quantized, has_fp8_arithmetic
from inlaid.kernels.moe.routing import RoutingConfig, route
from inlaid.kernels.packed.block_fp8 import block_fp8_gemm
from inlaid.kernels.packed.experts import prepare_packed_experts
from inlaid.kernels.packed.linear import prepare_packed_linear
from inlaid.kernels.packed.operands import KernelOptions, PackedWeights
from inlaid.kernels.packed.tiles import tile_weights
from tests.kernels.test_kernels import linear_in_float64, mix_of_experts
from tests.support.harness import DEVICE
from tests.support.kernels import assert_close, quantised_by_pytorch, random


def packed(bits, group_size, N, K):
    """Return random packed weights that use every code, and the float64 matrix that they stand for."""
    groups = torch.arange(K, device=DEVICE) // group_size
    scales = (0.5 + torch.rand(N, int(groups[-1]) + 1, device=DEVICE)) / K**0.5
    if bits == 8:
        codes = torch.randint(0, 127, (N, K), device=DEVICE) + 128 * torch.randint(0, 2, (N, K), device=DEVICE)
        values = codes.to(torch.uint8)
        values[0] &= 135  # This row has only subnormal values.
        scales /= 100
        scales[0] *= 10_000
        return PackedWeights(8, group_size, values, scales), values.view(FP8).double() * scales[:, groups]
    codes = torch.randint(0, 16, (N, K), device=DEVICE)
    zeros = torch.randint(0, 16, scales.shape, device=DEVICE)
    scales /= 6
    values = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    weights = PackedWeights(4, group_size, values, scales, zeros.to(torch.uint8))
    return weights, (codes - zeros[:, groups]).double() * scales[:, groups]


@pytest.mark.slow_except(r"(?!torch.float32-triton|torch.float16-pytorch).*")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("M", "N", "K", "group_size", "activation"),
    [
        (1, 70, 1100, 128, "swiglu"),  # K is split, and its last group is short.
        (3, 64, 256, 32, ""),
        (7, 38, 200, 200, "gelu_tanh"),  # Each row has one scale.
        (20, 16, 384, 192, "geglu"),
        (260, 24, 160, 64, "swiglu"),  # The weights are widened for the call.
        (2, 16, 60, 6, "gelu"),  # No kernel takes these groups.
    ],
)
def test_linear(dtype, bits, M, N, K, group_size, activation):
    weights, exact = packed(bits, group_size, N, K)
    x = random(M, K, dtype=dtype)
    bias = random(N, dtype=dtype)
    linear = prepare_packed_linear(weights, bias, activation, KernelOptions(dtype))
    assert_close(linear(x), linear_in_float64(x, exact, bias, activation))


def test_fp8_blocks_take_fp8_inputs(form):
    if DEVICE == "cuda" and not has_fp8_arithmetic(torch.device(DEVICE)):
        pytest.skip("needs FP8 arithmetic")
    weights, exact = packed(8, 128, 40, 320)
    linear = prepare_packed_linear(weights, None, "", KernelOptions(torch.float32, fp8_inputs=True))
    for M in (2, 260):
        x = random(M, 320)
        rounded = quantised_by_pytorch(x)
        # The interpreter rounds wrongly to FP8, so it is given what a norm would have rounded already.
        actual = linear(Quantized(*rounded) if backend.TRITON_DEVICES else x)
        expected = rounded.dequantize(torch.float64) @ exact.T
        assert (actual - expected).norm() < (1e-3 if DEVICE == "cuda" else 2e-6) * expected.norm()


@pytest.mark.parametrize("activation", ["", "swiglu"])
def test_one_accumulator_takes_any_scales(interpreted, activation):
    if DEVICE == "cuda" and not backend.is_hopper(torch.device(DEVICE)):
        pytest.skip("needs Hopper")
    weights, _ = packed(8, 128, 144, 592)
    weights.scales[1] = 0
    weights.scales[2, 1:4] = 0
    weights.scales[3, -1] = 0
    weights.scales[4, 2] *= -1
    weights.scales[5, 1] *= 1e-20
    x = Quantized(*quantised_by_pytorch(random(130, 592)))
    bias = random(144, dtype=torch.float16)
    actual = block_fp8_gemm(x, tile_weights(weights), bias, activation, torch.float16)
    assert_close(actual, linear_in_float64(x.dequantize(torch.float64), weights.dequantize(), bias, activation))


@pytest.mark.slow_except(
    r"(?!torch.float32-triton|torch.float16-(?!triton)).*-(1|40)-4|.*float32-(?!triton).*|.*16-triton-5-8"
)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("num_tokens", [1, 5, 40, 300])
def test_experts(dtype, num_tokens, bits):
    logits = random(num_tokens, 6) + torch.tensor([3, 0, 0, -99, 0, 0], device=DEVICE)  # One is crowded, one unused.
    routing = route(logits, RoutingConfig(6, 3))
    x = random(num_tokens, 160, dtype=dtype)
    gate_up, exact_gate_up = packed(bits, 64, 6 * 2 * 72, 160)
    down, exact_down = packed(bits, 32, 6 * 160, 72)
    experts = prepare_packed_experts(gate_up, down, 6, "swiglu", KernelOptions(dtype))
    expected = mix_of_experts(x, exact_gate_up.view(6, -1, 160), exact_down.view(6, 160, -1), routing)
    assert_close(experts(x, routing), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bits", "group_size", "fp8_inputs"),
    [(4, 32, False), (4, 64, False), (4, 128, False), (8, 128, False), (8, 128, True)],
)
@pytest.mark.parametrize(("N", "K", "activation"), [(37888, 3584, "swiglu"), (3584, 18944, "")])
def test_linear_at_full_size_and_its_bits(bits, group_size, fp8_inputs, N, K, activation):
    """A race between unpacking and the tensor cores shows only when several programs share each SM."""
    weights, exact = packed(bits, group_size, N, K)
    x = random(2000, K, dtype=torch.bfloat16)
    expected = linear_in_float64(x, exact, 0, activation)
    for is_deterministic in (False, True):
        options = KernelOptions(x.dtype, is_deterministic=is_deterministic, fp8_inputs=fp8_inputs)
        linear = prepare_packed_linear(weights, None, activation, options)
        whole = linear(x)
        for M in (1, 16, 17, 64, 128, 256, 2000):
            actual = linear(x[:M])
            assert (actual - expected[:M]).norm() < (0.06 if fp8_inputs else 8e-3) * expected[:M].norm()
            assert not is_deterministic or torch.equal(actual, whole[:M])
