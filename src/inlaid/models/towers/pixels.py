from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from inlaid.layers.weights import Weights


class PixelScaler:
    """Normalises uint8 pixels on the device, so that the host stores, hashes and sends a quarter of the bytes."""

    def __init__(
        self, settings: Mapping[str, Any], mean: Sequence[float], std: Sequence[float], weights: Weights
    ) -> None:
        """`mean` and `std` are the family's, for a checkpoint whose `settings` have none."""
        mean64, std64 = (
            torch.tensor(values, dtype=torch.float64).reshape(-1, 1)
            for values in (settings.get("image_mean", mean), settings.get("image_std", std))
        )
        self.scale = (settings.get("rescale_factor", 1 / 255) / std64).to(weights.device, torch.float32)
        self.shift = (-mean64 / std64).to(weights.device, torch.float32)
        self.dtype = weights.dtype

    def __call__(self, patches: Tensor) -> Tensor:
        """[patches, 3, pixels] to [patches, 3 * pixels]."""
        return patches.float().mul_(self.scale).add_(self.shift).to(self.dtype).flatten(1)
