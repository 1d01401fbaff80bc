"""Qwen2.5-VL's vision transformer: any image size, windowed attention, and a merger of 2 x 2 patches."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inlaid.kernels.backend import to_device
from inlaid.kernels.bicubic import resize_bicubic
from inlaid.kernels.rotary import Rotation, rotate
from inlaid.kernels.segment_attention import SegmentPlan, plan_segments, segment_attention
from inlaid.layers.linear import linear
from inlaid.layers.mlp import GatedMLP, GeluMLP
from inlaid.layers.norm import Norm
from inlaid.layers.rotary import Rotary, rotary_frequencies
from inlaid.layers.weights import Weights
from inlaid.models.towers.pixels import PixelScaler
from inlaid.prompt import Media

NORM_EPS = 1e-6
ROPE_THETA = 10000.0


class Windows(NamedTuple):
    """An image's cells (the patches that merge into one row), reordered so that each window is one run."""

    cells: np.ndarray  # the cells' row-major indices, in that order
    lengths: np.ndarray  # patches in each window
    positions: np.ndarray  # float32 [patches, (row, column)]


@lru_cache(maxsize=64)
def _windows(num_rows: int, num_columns: int, merge: int, window_side: int) -> Windows:
    rows, columns = np.divmod(np.arange(num_rows * num_columns), num_columns)
    window = rows // window_side * num_columns + columns // window_side
    cells = np.argsort(window, kind="stable")
    corners = np.stack((rows, columns), 1)[cells] * merge
    within = np.stack(np.divmod(np.arange(merge * merge), merge), 1)
    positions = (corners[:, None] + within).reshape(-1, 2).astype(np.float32)
    return Windows(cells, np.unique(window, return_counts=True)[1] * merge * merge, positions)


class VisionBlock:
    def __init__(self, config: Any, weights: Weights) -> None:
        width = config.hidden_size
        self.attention_norm = Norm(weights / "norm1", width, NORM_EPS)
        self.qkv = linear(weights / "attn", width, {"qkv": 3 * width}, bias=True)
        self.out = linear(weights / "attn", width, {"proj": width}, bias=True)
        self.mlp_norm = Norm(weights / "norm2", width, NORM_EPS)
        self.mlp = GatedMLP(weights / "mlp", width, config.intermediate_size, config.hidden_act, bias=True)
        self.num_heads = config.num_heads

    def attend(self, x: Tensor, rotation: Rotation, plan: SegmentPlan) -> Tensor:
        qkv = self.qkv(x).view(len(x), 3 * self.num_heads, -1)
        rotate(qkv, rotation, self.num_heads)
        return self.out(segment_attention(qkv, plan))


class Qwen25Vision:
    def __init__(self, config: Any, weights: Weights, scaler: PixelScaler) -> None:
        width, self.num_heads = config.hidden_size, config.num_heads
        self.patch_size, self.merge, self.num_frames = (
            config.patch_size,
            config.spatial_merge_size,
            config.temporal_patch_size,
        )
        self.window_side = config.window_size // self.merge // self.patch_size  # in cells
        self.full_blocks = set(config.fullatt_block_indexes)
        self.scaler, self.device = scaler, weights.device

        theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", ROPE_THETA)
        frequencies = rotary_frequencies(theta, width // self.num_heads // 2)
        self.rotary = Rotary(frequencies.repeat(2), [0] * len(frequencies) + [1] * len(frequencies), self.device)
        patch_shape = (3, self.num_frames, self.patch_size, self.patch_size)
        self.embed = linear(weights / "patch_embed", patch_shape, {"proj": width}, bias=False)
        self.blocks = (weights / "blocks").numbered(config.depth, partial(VisionBlock, config))
        self.norm = Norm(weights / "merger.ln_q", width, NORM_EPS)
        merged = width * self.merge**2
        self.merger = GeluMLP(weights / "merger.mlp", ("0", "2"), (merged, merged, config.out_hidden_size), "gelu")

    def __call__(self, items: Sequence[Media]) -> Tensor:
        """A row for each cell, item by item in row-major order."""
        layouts = [_windows(*item.grid, self.merge, self.window_side) for item in items]
        num_cells = np.array([len(layout.cells) for layout in layouts])
        firsts = np.cumsum(num_cells) - num_cells
        order = to_device(
            np.concatenate([layout.cells + first for layout, first in zip(layouts, firsts, strict=True)]), self.device
        )
        rotation = self.rotary(to_device(np.concatenate([layout.positions for layout in layouts]), self.device))
        by_window = plan_segments(np.concatenate([layout.lengths for layout in layouts]), self.device)
        by_image = plan_segments(num_cells * self.merge**2, self.device)

        cells = torch.cat([self._cut_into_cells(item) for item in items])
        patches = cells[order].flatten(0, 1).repeat(1, 1, self.num_frames)  # a still is the same frame, repeated
        stream, delta = self.embed(self.scaler(patches)), None  # [patches, width]
        for index, block in enumerate(self.blocks):
            plan = by_image if index in self.full_blocks else by_window
            delta = block.attend(block.attention_norm(stream, delta), rotation, plan)
            delta = block.mlp(block.mlp_norm(stream, delta))
        rows = self.merger(self.norm(stream, delta).view(len(order), -1))
        return torch.empty_like(rows).index_copy_(0, order, rows)

    def _cut_into_cells(self, item: Media) -> Tensor:
        """To [cells, patches in a cell, 3, pixels in a patch]."""
        merge, patch = self.merge, self.patch_size
        image = resize_bicubic(to_device(item.data, self.device), *(cells * merge * patch for cells in item.grid))
        split = image.view(len(image) // (merge * patch), merge, patch, -1, merge, patch, 3)
        return split.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, merge * merge, 3, patch * patch)
