"""These tests compare each form of each kernel with float64 arithmetic. Without a GPU, Triton's interpreter runs."""

import functools
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from inlaid.kernels import backend
from inlaid.kernels.activation import activate
from inlaid.kernels.attention.varlen import build_varlen_metadata, varlen_attention
from inlaid.kernels.bicubic import resize_bicubic
from inlaid.kernels.cpu import native
from inlaid.kernels.fp8 import Quantized, quantize
from inlaid.kernels.gemm.dispatch import prepare_linear
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.gemm.skinny import SkinnyTiling, skinny_gemm
from inlaid.kernels.gemm.tiled import GemmTiling, gemm
from inlaid.kernels.lora import expand_and_activate
from inlaid.kernels.moe.fused_moe import run_experts
from inlaid.kernels.moe.routing import RoutingConfig, route
from inlaid.kernels.norm import add_norm
from inlaid.kernels.sampling.penalties import ENDS_OUTPUT, GENERATED_ONCE, IN_PROMPT, adjust_logits
from inlaid.kernels.sampling.sample import sample_tokens
from inlaid.kernels.sampling.top_k_top_p import set_score_thresholds
from inlaid.layers.cuda_graph import GraphPool
from tests.support.harness import DEVICE, ROOT
from tests.support.kernels import TOLERANCES, assert_close, attend, random


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("adds", [False, True])
def test_add_norm(dtype, centred, adds):
    stream, delta = random(5, 200, dtype=dtype) + 1, random(5, 200, dtype=dtype) if adds else None
    gain, bias = random(200, dtype=dtype), random(200, dtype=dtype) if centred else None
    total = stream.double() + (delta.double() if adds else 0)
    normed = F.layer_norm(total, (200,), eps=0.01) if centred else F.rms_norm(total, (200,), eps=0.01)
    assert_close(add_norm(stream, delta, gain, bias, 0.01), normed * gain + (bias if centred else 0))
    assert_close(stream, total)


def test_a_norm_keeps_all_the_bits_of_a_float32_weight(dtype):
    """In 16 bits, every one of these weights would be rounded to 1."""
    x = random(5, 200, dtype=dtype)
    weight = 1 + torch.rand(200, device=DEVICE) * torch.finfo(dtype).eps * 0.49
    expected = F.rms_norm(x.double(), (200,), eps=0.01) * weight
    normed = add_norm(x, None, weight, None, 0.01)
    assert_close(normed, expected)
    assert dtype == torch.float32 or (normed == expected.to(dtype)).float().mean() > 0.99


