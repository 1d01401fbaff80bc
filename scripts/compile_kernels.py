"""This script compiles every kernel for a GPU that needn't be there, and prints each kernel's shared memory.

    python -m scripts.compile_kernels 89

The real launch code runs, on CPU tensors, so the arguments and tuning are those that a model would use.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from inlaid.kernels import backend
from inlaid.kernels.activation import activate
from inlaid.kernels.attention import metadata
from inlaid.kernels.attention.paged import paged_attention
from inlaid.kernels.attention.varlen import build_varlen_metadata, varlen_attention
from inlaid.kernels.bicubic import resize_bicubic
from inlaid.kernels.fp8 import as_slots, count_slot_bytes, quantize, values_and_scales
from inlaid.kernels.gemm.dispatch import prepare_linear
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.lora import expand_and_activate
from inlaid.kernels.moe.fused_moe import run_experts
from inlaid.kernels.moe.routing import RoutingConfig, route
from inlaid.kernels.norm import add_norm
from inlaid.kernels.packed.operands import KernelOptions
from inlaid.kernels.recurrent import state
from inlaid.kernels.recurrent.gated_delta import gated_delta_rule
from inlaid.kernels.recurrent.operands import DeltaInputs, DeltaSizes, DeltaWeights
from inlaid.kernels.recurrent.plain_state import load_states, store_states
from inlaid.kernels.rotary import QKNorm, apply_rotary, rotation_of
from inlaid.kernels.sampling.bitmask import apply_bitmasks
from inlaid.kernels.sampling.logprobs import top_logprobs
from inlaid.kernels.sampling.penalties import SETTINGS, adjust_logits
from inlaid.kernels.sampling.sample import sample_tokens
from inlaid.kernels.sampling.top_k_top_p import search_score_thresholds, set_score_thresholds
from inlaid.kernels.sandwich_norm import SandwichNorm
from inlaid.layers.quantization.fp8 import fp8_rounding
from inlaid.layers.quantization.int4 import int4_rounding


def launch_attention(dtype, in_fp8, shape, *, window=0, rotary_dim=None, has_gates=False, k_as_v=False, soft_cap=0.0):
    """Launch the rotary kernel and every kind of paged attention, for a `shape` of (heads, KV heads, head size).

    A window comes with bidirectional spans.
    """
    q_heads, kv_heads, head_size = shape
    q_step = 2 if has_gates else 1
    qkv = torch.zeros(3, q_step * q_heads + (kv_heads if k_as_v else 2 * kv_heads), head_size, dtype=dtype)
    queries = qkv[:, : q_step * q_heads : q_step]
    kv_cache = torch.zeros(32, 2 * kv_heads, head_size, dtype=dtype)
    if in_fp8:
        memory = torch.zeros(32, count_slot_bytes(2 * kv_heads, head_size), dtype=torch.uint8)
        kv_cache = as_slots(memory, 2 * kv_heads, head_size)
    indices = torch.zeros(3, dtype=torch.int32)
    rotation = rotation_of(torch.zeros(3, (rotary_dim or head_size) // 2))
    norm = QKNorm(torch.zeros(q_heads + kv_heads, head_size), 1e-6, covers_values=k_as_v)
    apply_rotary(qkv, rotation, kv_heads, norm, kv_cache, indices, has_gates=has_gates, k_as_v=k_as_v)

    sequences = metadata.Sequences(
        starts=np.array([0, 0]),
        lengths=np.array([2, 1]),
        block_offsets=np.array([0, 1]),
        blocks=np.array([0, 1]),
        block_size=16,
        window=window,
        key_ends=np.array([2, 2, 1]) if window else None,
    )
    launches = [(sequences, None), (sequences, metadata.FixedTiles(metadata.FEW_QUERIES, 2))]
    if head_size <= 128:
        cross_layout = metadata.CrossKVLayout(block_size=16, fold=4, num_slots=8)
        launches.append((metadata.CrossRuns(*sequences[:4], cross_layout), None))
    for runs, fixed in launches:
        arrays = {name: torch.tensor(array).int() for name, array in metadata.tile_arrays(runs, fixed).items()}
        for is_deterministic in (False, True):
            attn_metadata = metadata.build_metadata(runs, arrays, indices, dtype, fixed, is_deterministic)
            paged_attention(queries, kv_cache, attn_metadata, None, soft_cap, queries if has_gates else None)
            if has_gates and fixed:
                paged_attention(queries, kv_cache, metadata.without_first_key(attn_metadata), None, 0.0, queries)


def launch_gated_delta_rule(dtype):
    """Launch the recurrent and the chunked kernels, as an eager step, a CUDA graph and deterministic mode do."""
    sizes = DeltaSizes(num_key_heads=16, num_value_heads=32, key_size=128, value_size=128, conv_width=4)
    head_values = torch.zeros(sizes.num_value_heads)
    conv = torch.zeros(sizes.conv_width, sizes.conv_channels)
    weights = DeltaWeights(sizes, conv, head_values, head_values, torch.zeros(sizes.value_size), 1e-6)
    widths = [sizes.conv_channels, sizes.value_channels, sizes.num_value_heads, sizes.num_value_heads]
    layout = state.StateLayout(rows_per_plane=128, num_planes=8, plane_stride=1024)
    for lengths, is_in_graph, is_deterministic in [([1, 99], False, False), ([1, 1], True, False), ([9], False, True)]:
        ends = np.cumsum(lengths)
        stores = np.full(ends[-1], state.NO_STATE)
        stores[ends - 1] = 0
        sequences = np.array([(end - length, length, 0) for end, length in zip(ends, lengths, strict=True)])
        host = state.StateSequences(sequences, stores, np.arange(8))
        arrays = [torch.tensor(array).int() for array in host]
        state_metadata = state.StateMetadata(*arrays, host, is_in_graph, is_deterministic, {})
        inputs = DeltaInputs(*torch.zeros(len(stores), sum(widths), dtype=dtype).split(widths, 1))
        cache = state.StateCache(torch.zeros(8, sizes.key_size), layout, 0, state_metadata)
        gated_delta_rule(inputs, weights, cache)
        load_states(torch.zeros(len(stores), 33, sizes.key_size), cache)
        store_states(torch.zeros(len(stores), 33, sizes.key_size), cache)


def launch_everything(dtype, in_fp8):
    """Launch every kernel, with a real model's shapes."""

    def zeros(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype)

    def weight(*shape):
        return quantize(zeros(*shape)) if in_fp8 else zeros(*shape)

    add_norm(zeros(3, 3584), zeros(3, 3584), zeros(3584), None, 1e-6)
    add_norm(zeros(3, 768), None, zeros(768), zeros(768), 1e-6, in_fp8)
    SandwichNorm(zeros(2816), 1e-6, zeros(3, 2816), zeros(2, 2816), 0.5)(*zeros(3, 3, 2816))
    SandwichNorm(zeros(5376), 1e-6, zeros(1, 5376), to_fp8=in_fp8)(*zeros(2, 3, 5376))
    for activation in ("swiglu", "geglu"):
        activate(zeros(3, 2 * 18944), activation)

    launch_attention(dtype, in_fp8, (28, 4, 128))
    launch_attention(dtype, in_fp8, (16, 4, 256), window=1024, rotary_dim=64, has_gates=True, soft_cap=50.0)
    launch_attention(dtype, in_fp8, (16, 2, 512), k_as_v=True)
    launch_gated_delta_rule(dtype)
    apply_rotary(zeros(3, 48, 80), rotation_of(torch.zeros(3, 40)), 16)
    for head_size in (64, 72, 80):
        varlen_attention(zeros(3, 48, head_size), build_varlen_metadata(np.array([3]), torch.device("cpu")))

    for num_tokens in (1, 8, 50, 200, 500):
        rule = RoutingConfig(16, 8, sigmoid=num_tokens > 8, num_groups=4, num_kept_groups=2)
        routing = route(torch.zeros(num_tokens, 48), rule, zeros(num_tokens, dtype=torch.int32), torch.zeros(3, 16))
        run_experts(zeros(num_tokens, 2048), weight(16, 1536, 2048), weight(16, 2048, 768), routing)
    for num_tokens in (1, 200):
        routing = route(torch.zeros(num_tokens, 16), RoutingConfig(16, 8), expert_scales=torch.zeros(16))
        run_experts(zeros(num_tokens, 2816), weight(16, 1408, 2816), weight(16, 2816, 704), routing, activation="geglu")
        routing = route(torch.zeros(num_tokens, 32), RoutingConfig(16, 8, has_shared_expert=True))
        run_experts(zeros(num_tokens, 2048), weight(17, 1024, 2048), weight(17, 2048, 512), routing)
    for num_tokens in (1, 600):
        matrix = LinearWeights(*values_and_scales(weight(64, 4096)), zeros(64), "swiglu")
        linear = prepare_linear(matrix, dtype, in_decoder=True, is_deterministic=num_tokens > 1)
        linear(zeros(num_tokens, 4096))

    for is_unused in (None, zeros(3, 8, 1, dtype=torch.bool)):
        expand_and_activate(zeros(3, 256), zeros(3, 256), zeros(256, 256), is_unused, "swiglu")

    scores = torch.zeros(1, 152064)
    indices = zeros(1, dtype=torch.int64)
    seeds = zeros(1, dtype=torch.int64)
    adjust_logits(scores.to(dtype), indices, torch.zeros(1, len(SETTINGS)), history=scores.int(), bias=scores)
    sample_tokens(scores, seeds, thresholds=scores[:, 0])
    sample_tokens(scores, None)
    set_score_thresholds(scores, indices, torch.zeros(1, 4))
    search_score_thresholds(scores, indices, torch.zeros(1, 4))
    apply_bitmasks(scores, zeros(1, 2, dtype=torch.int64), zeros(1, 152064 // 32, dtype=torch.int32))
    top_logprobs(scores.to(dtype), indices, 5)
    resize_bicubic(zeros(5, 5, 3, dtype=torch.uint8), 7, 7)


def launch_packed(dtype, rounding, fp8_inputs=False):
    """Launch the kernels that read weights in 4 bits or in FP8 blocks, with every tiling."""
    options = KernelOptions(dtype, fp8_inputs=fp8_inputs)
    linear = rounding.quantize(torch.zeros(256, 2048)).linear(torch.zeros(256, dtype=dtype), "swiglu", options)
    for num_tokens in (1, 16, 32, 64, 256, 600):
        linear(torch.zeros(num_tokens, 2048, dtype=dtype))
    gate_up = rounding.quantize(torch.zeros(16 * 1408, 256))
    experts = gate_up.experts(rounding.quantize(torch.zeros(16 * 256, 704)), 16, "swiglu", options)
    for num_tokens in (1, 8, 50, 200, 500):
        experts(torch.zeros(num_tokens, 256, dtype=dtype), route(torch.zeros(num_tokens, 16), RoutingConfig(16, 8)))


def main(capability):
    """Compile for a compute capability such as 89, and print each kernel's largest shared memory in bytes."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    backend.TRITON_DEVICES.add("cpu")
    shared_bytes = {}
    original_run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = original_run(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
        shared_bytes[compiled.name] = max(compiled.metadata.shared, shared_bytes.get(compiled.name, 0))

    triton.JITFunction.run = compile_only
    for dtype in (torch.bfloat16, torch.float32):
        launch_everything(dtype, in_fp8=False)
    launch_packed(torch.bfloat16, int4_rounding(128))
    launch_packed(torch.float16, int4_rounding(32))
    launch_packed(torch.bfloat16, fp8_rounding(128))
    if capability >= 89:
        launch_everything(torch.bfloat16, in_fp8=True)
        launch_packed(torch.bfloat16, fp8_rounding(128), fp8_inputs=True)
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
