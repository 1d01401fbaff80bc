"""This module counts a decoder's FLOPs and memory traffic from its dimensions."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inlaid.layers.quantization.registry import ROUNDINGS, stored_format
from inlaid.tools.bench.floor import Ceilings

BYTES_PER_WEIGHT = 2
BYTES_PER_STATE_VALUE = 4
FP8_FLOP_COST = 0.5  # Tensor cores multiply FP8 at twice their rate for 16 bits.


class LayerWork(NamedTuple):
    """This record has the sizes of one decoder layer. A size is 0 if the layer has no such part."""

    params: int  # the weights that every token is multiplied by
    q_size: int = 0
    kv_size: int = 0  # of a token's keys, or of its values
    window: int = 0
    num_cross_keys: int = 0  # the keys that a cross-attention layer sees, in place of its sequence's
    state_size: int = 0  # the values in a sequence's recurrent state
    state_flops: int = 0  # for one token
    expert_params: int = 0  # of one routed expert
    top_k: int = 0

    def num_keys(self, start: int, end: int) -> float:
        """Return how many keys the tokens from `start` to `end` attend to, summed over those tokens."""
        if self.num_cross_keys:
            return self.num_cross_keys * (end - start)
        # The token at index i sees i + 1 keys until the window is full.
        full_from = min(max(self.window, start), end) if self.window else end
        return (full_from - start) * (start + 1 + full_from) / 2 + (end - full_from) * self.window


class DecoderWork:
    """This class gives the floors of a decoder's requests."""

    def __init__(self, layers: Sequence[LayerWork], lm_head_params: int, kv_itemsize: int = 2) -> None:
        """`kv_itemsize` is the bytes of one number in the KV cache."""
        self._layers = layers
        self._lm_head_params = lm_head_params
        self._kv_itemsize = kv_itemsize
        self.bytes_per_layer_weight: float = BYTES_PER_WEIGHT  # The LM head is never quantised.
        # These are the costs of a FLOP in the layers' GEMMs and in a tower, as multiples of one in 16 bits.
        self._layer_flop_cost = 1.0
        self.tower_flop_cost = 1.0
        # A step reads a sequence's whole state, and writes all of it back.
        self.state_bytes_per_step = 2 * BYTES_PER_STATE_VALUE * sum(layer.state_size for layer in layers)

    def quantized(self, options: Mapping[str, Any], *, multiplies_fp8: bool = False) -> "DecoderWork":
        """Return the work with the weights and the KV cache in the number formats that the engine's options ask for.

        `multiplies_fp8` says that the device has FP8 arithmetic.
        """
        settings = (options.get("hf_overrides") or {}).get("quantization_config")
        rounding = stored_format("The shape", settings).rounding if settings else None
        rounding = ROUNDINGS.get(options.get("quantization") or "", rounding)
        work = copy.copy(self)
        if rounding:
            work.bytes_per_layer_weight = rounding.bits / 8
        if rounding and rounding.bits == 8 and multiplies_fp8:
            work._layer_flop_cost = FP8_FLOP_COST
            if rounding.includes_towers:
                work.tower_flop_cost = FP8_FLOP_COST
        if options.get("kv_cache_dtype") == "fp8":
            work._kv_itemsize = 1
        return work

    def weight_bytes(self, num_experts_read: float | None = None) -> float:
        """Return the bytes of weights that a step reads, with that many of a layer's experts or else one token's."""
        layer_params = sum(
            layer.params + layer.expert_params * (num_experts_read or layer.top_k) for layer in self._layers
        )
        return self.bytes_per_layer_weight * layer_params + BYTES_PER_WEIGHT * self._lm_head_params

    def flops(self, prompt_len: int, output_len: int) -> float:
        """Return the FLOPs of a whole request, or their equivalent in 16 bits. All attention is counted as causal."""
        num_tokens = prompt_len + output_len - 1  # The last token is never fed back.
        total = 2.0 * self._lm_head_params * output_len
        for layer in self._layers:
            gemm_flops = 2 * (layer.params + layer.top_k * layer.expert_params)
            total += num_tokens * (self._layer_flop_cost * gemm_flops + layer.state_flops)
            total += 4 * layer.q_size * layer.num_keys(0, num_tokens)
        return total

    def cache_bytes(self, prompt_len: int, output_len: int) -> float:
        """Return the bytes of keys, values and recurrent state that all of a request's decode steps move."""
        num_steps = output_len - 1
        num_kv_values = sum(
            2 * layer.kv_size * layer.num_keys(prompt_len, prompt_len + num_steps) for layer in self._layers
        )
        return self._kv_itemsize * num_kv_values + num_steps * self.state_bytes_per_step

    def decode_token_time(self, ceilings: Ceilings, prompt_len: int, output_len: int) -> float:
        """Return the floor for one decode step of a request that runs alone, which is bound by what it reads."""
        cache_bytes_per_step = self.cache_bytes(prompt_len, output_len) / (output_len - 1)
        return (self.weight_bytes() + cache_bytes_per_step) / ceilings.bytes_per_second

    def step_time(self, ceilings: Ceilings, prompt_len: int, output_len: int, batch_size: int) -> float:
        """Return the floor for a batch's mean decode step: the larger of its arithmetic's time and its memory's."""
        num_steps = output_len - 1
        flops = batch_size * (self.flops(prompt_len, output_len) - self.flops(prompt_len, 1)) / num_steps
        num_bytes = self.weight_bytes() + batch_size * self.cache_bytes(prompt_len, output_len) / num_steps
        return max(flops / ceilings.flops_per_second, num_bytes / ceilings.bytes_per_second)

    def follow_up_time(self, ceilings: Ceilings, num_experts_read: float | None = None) -> float:
        """Return the floor for a short question after a cached prefix: one pass over the weights and the state."""
        return (self.weight_bytes(num_experts_read) + self.state_bytes_per_step) / ceilings.bytes_per_second

    def roofline_time(
        self,
        ceilings: Ceilings,
        tower_flops: float,
        prompt_len: int,
        output_len: int,
        *,
        batch_size: int = 1,
        num_experts_read: float | None = None,
    ) -> float:
        """Return the floor for each request of a batch: the larger of its arithmetic's time and its memory's.

        The batch reads the weights once for each output token.
        """
        flops = self.tower_flop_cost * tower_flops + self.flops(prompt_len, output_len)
        compute_time = flops / ceilings.flops_per_second
        weight_bytes = output_len * self.weight_bytes(num_experts_read) / batch_size
        memory_time = (weight_bytes + self.cache_bytes(prompt_len, output_len)) / ceilings.bytes_per_second
        return max(compute_time, memory_time)