ACTIVATIONS = {
    "": lambda x: x,
    "swiglu": lambda x: F.silu(x[:, 0::2]) * x[:, 1::2],
    "geglu": lambda x: F.gelu(x[:, 0::2], approximate="tanh") * x[:, 1::2],
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activate(dtype, name):
    x = random(3, 2200, dtype=dtype) * 3
    assert_close(activate(x.clone(), name), ACTIVATIONS[name](x.double()))


def test_bicubic_is_pillows_to_the_bit(form):
    rng = np.random.default_rng(0)
    sizes = [*rng.integers(1, 50, (12, 4)).tolist(), (1, 1, 28, 28), (9, 30, 9, 28), (9, 9, 9, 9), (2, 1024, 3, 1036)]
    for old_height, old_width, height, width in sizes + [(1024, 1024, 1036, 1036)] * (DEVICE == "cuda"):
        pixels = rng.integers(0, 256, (old_height, old_width, 3), np.uint8)
        halfway = Image.fromarray(pixels).resize((width, old_height), Image.Resampling.BICUBIC)
        expected = halfway.resize((width, height), Image.Resampling.BICUBIC)
        np.testing.assert_array_equal(
            resize_bicubic(torch.tensor(pixels, device=DEVICE), height, width).cpu(), expected
        )


def test_adjust_logits(form):
    logits, bias = random(2, 2500), random(3, 2500)
    history = torch.full((3, 2500), 99, dtype=torch.int32, device=DEVICE)  # Request slot 0 is stale: don't read it.
    history[2] = 0
    history[2, [1, 2, 2400, 4]] = history.new_tensor(
        [IN_PROMPT, 3 * GENERATED_ONCE, IN_PROMPT + GENERATED_ONCE, ENDS_OUTPUT]
    )
    settings = torch.tensor([[0.5, 2, 0.25, 0.125, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0]], device=DEVICE)
    expected = logits.double()
    expected[0] += bias[2]
    for token, count in ((1, 0), (2, 3), (2400, 1)):
        expected[0, token] *= 0.5 if expected[0, token] > 0 else 2
        expected[0, token] -= 0.125 * count + 0.25 * (count > 0)
    expected[0] /= 0.5
    expected[0, 4] = -torch.inf
    scores = adjust_logits(logits, torch.tensor([2, 0], device=DEVICE), settings, history, bias)
    torch.testing.assert_close(scores, expected.float())


def test_both_forms_draw_the_same_tokens(interpreted, monkeypatch):
    torch.manual_seed(0)
    scores, keys = random(12, 4500), torch.randint(-(2**62), 2**62, (12,), device=DEVICE)
    keys[:2] = 0
    drawn, greedy = sample_tokens(scores, keys), sample_tokens(scores, None)
    monkeypatch.setattr(backend, "TRITON_DEVICES", set())
    assert drawn.tolist() == sample_tokens(scores, keys).tolist()
    assert greedy.tolist() == scores.argmax(1).tolist()
    assert (drawn == greedy).tolist() == [True] * 2 + [False] * 10


def test_a_row_of_nan_still_draws_an_id_in_the_vocabulary(form):
    assert 0 <= sample_tokens(torch.full((1, 300), torch.nan, device=DEVICE), None).item() < 300


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 120])
def test_every_kernel_compiles_for_smaller_cards(capability):
    pytest.importorskip("triton")
    folder = Path(backend.__file__).parent
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(folder.parents[1])}
    command = [sys.executable, "-m", "scripts.compile_kernels", str(capability)]
    shared_bytes = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    kernels = {name for file in folder.rglob("*.py") for name in re.findall(r"def (\w+_kernel)\(", file.read_text())}
    kernels -= {"skinny_gemm_kernel", "block_fp8_kernel"}  # Only Hopper runs these.
    assert set(shared_bytes) == kernels - ({"quantize_kernel"} if capability < 89 else set())  # it has no FP8
    assert max(shared_bytes.values()) <= 99 * 1024


FLOAT32_PACKED_KERNELS = """
import torch
from scripts import compile_kernels as script

script.launch_everything = lambda *arguments, **options: None
launches = [(torch.float32, script.fp8_rounding(128)), (torch.float32, script.int4_rounding(64))]
launch_packed = script.launch_packed
script.launch_packed = lambda *arguments: launches and launch_packed(*launches.pop())
script.main(80)
"""


@pytest.mark.slow
def test_packed_weights_with_float32_inputs_fit_smaller_cards():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(backend.__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", FLOAT32_PACKED_KERNELS], env=environment, cwd=ROOT)
    shared_bytes = json.loads(output)
    assert max(shared_bytes["packed_gemm_kernel"], shared_bytes["packed_experts_kernel"]) <= 99 * 1024


@pytest.mark.parametrize("num_rows", [3, 9])
@pytest.mark.parametrize(
    "rule",
    [RoutingConfig(6, 3), RoutingConfig(16, 2, normalise=False), RoutingConfig(24, 5, True, True, 2.5, 6, 3)],
    ids=str,
)
def test_routing(form, rule, num_rows):
    logits, biases = random(num_rows, 3 * rule.num_experts), 0.3 * random(3, rule.num_experts)
    routers = torch.arange(num_rows, dtype=torch.int32, device=DEVICE) % 3
    routing = route(logits, rule, routers, biases)
    for row, router in enumerate(routers.tolist()):
        own = logits[row].view(3, -1)[router].double()
        scores = own.sigmoid() if rule.sigmoid else own.softmax(0)
        groups = [*(scores + biases[router]).view(rule.num_groups, -1).tolist()]
        kept = sorted(groups, key=lambda group: sum(sorted(group)[-2:]))[-rule.num_kept_groups :]
        best = sorted(sum(kept, []), reverse=True)[: rule.top_k]  # noqa: RUF017
        experts = [sum(groups, []).index(merit) for merit in best]  # noqa: RUF017
        assert routing.experts[row].tolist() == experts
        assert_close(
            routing.weights[row], rule.scale * scores[experts] / (scores[experts].sum() if rule.normalise else 1)
        )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0])
