"""Qwen3.5's draft head guesses a token from the embedding of the one before it, and the hidden state before that.

Its input for token i is a linear map of token i's embedding (an image's, if that is what is there) and token i - 1's
final hidden state, at token i - 1's position. The keys and values of this input go to token i's slot. They then depend
on no later token, so a block's hash covers them and the prefix cache can share them. The first slot has no input.

The last hidden state and its position are a recurrent state, which snapshots, roll-back and hand-offs carry.
"""

from typing import Any

import torch
from torch import Tensor

from inlaid.core.cache_spec import RecurrentSpec
from inlaid.kernels.backend import cdiv
from inlaid.kernels.cpu.linear import LinearOp
from inlaid.kernels.recurrent.plain_state import load_states, store_states
from inlaid.kernels.rotary import Rotation
from inlaid.layers.attention import Attention
from inlaid.layers.batch import Batch
from inlaid.layers.linear import linear
from inlaid.layers.norm import Norm
from inlaid.layers.quantization.int4 import int4_rounding
from inlaid.layers.quantization.matrix import join_rows
from inlaid.layers.rotary import Rotary
from inlaid.layers.weights import Weights
from inlaid.models.base import DraftHead
from inlaid.models.decoder import DecoderLayer

NUM_POSITION_AXES = 3
ROUNDED_ROWS = 8192  # The output layer is rounded this many rows at a time, which bounds the memory.


class Qwen35DraftHead(DraftHead):
    """The head is one full-attention layer. The state's cache index follows that layer's."""

    def __init__(
        self, config: Any, weights: Weights, layer: DecoderLayer, rotary: Rotary, norm_offset: float, lm_head: LinearOp
    ) -> None:
        assert isinstance(layer.mixer, Attention)
        self.layer = layer
        self.attention = layer.mixer
        self.rotary = rotary
        self.hidden_size = config.hidden_size
        row_size = config.linear_key_head_dim  # The blocks are made to fit the other states' rows.
        self.state_spec = RecurrentSpec(cdiv(self.hidden_size + NUM_POSITION_AXES, row_size), row_size)
        self.state_index = self.attention.cache_index + 1
        self.embedding_norm, self.hidden_norm, self.norm = (
            Norm(weights / name, self.hidden_size, config.rms_norm_eps, offset=norm_offset)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.fc = linear(weights, 2 * self.hidden_size, {"fc": self.hidden_size}, bias=False, in_decoder=True)
        # On a GPU, reading the model's own output layer would be three quarters of a pass.
        is_16_bit_gpu = weights.device.type == "cuda" and weights.dtype.itemsize == 2
        self.lm_head = _rounded_to_int4(lm_head, self.hidden_size, weights) if is_16_bit_gpu else lm_head

    def follow(self, hidden_states: Tensor, batch: Batch) -> None:
        states = self._as_states(hidden_states, batch)
        previous_states = states.roll(1, 0)
        load_states(previous_states, batch.caches[self.state_index])
        store_states(states, batch.caches[self.state_index])
        residual, rotation = self._inputs(previous_states, batch)
        # No later layer reads this one's output, so its keys and values are all that a draft will need.
        cache = batch.caches[self.attention.cache_index]
        self.attention.fill_cache(self.layer.mixer_norm(residual, None), rotation, cache)

    def draft(self, batch: Batch) -> Tensor:
        previous_states = self._empty_states(batch)
        load_states(previous_states, batch.caches[self.state_index])
        residual, rotation = self._inputs(previous_states, batch)
        hidden_states = self.layer.mix(residual, None, rotation, batch)
        hidden_states = self.norm(residual, self.layer.feed_forward(residual, hidden_states, batch, None))
        store_states(self._as_states(hidden_states, batch), batch.caches[self.state_index])
        return hidden_states

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head(hidden_states)

    def _inputs(self, previous_states: Tensor, batch: Batch) -> tuple[Tensor, Rotation]:
        """Return the layer's input, [tokens, hidden_size], and its rotation."""
        previous = previous_states.flatten(1)
        hidden_states = previous[:, : self.hidden_size].to(batch.inputs.dtype).contiguous()
        positions = previous[:, self.hidden_size : self.hidden_size + NUM_POSITION_AXES]
        joined = torch.cat((self.embedding_norm(batch.inputs, None), self.hidden_norm(hidden_states, None)), 1)
        return self.fc(joined), self.rotary(positions)

    def _as_states(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        states = self._empty_states(batch)
        values = states.flatten(1)
        values[:, : self.hidden_size] = hidden_states
        values[:, self.hidden_size : self.hidden_size + NUM_POSITION_AXES] = batch.positions
        return states

    def _empty_states(self, batch: Batch) -> Tensor:
        return batch.positions.new_zeros(len(batch.positions), self.state_spec.num_rows, self.state_spec.row_size)


def _rounded_to_int4(layer: LinearOp, in_size: int, weights: Weights) -> LinearOp:
    """Return a 4-bit copy of a linear layer that has no bias, whichever way its own weights are stored."""
    matrix = layer(torch.eye(in_size, dtype=weights.dtype, device=weights.device)).T
    rounded = join_rows([int4_rounding().quantize(rows) for rows in matrix.split(ROUNDED_ROWS)])
    del matrix
    return rounded.linear(None, "", weights.kernel_options())
