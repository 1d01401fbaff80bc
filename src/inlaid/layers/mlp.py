"""Feed-forward layers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from inlaid.kernels.activation import silu_and_mul
from inlaid.kernels.matmul import Product
from inlaid.layers.linear import linear
from inlaid.layers.weights import Weights

WIDTH_MULTIPLE = 16  # cuBLAS runs at half speed on a width such as 3,420
MAX_ROWS = 32768  # at once; the inner activations of a huge image would take memory from the KV cache
GELUS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_pytorch_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "gelu_new": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
}


class _MLP:
    up: Product
    activation: Callable[[Tensor], Tensor]
    down: Product

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[0] > MAX_ROWS:
            return torch.cat([self(rows) for rows in x.split(MAX_ROWS)])
        return self.down(self.activation(self.up(x)))


class GatedMLP(_MLP):
    """SwiGLU."""

    def __init__(
        self, weights: Weights, width: int, inner: int, activation: str, *, bias: bool, few_rows: bool = False
    ) -> None:
        if activation != "silu":
            raise ValueError(f"hidden_act is {activation!r}, but a gated layer supports only 'silu'.")
        padding = -inner % WIDTH_MULTIPLE
        halves = {"gate_proj": inner, "up_proj": inner}
        self.activation = silu_and_mul
        self.up = linear(weights, width, halves, bias=bias, pad_out=padding, few_rows=few_rows)
        self.down = linear(weights, inner, {"down_proj": width}, bias=bias, pad_in=padding, few_rows=few_rows)


class GeluMLP(_MLP):
    """Two linear layers, called `names` in the checkpoint, around a GELU. `widths` are in, inner and out."""

    def __init__(
        self,
        weights: Weights,
        names: tuple[str, str],
        widths: tuple[int, int, int],
        activation: str,
        *,
        few_rows: bool = False,
    ) -> None:
        if activation not in GELUS:
            raise ValueError(f"hidden_act is {activation!r}. Supported: {', '.join(GELUS)}.")
        self.activation = GELUS[activation]
        self.up = linear(weights, widths[0], {names[0]: widths[1]}, bias=True, few_rows=few_rows)
        self.down = linear(weights, widths[1], {names[1]: widths[2]}, bias=True, few_rows=few_rows)