def test_any_row_chooses_real_experts_once_each(form, value):
    for rule in (RoutingConfig(6, 3), RoutingConfig(24, 5, True, True, 1, 6, 3)):
        for experts in route(torch.full((5, rule.num_experts), value, device=DEVICE), rule).experts.tolist():
            assert len({*experts} & {*range(rule.num_experts)}) == rule.top_k


def mix_of_experts(x, gate_up, down, routing):
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(down)):
        rows, choices = (routing.experts == expert).nonzero().T
        gate, up = (x[rows].double() @ gate_up[expert].double().T).chunk(2, 1)
        out[rows] += routing.weights[rows, choices, None] * ((F.silu(gate) * up) @ down[expert].double().T)
    return out


@pytest.mark.slow_except("(?!torch.float16-triton).*")
@pytest.mark.parametrize("num_rows", [1, 4, 5, 40, 70, 300])
def test_experts(dtype, num_rows):
    logits = random(num_rows, 6) + torch.tensor([3, 0, 0, -99, 0, 0], device=DEVICE)  # one is crowded, and one unused
    routing, x = route(logits, RoutingConfig(6, 3)), random(num_rows, 150, dtype=dtype)
    gate_up, down = random(6, 2 * 70, 150, dtype=dtype) / 12, random(6, 150, 70, dtype=dtype) / 8
    assert_close(run_experts(x, gate_up, down, routing), mix_of_experts(x, gate_up, down, routing))


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "width", "inner"), [(128, 2048, 768), (256, 4096, 1024)])
def test_experts_at_full_size(count, width, inner):
    gate_up, down = (
        torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(0, shape[2] ** -0.5)
        for shape in ((count, 2 * inner, width), (count, width, inner))
    )
    for num_rows in (1, 128, 1024, 8192):
        routing, x = (
            route(random(num_rows, count), RoutingConfig(count, 8)),
            random(num_rows, width, dtype=torch.bfloat16),
        )
        actual, expected = run_experts(x, gate_up, down, routing), mix_of_experts(x, gate_up, down, routing)
        print(f"{count} experts, {num_rows} rows: relative error {(actual - expected).norm() / expected.norm():.4f}")
        assert_close(actual, expected)


def linear_in_float64(x, weight, bias, activation=""):
    return ACTIVATIONS[activation](x.double() @ weight.double().T + bias)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize(
    ("num_rows", "count", "width", "activation"),
    [(1, 7, 150, ""), (1, 38, 4200, "swiglu"), (1, 16, 32, "gelu"), (70, 150, 70, "swiglu"), (5, 80, 160, "gelu_tanh")],
)
def test_product(dtype, num_rows, count, width, activation, is_deterministic):
    x, bias = random(num_rows, width, dtype=dtype), random(count, dtype=dtype)
    weight = random(count, width, dtype=dtype) / width**0.5
    options = {"in_decoder": True, "is_deterministic": is_deterministic}
    product = prepare_linear(LinearWeights(weight, None, bias, activation), dtype, **options)
    assert_close(product(x), linear_in_float64(x, weight, bias, activation))
    unrounded, exact = (
        prepare_linear(LinearWeights(weight), dtype, in_float32=True, **options)(x),
        x.double() @ weight.double().T,
    )
    if num_rows == 1 and not is_deterministic:
        assert_close(unrounded, exact)
    assert (unrounded - exact).norm() < 2e-5 * exact.norm()  # tensor cores truncate each of their sums


@pytest.mark.parametrize("activation", ["", "swiglu"])
def test_a_product_by_bulk_copies(interpreted, activation):
    x, weight, bias = (random(*shape, dtype=torch.float16) for shape in ((300, 80), (176, 80), (176,)))
    if DEVICE == "cuda" and not backend.is_hopper(x.device):
        pytest.skip("needs Hopper")
    actual = gemm(
        x,
        LinearWeights(weight, None, bias, activation),
        x.dtype,
        GemmTiling(64, 64, 64, 4, 2, True, is_persistent=True),
    )
    assert_close(actual, linear_in_float64(x, weight, bias, activation))


