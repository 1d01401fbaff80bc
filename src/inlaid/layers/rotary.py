"""Rotary positions. One table, giving each frequency its axis, covers plain, M-RoPE and image-grid schemes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inlaid.kernels.rotary import Rotation, rotation_of


def rotary_frequencies(theta: float, num_channels: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, num_channels, 2, dtype=torch.float32) / num_channels)


class Rotary:
    """Computes angles and looks nothing up, so a position may be any number, negative or fractional too."""

    def __init__(self, frequencies: Tensor, axes: Sequence[int], device: torch.device, scale: float = 1.0) -> None:
        if len(axes) != len(frequencies):
            raise ValueError(f"The rotary sections cover {len(axes)} frequencies, but a head has {len(frequencies)}.")
        self.frequencies = frequencies.to(device)
        self.axes = torch.tensor(axes, device=device)
        self.scale = scale

    def __call__(self, positions: Tensor) -> Rotation:
        """From float32 [rows, axes]."""
        return rotation_of(positions.index_select(1, self.axes) * self.frequencies, self.scale)
