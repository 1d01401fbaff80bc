"""On a GPU, a tower's slowest plain layers get faster forms. The self-check then compares it with its old self."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inlaid.layers.mlp import SIZE_MULTIPLE

ALIGNED_BYTES = 16  # cuBLAS runs at a third of its speed unless a row's size is a multiple of this.
PROBE_TOLERANCE = 0.02  # This is a few roundings in bfloat16.


def use_faster_layers(model: nn.Module) -> None:
    """Pad each linear layer that has an awkward size, and run each RMSNorm as one kernel."""
    for module in model.modules():
        if type(module) is nn.Linear:
            _pad_if_unaligned(module)
        elif _is_rms_norm(module):
            module.forward = partial(_rms_norm, module, module.forward)


def _pad_if_unaligned(layer: nn.Linear) -> None:
    num_outputs, num_inputs = layer.weight.shape
    pad_out, pad_in = (
        -size % SIZE_MULTIPLE if size * layer.weight.element_size() % ALIGNED_BYTES else 0
        for size in layer.weight.shape
    )
    if not (pad_out or pad_in):
        return
    weight = F.pad(layer.weight.data, (0, pad_in, 0, pad_out))
    bias = None if layer.bias is None else F.pad(layer.bias.data, (0, pad_out))
    layer.weight.data = weight[:num_outputs, :num_inputs]  # The model may read this, and it needs no memory of its own.

    def forward(input: Tensor) -> Tensor:
        padded = F.pad(input, (0, pad_in)) if pad_in else input
        return F.linear(padded, weight, bias)[..., :num_outputs].contiguous()

    layer.forward = forward  # type: ignore[method-assign]


def _is_rms_norm(module: Any) -> bool:
    """Return whether a module normalises its input's last axis as an RMSNorm does. Each model has its own class."""
    has_only_weight = not list(module.children()) and module.state_dict().keys() == {"weight"}
    if not (has_only_weight and module.weight.ndim == 1 and hasattr(module, "variance_epsilon")):
        return False
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    # The mean tells a LayerNorm apart, the slope a norm of groups, and the small row a misplaced epsilon.
    row = torch.linspace(0.5, 2, len(module.weight), device=module.weight.device)
    probe = torch.stack((row, -row * module.variance_epsilon**0.5))[None].to(module.weight.dtype)
    try:
        expected = module(probe)
    except (RuntimeError, ValueError, IndexError):  # It takes another shape.
        return False
    actual = _rms_norm(module, module.forward, probe)
    is_alike = expected.shape == actual.shape and expected.dtype == actual.dtype
    return is_alike and torch.allclose(actual, expected, PROBE_TOLERANCE, 0)


def _rms_norm(module: Any, own_forward: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != module.weight.dtype:
        return own_forward(hidden_states)
    return F.rms_norm(hidden_states, module.weight.shape, module.weight, module.variance_epsilon)
