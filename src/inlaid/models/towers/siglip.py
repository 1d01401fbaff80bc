"""The SigLIP vision transformer, over square tiles of one size."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from inlaid.kernels.segment_attention import plan_segments, segment_attention
from inlaid.layers.linear import linear
from inlaid.layers.mlp import GeluMLP
from inlaid.layers.norm import Norm
from inlaid.layers.weights import Weights


class SiglipBlock:
    def __init__(self, config: Any, weights: Weights) -> None:
        width, eps = config.hidden_size, config.layer_norm_eps
        self.attention_norm = Norm(weights / "layer_norm1", width, eps, centred=True)
        self.qkv = linear(weights / "self_attn", width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), bias=True)
        self.out = linear(weights / "self_attn", width, {"out_proj": width}, bias=True)
        self.mlp_norm = Norm(weights / "layer_norm2", width, eps, centred=True)
        self.mlp = GeluMLP(weights / "mlp", ("fc1", "fc2"), (width, config.intermediate_size, width), config.hidden_act)


class Siglip:
    def __init__(self, config: Any, weights: Weights) -> None:
        width, self.patch_size = config.hidden_size, config.patch_size
        self.side = config.image_size // self.patch_size  # in patches
        self.head_size = width // config.num_attention_heads
        patch_shape = (3, self.patch_size, self.patch_size)
        self.embed = linear(weights / "embeddings", patch_shape, {"patch_embedding": width}, bias=True)
        self.places = weights.take("embeddings.position_embedding.weight", self.side**2, width)
        self.blocks = (weights / "encoder.layers").numbered(config.num_hidden_layers, partial(SiglipBlock, config))
        self.norm = Norm(weights / "post_layernorm", width, config.layer_norm_eps, centred=True)

    def __call__(self, tiles: Tensor) -> Tensor:
        """[tiles, 3, size, size] to [tiles, side, side, width]."""
        num_tiles, side, patch = len(tiles), self.side, self.patch_size
        covered = tiles[:, :, : side * patch, : side * patch]
        patches = covered.reshape(num_tiles, 3, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5)
        stream = self.embed(patches.reshape(-1, 3 * patch * patch))  # [patches, width]
        stream.view(num_tiles, side * side, -1).add_(self.places)
        plan = plan_segments(np.full(num_tiles, side * side), tiles.device)
        delta = None
        for block in self.blocks:
            qkv = block.qkv(block.attention_norm(stream, delta)).view(len(stream), -1, self.head_size)
            delta = block.out(segment_attention(qkv, plan))
            delta = block.mlp(block.mlp_norm(stream, delta))
        return self.norm(stream, delta).view(num_tiles, side, side, -1)
