from torch import Tensor

from inlaid.kernels.norm import add_norm
from inlaid.layers.weights import Weights


class Norm:
    """RMSNorm or, with `centred`, LayerNorm."""

    def __init__(self, weights: Weights, width: int, eps: float, *, centred: bool = False) -> None:
        self.gain = weights.take("weight", width)
        self.bias = weights.take("bias", width) if centred else None
        self.eps = eps

    def __call__(self, stream: Tensor, delta: Tensor | None) -> Tensor:
        """Add the previous branch's `delta` to the residual `stream` in place, and return the stream normalised."""
        return add_norm(stream, delta, self.gain, self.bias, self.eps)
