"""Linear layers. Every matrix of a model is read here, so this is where a shard or a weight format belongs."""

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.matmul import Product, prepare_product
from inlaid.layers.weights import Weights


def linear(
    weights: Weights,
    in_shape: int | tuple[int, ...],
    outputs: Mapping[str, int],
    *,
    bias: bool,
    unbiased: Collection[str] = (),
    pad_in: int = 0,
    pad_out: int = 0,
    few_rows: bool = False,
) -> Product:
    """One product for all the checkpoint's layers in `outputs` (name to width), their results side by side.

    A tuple for `in_shape` reads a convolution whose stride is its size as a product over flattened patches.
    `unbiased` names exceptions to `bias`. `pad_in` and `pad_out` add zero features to the input and to each output.
    """
    shape = (in_shape,) if isinstance(in_shape, int) else in_shape
    matrices: list[Tensor] = []
    biases: list[Tensor] = []
    for name, width in outputs.items():
        matrix = weights.borrow(f"{name}.weight", width, *shape).flatten(1)
        matrices.append(F.pad(matrix, (0, pad_in, 0, pad_out)) if pad_in or pad_out else matrix)
        if bias:
            own = (
                matrix.new_zeros(width, dtype=weights.dtype)
                if name in unbiased
                else weights.take(f"{name}.bias", width)
            )
            biases.append(F.pad(own, (0, pad_out)))
    matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    return prepare_product(matrix, torch.cat(biases) if bias else None, weights.dtype, few_rows=few_rows)