@pytest.mark.parametrize("activation", ["", "swiglu"])
@pytest.mark.parametrize(("num_rows", "num_splits"), [(3, 1), (16, 3)])
def test_a_skinny_product(interpreted, num_rows, num_splits, activation):
    x, weight, bias = (random(*shape, dtype=torch.float16) for shape in ((num_rows, 272), (90, 272), (90,)))
    if DEVICE == "cuda" and not backend.is_hopper(x.device):
        pytest.skip("needs Hopper")
    tiling = SkinnyTiling(16, 64, 64, 4, 2, num_splits)
    actual = skinny_gemm(x, LinearWeights(weight, None, bias, activation), tiling)
    assert_close(actual, linear_in_float64(x, weight, bias, activation))


@pytest.mark.gpu
@pytest.mark.parametrize(("N", "K", "activation"), [(37888, 3584, "swiglu"), (3584, 18944, ""), (4610, 2112, "")])
def test_products_in_a_graph_at_full_size(N, K, activation):
    x, bias = random(65, K, dtype=torch.bfloat16), random(N, dtype=torch.bfloat16)
    weight = random(N, K, dtype=x.dtype) / K**0.5
    product = prepare_linear(LinearWeights(weight, None, bias, activation), x.dtype, in_decoder=True)
    expected = linear_in_float64(x, weight, bias, activation)
    for num_rows in (2, 8, 16, 17, 48, 64, 65):
        replay = GraphPool().capture(partial(product, x[:num_rows]))
        assert_close(replay(), expected[:num_rows])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("M", "N", "K"), [(4096, 4304, 1152), (1, 4304, 1152), (37, 70, 90)])
def test_a_towers_gelu_at_full_size(M, N, K, dtype):
    x, weight, bias = random(M, K, dtype=dtype), random(N, K, dtype=dtype) / K**0.5, random(N, dtype=dtype)
    product = prepare_linear(LinearWeights(weight, None, bias, "gelu_tanh"), dtype, in_decoder=False)
    expected = linear_in_float64(x, weight, bias, "gelu_tanh")
    assert_close(product(x), expected)
    assert_close(GraphPool().capture(partial(product, x))(), expected)


def test_each_row_is_quantised_to_its_own_scale(form):
    if DEVICE == "cpu" and backend.TRITON_DEVICES:
        pytest.skip("the interpreter rounds wrongly to FP8")
    x = random(4, 3000) * torch.tensor([[1e-20], [1], [1e20], [0]], device=DEVICE)
    values, scales = quantize(x)
    assert values.float().abs().amax(1).tolist() == [448, 448, 448, 0]
    errors = (Quantized(values, scales).dequantize(torch.float32) - x).abs()
    assert (errors <= x.abs() / 16 + scales[:, None] / 1024).all()  # half a step of three bits


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["", "swiglu"])
@pytest.mark.parametrize("in_fp8", [False, True])
def test_products_at_full_size_and_their_bits(in_fp8, activation):
    dtype, counts = torch.bfloat16, (1, 2, 8, 16, 17, 100, 200, 400, 513, 1500)
    for num_columns, depth in ((3584, 18944), (6848, 1280)):
        x, weight = random(1500, depth, dtype=dtype), random(num_columns, depth, dtype=dtype) / depth**0.5
        stored = quantize(weight) if in_fp8 else (weight, None)
        matrix = LinearWeights(*stored, random(num_columns, dtype=dtype), activation)
        exact = (quantize(x).dequantize(torch.float64), stored.dequantize(torch.float64)) if in_fp8 else (x, weight)
        expected = linear_in_float64(*exact, matrix.bias, activation)
        for is_deterministic in (False, True):
            product = prepare_linear(matrix, dtype, in_decoder=True, is_deterministic=is_deterministic)
            whole = product(x)
            for count in counts:
                error = (product(x[-count:]) - expected[-count:]).norm() / expected[-count:].norm()
                assert error < (0.03 if in_fp8 else TOLERANCES[dtype])  # Hopper keeps 14 bits of an FP8 sum
                assert not is_deterministic or torch.equal(product(x[-count:]), whole[-count:])


