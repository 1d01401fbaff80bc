"""On a GPU, a tower's slowest plain layers get faster forms. The self-check then compares it with its old self."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from inlaid.layers.mlp import SIZE_MULTIPLE

ALIGNED_BYTES = 16  # cuBLAS runs at a third of its speed unless a row's size is a multiple of this.
PROBE_TOLERANCE = 0.02  # This is a few roundings in bfloat16.
WRONG_SHAPE = (RuntimeError, ValueError, IndexError, TypeError, AttributeError)  # A module may not take a probe.


def use_faster_layers(model: nn.Module) -> None:
    """Pad each MLP that has an awkward intermediate size, and run each RMSNorm as one kernel.

    Each model has its own classes for these, so a module is known by what it does to a probe.
    """
    for module in model.modules():
        if len(inspect.signature(module.forward).parameters) != 1:
            continue
        if _is_rms_norm(module):
            module.forward = partial(_rms_norm, module, module.forward)
        else:
            _pad_if_unaligned_mlp(module)


def _pad_if_unaligned_mlp(module: nn.Module) -> None:
    layers = [child for child in module.children() if type(child) is nn.Linear]
    if len(layers) < 2 or len(list(module.parameters())) != sum(len(list(layer.parameters())) for layer in layers):
        return
    down = max(layers, key=lambda layer: layer.in_features)
    ups = [layer for layer in layers if layer is not down]
    size = down.in_features
    if size * down.weight.element_size() % ALIGNED_BYTES == 0 or any(up.out_features != size for up in ups):
        return
    probe = torch.arange(2 * ups[0].in_features, device=down.weight.device).sin().view(1, 2, -1).to(down.weight.dtype)
    originals = [(parameter, parameter.data) for parameter in module.parameters()]
    padding = -size % SIZE_MULTIPLE
    with suppress(*WRONG_SHAPE):
        expected = module(probe).float()
        down.weight.data = F.pad(down.weight.data, (0, padding))
        for parameter in (parameter for up in ups for parameter in up.parameters()):
            parameter.data = torch.cat((parameter.data, parameter.new_zeros(padding, *parameter.shape[1:])))
        if (module(probe) - expected).norm() <= PROBE_TOLERANCE * expected.norm():
            return
    for parameter, data in originals:
        parameter.data = data


def _is_rms_norm(module: Any) -> bool:
    """Return whether a module normalises its input's last axis as an RMSNorm does."""
    has_only_weight = not list(module.children()) and module.state_dict().keys() == {"weight"}
    if not (has_only_weight and module.weight.ndim == 1 and hasattr(module, "variance_epsilon")):
        return False
    # The mean tells a LayerNorm apart, the slope a norm of groups, and the small row a misplaced epsilon.
    row = torch.linspace(0.5, 2, len(module.weight), device=module.weight.device)
    probe = torch.stack((row, -row * module.variance_epsilon**0.5))[None].to(module.weight.dtype)
    try:
        expected = module(probe)
    except WRONG_SHAPE:
        return False
    actual = _rms_norm(module, module.forward, probe)
    is_alike = expected.shape == actual.shape and expected.dtype == actual.dtype
    return is_alike and torch.allclose(actual, expected, PROBE_TOLERANCE, 0)


def _rms_norm(module: Any, own_forward: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != module.weight.dtype:
        return own_forward(hidden_states)
    return F.rms_norm(hidden_states, module.weight.shape, module.weight, module.variance_epsilon)