def llama_work(config: Any, kv_itemsize: int = 2, num_cross_embeds: int = 0) -> DecoderWork:
    """Return the work of a Llama-style decoder, whose cross-attention layers attend to `num_cross_embeds` keys."""
    hidden_size = config.hidden_size
    head_size = getattr(config, "head_dim", None) or hidden_size // config.num_attention_heads
    q_size = config.num_attention_heads * head_size
    kv_size = config.num_key_value_heads * head_size
    layers = []
    for index in range(config.num_hidden_layers):
        if index in getattr(config, "cross_attention_layers", ()):
            layer = LayerWork(2 * hidden_size * q_size, q_size, kv_size, num_cross_keys=num_cross_embeds)
        else:
            layer = LayerWork(2 * hidden_size * (q_size + kv_size), q_size, kv_size)
        if getattr(config, "num_experts", 0) and index >= getattr(config, "first_k_dense_replace", 0):
            expert_size = config.moe_intermediate_size
            layer = _with_mlp(layer, hidden_size, getattr(config, "num_shared_experts", 0) * expert_size)
            layer = _with_experts(layer, hidden_size, expert_size, config.num_experts, config.num_experts_per_tok)
        else:
            layer = _with_mlp(layer, hidden_size, config.intermediate_size)
        layers.append(layer)
    return DecoderWork(layers, hidden_size * config.vocab_size, kv_itemsize)


def qwen3_5_work(config: Any) -> DecoderWork:
    """Return the work of Qwen3.5's decoder, most of whose layers are Gated DeltaNet."""
    hidden_size = config.hidden_size
    q_size = config.num_attention_heads * config.head_dim
    kv_size = config.num_key_value_heads * config.head_dim
    attention = LayerWork(hidden_size * (3 * q_size + 2 * kv_size), q_size, kv_size)  # The gate is as wide as Q.

    value_size = config.linear_num_value_heads * config.linear_value_head_dim
    conv_channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + value_size
    matrix_size = value_size * config.linear_key_head_dim  # of all the heads' states
    delta_net = LayerWork(
        params=hidden_size * (conv_channels + 2 * value_size + 2 * config.linear_num_value_heads),
        state_size=matrix_size + conv_channels * (config.linear_conv_kernel_dim - 1),
        # A token reads the state with its key, updates it, and reads it with its query.
        state_flops=2 * (3 * matrix_size + conv_channels * config.linear_conv_kernel_dim),
    )

    layers = []
    for layer_type in config.layer_types:
        layer = delta_net if layer_type == "linear_attention" else attention
        if getattr(config, "num_experts", 0):
            layer = layer._replace(params=layer.params + hidden_size)  # the shared expert's gate
            layer = _with_mlp(layer, hidden_size, config.shared_expert_intermediate_size)
            expert_size = config.moe_intermediate_size
            layer = _with_experts(layer, hidden_size, expert_size, config.num_experts, config.num_experts_per_tok)
        else:
            layer = _with_mlp(layer, hidden_size, config.intermediate_size)
        layers.append(layer)
    return DecoderWork(layers, hidden_size * config.vocab_size)


def gemma4_work(config: Mapping[str, Any]) -> DecoderWork:
    """Return the work of a large Gemma 4's decoder, from the `text_config` in its published config.json."""
    hidden_size = config["hidden_size"]
    layers = []
    for layer_type in config["layer_types"]:
        if layer_type == "sliding_attention":
            q_size = config["num_attention_heads"] * config["head_dim"]
            kv_size = config["num_key_value_heads"] * config["head_dim"]
            layer = LayerWork(2 * hidden_size * (q_size + kv_size), q_size, kv_size, window=config["sliding_window"])
        else:  # One projection gives both the keys and the values.
            q_size = config["num_attention_heads"] * config["global_head_dim"]
            kv_size = config["num_global_key_value_heads"] * config["global_head_dim"]
            layer = LayerWork(hidden_size * (2 * q_size + kv_size), q_size, kv_size)
        layer = _with_mlp(layer, hidden_size, config["intermediate_size"])
        if config["enable_moe_block"]:
            expert_size = config["moe_intermediate_size"]
            layer = _with_experts(layer, hidden_size, expert_size, config["num_experts"], config["top_k_experts"])
        layers.append(layer)
    return DecoderWork(layers, hidden_size * config["vocab_size"])


def _with_mlp(layer: LayerWork, hidden_size: int, intermediate_size: int) -> LayerWork:
    return layer._replace(params=layer.params + 3 * hidden_size * intermediate_size)


def _with_experts(layer: LayerWork, hidden_size: int, expert_size: int, num_experts: int, top_k: int) -> LayerWork:
    """Return the layer with routed experts and one router."""
    return layer._replace(
        params=layer.params + hidden_size * num_experts, expert_params=3 * hidden_size * expert_size, top_k=top_k
    )
