"""Matrix products: cuBLAS or a one-row kernel on a GPU, and on an x86 CPU whichever library suits the shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import cdiv, jit, next_power_of_2, tl, uses_triton

Product = Callable[[Tensor], Tensor]

IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
MOST_LONE_BYTES = 2**26  # cuBLAS reads a larger matrix as fast
LONE_COLUMNS, LONE_DEPTH = 2, 2048


def prepare_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, few_rows: bool) -> Product:
    """The function `x @ weight.T + bias` in `dtype`. `few_rows` says that reading the weight will be the cost."""
    stored_in_16_bits = weight.element_size() == 2
    weight, bias = weight.to(dtype, copy=weight.is_cpu), None if bias is None else bias.to(dtype)  # not the file's view
    if weight.is_cpu and IS_X86 and dtype == torch.float32:
        if few_rows and stored_in_16_bits and _fits_fbgemm(weight):  # float16 weights, float32 arithmetic
            return partial(_fbgemm_product, torch.ops.quantized.linear_prepack_fp16(weight, bias))
        if not few_rows and torch.backends.mkldnn.is_available():  # MKL, behind `F.linear`, is slow on AMD's cores
            return partial(_onednn_product, torch.ops.mkldnn._reorder_linear_weight(weight, 1024), bias)
    if weight.is_cuda and few_rows and weight.nbytes <= MOST_LONE_BYTES:
        return partial(lone_product, weight=weight.contiguous(), bias=bias)
    return partial(F.linear, weight=weight, bias=bias)


def lone_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, but faster for one row, where cuBLAS leaves most multiprocessors idle."""
    return _launch(x, weight, bias, x.dtype) if _is_lone(x) else F.linear(x, weight, bias)


def float32_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, never rounded to their type."""
    if _is_lone(x):
        return _launch(x, weight, None, torch.float32)
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return F.linear(x.float(), weight.float())


def _is_lone(x: Tensor) -> bool:
    return x.shape[:-1] == (1,) and x.is_contiguous() and uses_triton(x.device)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    num_columns, depth = weight.shape
    out = x.new_empty((1, num_columns), dtype=dtype)
    lone_product_kernel[(cdiv(num_columns, LONE_COLUMNS),)](
        x, weight, bias, out, num_columns, depth, LONE_COLUMNS, min(LONE_DEPTH, next_power_of_2(depth))
    )
    return out


@jit()
def lone_product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    rows = weight + (columns % COLUMNS)[:, None] * DEPTH
    terms = tl.zeros((BLOCK_COLUMNS, BLOCK_DEPTH), tl.float32)
    for done in tl.static_range(0, DEPTH, BLOCK_DEPTH):
        depths = done + tl.arange(0, BLOCK_DEPTH)[None, :]
        inside = depths < DEPTH
        terms += tl.load(x + depths, inside, 0.0).to(tl.float32) * tl.load(rows + depths, inside, 0.0).to(tl.float32)
    total = tl.sum(terms, 1)
    if bias is not None:
        total += tl.load(bias + columns % COLUMNS).to(tl.float32)
    tl.store(out + columns, total, columns < COLUMNS)


def _fits_fbgemm(weight: Tensor) -> bool:
    least, most = map(float, weight.aminmax())
    return torch.backends.quantized.engine in ("x86", "fbgemm") and max(-least, most) <= torch.finfo(torch.float16).max


def _fbgemm_product(packed: torch.ScriptObject, x: Tensor) -> Tensor:
    # Searching the packed object for an override costs as much as a small product.
    with torch._C.DisableTorchFunction():
        return torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


def _onednn_product(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
