"""Chooses how a matrix is multiplied, from its shape and the number of rows. Nothing is tuned at run time."""

from bisect import bisect_left
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.activation import activate
from inlaid.kernels.backend import is_hopper, uses_triton
from inlaid.kernels.cpu_product import Product, prepare_cpu_product
from inlaid.kernels.fp8 import quantise
from inlaid.kernels.lone_product import lone_product
from inlaid.kernels.matrix import Matrix
from inlaid.kernels.tiled_product import Tiling, tiled_product

MOST_ROWS = (16, 64, 128, 256, 512, 2**31)  # in each class, which has one tiling for a matrix

_compiled: set[Any] = set()


def prepare_product(
    matrix: Matrix, dtype: torch.dtype, *, few_rows: bool, is_deterministic: bool = False, in_float32: bool = False
) -> Product:
    """For rows of `dtype`. `few_rows` says that it is a decoder's, whose rows come from many requests, or from one."""
    if not uses_triton(matrix.weight.device):
        product = prepare_cpu_product(matrix, torch.float32 if in_float32 else dtype, few_rows=few_rows)
        return (lambda x: product(x.float())) if in_float32 else product
    if matrix.scales is None:
        matrix = matrix._replace(weight=matrix.weight.to(dtype, copy=matrix.weight.is_cpu).contiguous())
    return _DeviceProduct(matrix, dtype, torch.float32 if in_float32 else dtype, few_rows, is_deterministic)


class _DeviceProduct:
    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, out_dtype: torch.dtype, few_rows: bool, is_deterministic: bool
    ) -> None:
        self._matrix, self._out_dtype = matrix, out_dtype
        is_fixed = is_deterministic and few_rows  # a tower then runs one item at a time, which fixes its shapes
        self._has_lone = few_rows and not is_fixed
        self._tilings = [choose_tiling(matrix, most, is_fixed or dtype != out_dtype) for most in MOST_ROWS]
        weight, _, bias, activation = matrix
        kind = weight.shape, weight.dtype, weight.device, dtype, out_dtype, bias is None, activation, few_rows, is_fixed
        if weight.is_cuda and kind not in _compiled:  # now, since a rehearsal meets only some classes
            _compiled.add(kind)
            for num_rows in (1, 2, *(most + 1 for most in MOST_ROWS[:-1])):
                self(weight.new_zeros((num_rows, weight.shape[1]), dtype=dtype))

    def __call__(self, x: Tensor) -> Tensor:
        matrix, num_rows = self._matrix, x.shape[0]
        rows = x.contiguous() if matrix.scales is None else quantise(x)
        if num_rows == 1 and self._has_lone:
            return lone_product(rows, matrix, self._out_dtype)
        if tiling := self._tilings[bisect_left(MOST_ROWS, num_rows)]:
            return tiled_product(rows, matrix, self._out_dtype, tiling)
        return activate(F.linear(x, matrix.weight, matrix.bias), matrix.activation)


def choose_tiling(matrix: Matrix, most_rows: int, is_fixed: bool) -> Tiling | None:
    """None for cuBLAS."""
    weight = matrix.weight
    if not (
        is_hopper(weight.device)
        and weight.element_size() <= 2
        and weight.shape[0] % 16 == 0
        and weight.shape[1] % 16 == 0
    ):
        return Tiling(64, 64, 128, 4, 3) if is_fixed or matrix.scales is not None else None
    if most_rows > 512 and matrix.activation:
        return Tiling(128, 256, 128, 8, 4 if matrix.activation == "swiglu" else 3, True, 0, 1)
    if not is_fixed and matrix.scales is None:
        return None
    if most_rows > 512:
        return Tiling(128, 256, 128, 8, 3, True, 0, 1)
    if most_rows == 16 and matrix.scales is None:
        return Tiling(16, 32, 512, 4, 4, False, 16)
    return Tiling(64, 64, 256, 4, 4, True)
