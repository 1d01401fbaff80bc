"""Matrix products without Triton: on an x86 CPU whichever library suits the shape, and FP8 by emulation."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.activation import activate
from inlaid.kernels.fp8 import quantise
from inlaid.kernels.matrix import Matrix

Product = Callable[[Tensor], Tensor]

IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")


def prepare_cpu_product(matrix: Matrix, dtype: torch.dtype, *, few_rows: bool) -> Product:
    if matrix.scales is None:
        product = _plain_product(matrix.weight, matrix.bias, dtype, few_rows)
    else:  # float16 holds every FP8 value
        unscaled = _plain_product(matrix.weight.half(), None, torch.float32, few_rows)
        product = partial(_emulated_fp8_product, unscaled, matrix.scales, matrix.bias)
    activation = matrix.activation
    return (lambda x: activate(product(x), activation)) if activation else product


def _plain_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, few_rows: bool) -> Product:
    stored_in_16_bits = weight.element_size() == 2
    weight = weight.to(dtype, copy=weight.is_cpu)  # not the file's view
    if weight.is_cpu and IS_X86 and dtype == torch.float32:
        if few_rows and stored_in_16_bits and _fits_fbgemm(weight):  # float16 weights, float32 arithmetic
            return partial(_fbgemm_product, torch.ops.quantized.linear_prepack_fp16(weight, bias))
        if not few_rows and torch.backends.mkldnn.is_available():  # MKL, behind `F.linear`, is slow on AMD's cores
            return partial(_onednn_product, torch.ops.mkldnn._reorder_linear_weight(weight, 1024), bias)
    return partial(F.linear, weight=weight, bias=bias)


def _emulated_fp8_product(unscaled: Product, scales: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    values, row_scales = quantise(x)
    total = unscaled(values.float()).mul_(row_scales[:, None]).mul_(scales)
    return (total if bias is None else total.add_(bias)).to(x.dtype)


def _fits_fbgemm(weight: Tensor) -> bool:
    least, most = map(float, weight.aminmax())
    return torch.backends.quantized.engine in ("x86", "fbgemm") and max(-least, most) <= torch.finfo(torch.float16).max


def _fbgemm_product(packed: torch.ScriptObject, x: Tensor) -> Tensor:
    # Searching the packed object for an override costs as much as a small product.
    with torch._C.DisableTorchFunction():
        return torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


def _onednn_product(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
