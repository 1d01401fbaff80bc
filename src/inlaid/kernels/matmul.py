"""Matrix products: cuBLAS on a GPU; on a CPU, 16-bit weights with float32 arithmetic where that loses nothing."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]


def prepare_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, few_rows: bool) -> Product:
    """The function `x @ weight.T + bias` in `dtype`. `few_rows` says that reading the weight will be the cost."""
    bias = None if bias is None else bias.to(dtype)
    if few_rows and dtype == torch.float32 and _fits_fbgemm(weight):
        return partial(_fbgemm_product, torch.ops.quantized.linear_prepack_fp16(weight.float(), bias))
    return partial(F.linear, weight=weight.to(dtype), bias=bias)


def _fits_fbgemm(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.element_size() == 2
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and bool(weight.abs().max() <= torch.finfo(torch.float16).max)
    )


def _fbgemm_product(packed: torch.ScriptObject, x: Tensor) -> Tensor:
    # Searching the packed object for an override costs as much as a small product.
    with torch._C.DisableTorchFunction():
        return torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