@pytest.mark.gpu
def test_a_norm_gives_fp8():
    arguments = random(5, 200), None, random(200), random(200), 0.01
    rounded, plain = add_norm(*arguments, True), add_norm(*arguments)
    assert (
        (rounded.dequantize(torch.float32) - plain).abs() <= plain.abs() / 16 + rounded.scales[:, None] / 1024
    ).all()


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 5, 70, 300])
def test_fp8_experts_match_their_emulation(num_rows, monkeypatch):
    routing, x = route(random(num_rows, 6), RoutingConfig(6, 3)), random(num_rows, 160)
    gate_up, down = quantize(random(6, 2 * 96, 160) / 12), quantize(random(6, 160, 96) / 8)
    actual = run_experts(x, gate_up, down, routing)
    monkeypatch.setattr(backend, "TRITON_DEVICES", set())
    expected = run_experts(x, gate_up, down, routing)
    assert (actual - expected).norm() < 0.01 * expected.norm()  # a quarter of FP8's own error


def test_cutoffs_keep_what_transformers_keeps(form):
    settings = [(20, 0.8, 0), (2500, 0.97, 0), (2500, 1, 0.01), (1200, 1, 0), (7, 1e-6, 0), (40, 0.9, 0.3)]
    scores, cutoffs = 2 * random(6, 2500), torch.tensor([(*each, 0) for each in settings], device=DEVICE)
    samples = torch.arange(5, -1, -1, device=DEVICE)
    set_score_thresholds(scores[samples].sort(descending=True).values, samples, cutoffs)
    for own, least, (top_k, top_p, min_p) in zip(scores.split(1), cutoffs[:, 3], settings, strict=True):
        expected = own
        for warp in (TopKLogitsWarper(top_k), *[TopPLogitsWarper(top_p)] * (top_p < 1), MinPLogitsWarper(min_p)):
            expected = warp(None, expected)
        assert torch.equal(own >= min(least, own.max()), expected.isfinite())
    drawn = sample_tokens(scores, torch.arange(1, 7, device=DEVICE), cutoffs[:, 3])
    assert (scores[range(6), drawn] >= cutoffs[:, 3].minimum(scores.amax(1))).all() and drawn[4] == scores[4].argmax()


def test_a_tiny_top_p_is_greedy_even_with_a_tie(form):
    scores, samples = torch.tensor([[1.0, 5, 5, 0]] * 16, device=DEVICE), torch.arange(16, device=DEVICE)
    cutoffs = torch.tensor([[4, 0.001, 0, 0]] * 16, device=DEVICE)
    set_score_thresholds(scores.sort(descending=True).values, samples, cutoffs)
    assert sample_tokens(scores, samples + 1, cutoffs[:, 3]).tolist() == [1] * 16


@pytest.mark.parametrize("in_decoder", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bfloat16_weights_with_float32_arithmetic(form, activation, in_decoder):
    x, weight, bias = 9 * random(63, 90), random(70, 90, dtype=torch.bfloat16) / 9, random(70)
    product = prepare_linear(LinearWeights(weight, None, bias, activation), torch.float32, in_decoder=in_decoder)
    assert_close(product(x), linear_in_float64(x, weight, bias, activation))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "cc -mno-avx512f"])
def test_other_compilers_and_none(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(native, "library", functools.cache(native.library.__wrapped__))
    x, weight, qkv = torch.randn(17, 40), torch.randn(50, 40).bfloat16(), torch.randn(45, 6, 20)
    assert_close(prepare_linear(LinearWeights(weight), x.dtype, in_decoder=True)(x), x.double() @ weight.double().T)
    assert_close(varlen_attention(qkv, build_varlen_metadata(np.array([45]), qkv.device)), attend(*qkv.chunk(3, 1)))
    assert len([*tmp_path.glob("inlaid/*")]) == (native.library() is not None)
    assert compiler.startswith("cc") or native.library() is None


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "gelu_tanh", "gelu"])
def test_a_row_with_no_adapter_has_the_same_bits_beside_rows_that_have_one(activation):
    base, shrunk, lora_b = random(512, 4096), random(512, 32), random(4096, 32)
    is_unused = torch.ones(512, 2, 1, dtype=torch.bool, device=DEVICE)
    is_unused[0, 1] = False
    beside = expand_and_activate(base.clone(), shrunk, lora_b, is_unused, activation)
    assert torch.equal(beside[1:], activate(base, activation)[1:])
