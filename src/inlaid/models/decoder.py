"""The Llama-style decoder that every family shares."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inlaid.kernels.matmul import Product, prepare_product
from inlaid.layers.attention import SelfAttention
from inlaid.layers.batch import Batch
from inlaid.layers.linear import linear
from inlaid.layers.mlp import GatedMLP
from inlaid.layers.norm import Norm
from inlaid.layers.rotary import Rotary, rotary_frequencies
from inlaid.layers.weights import Weights
from inlaid.models.base import Model
from inlaid.models.checkpoint import Checkpoint

SCALED_ROPE_TYPES = ("linear", "llama3", "yarn")  # the others change a cached key's angle as its sequence grows


class DecoderLayer:
    def __init__(self, config: Any, weights: Weights, head_size: int, *, qkv_bias: bool, head_norm: bool) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        attention_bias = getattr(config, "attention_bias", False)
        self.attention_norm = Norm(weights / "input_layernorm", width, eps)
        self.attention = SelfAttention(
            weights / "self_attn",
            width,
            config.num_attention_heads,
            config.num_key_value_heads,
            head_size,
            qkv_bias=qkv_bias or attention_bias,
            out_bias=attention_bias,
            head_norm_eps=eps if head_norm else None,
        )
        self.mlp_norm = Norm(weights / "post_attention_layernorm", width, eps)
        mlp_bias = getattr(config, "mlp_bias", False)
        self.mlp = GatedMLP(
            weights / "mlp", width, config.intermediate_size, config.hidden_act, bias=mlp_bias, few_rows=True
        )


class Decoder(Model):
    """Llama as it stands. A family changes the class attributes, and adds its tower."""

    prefix = "model"  # of the decoder's tensors
    qkv_bias = False
    head_norm = False

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config = checkpoint.config.get_text_config()
        if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
            raise ValueError(f"{checkpoint.name} uses sliding-window attention, which isn't supported.")
        super().__init__(checkpoint, weights)
        width, head_size, self.max_positions = self.hidden_size, self.head_size, _max_positions(config)
        frequencies, scale = _frequencies(config, head_size)
        self.rotary = Rotary(frequencies, self.rotary_axes(config, head_size // 2), weights.device, scale)

        body = weights / self.prefix
        embedding = body.borrow("embed_tokens.weight", self.vocab_size, width)
        narrower = min(weights.dtype, embedding.dtype, key=lambda dtype: dtype.itemsize)
        self.embedding = embedding.to(narrower, copy=embedding.is_cpu)
        self.dtype = weights.dtype
        if "lm_head.weight" not in weights and getattr(checkpoint.config, "tie_word_embeddings", False):
            head = partial(prepare_product, self.embedding, None, weights.dtype, few_rows=True)
        else:
            head = partial(linear, weights, width, {"lm_head": self.vocab_size}, bias=False, few_rows=True)
        build = partial(DecoderLayer, config, head_size=head_size, qkv_bias=self.qkv_bias, head_norm=self.head_norm)
        layers = partial((body / "layers").numbered, config.num_hidden_layers, build)
        parts: list[Any] = weights.build_all([head, layers])
        self.head: Product = parts[0]
        self.layers: list[DecoderLayer] = parts[1]
        self.norm = Norm(body / "norm", width, config.rms_norm_eps)

    @property
    def reads_spans(self) -> bool:
        return type(self).forward is not Decoder.forward

    @staticmethod
    def tensor_name(stored_name: str) -> str | None:
        return None if stored_name.endswith("rotary_emb.inv_freq") else stored_name  # early Llamas saved it

    @staticmethod
    def rotary_axes(config: Any, num_frequencies: int) -> Sequence[int]:
        """Which of a row's three positions each frequency turns with."""
        return [0] * num_frequencies

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding.index_select(0, token_ids).to(self.dtype)

    def forward(self, batch: Batch) -> Tensor:
        rotation = self.rotary(batch.positions)
        # A tower may put features beside its rows, for the first layers to add (deepstack). Text's are zero.
        inputs, *features = batch.inputs.split(self.hidden_size, 1)
        stream, delta = inputs.clone(memory_format=torch.contiguous_format), None  # a norm adds the branch before it
        for index, (layer, cache) in enumerate(zip(self.layers, batch.caches, strict=True)):
            delta = layer.attention(layer.attention_norm(stream, delta), rotation, cache, batch)
            delta = layer.mlp(layer.mlp_norm(stream, delta))
            if index < len(features):
                delta += features[index]
        return self.norm(stream, delta)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


def _frequencies(config: Any, head_size: int) -> tuple[Tensor, float]:
    rope_type = config.rope_parameters["rope_type"]
    if rope_type == "default":
        return rotary_frequencies(config.rope_parameters["rope_theta"], head_size), 1.0
    if rope_type not in SCALED_ROPE_TYPES:
        raise ValueError(f"rope_type is {rope_type!r}. Supported: default, {', '.join(SCALED_ROPE_TYPES)}.")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
    return frequencies.to(torch.float32), scale


def _max_positions(config: Any) -> int:
    rope = config.rope_parameters
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # it is switched on without changing the stated length
        return max(config.max_position_embeddings, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return config.max_position_embeddings
