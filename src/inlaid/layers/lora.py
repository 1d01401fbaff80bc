"""An adapted linear layer adds each token's own LoRA adapter to the output of a base layer in any number format.

Its buffers have a slot for each adapter that a step may use, and never move, so CUDA graphs can replay it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.core.adapter import Adapter
from inlaid.kernels.activation import GATED_ACTIVATIONS, activate
from inlaid.kernels.backend import cdiv, to_device, uses_triton
from inlaid.kernels.compilation import compile_only
from inlaid.kernels.cpu.linear import LinearOp
from inlaid.kernels.gemm.dispatch import PORTABLE_TILING
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.gemm.tiled import gemm
from inlaid.kernels.lora import expand_and_activate
from inlaid.layers.tensor_parallel import Partition

RANK_MULTIPLE = 16  # cuBLAS is slow on other sizes, and the kernel that expands takes no others.


class Selection:
    """The selection says which slot the rows of a layer's input use. A model's adapted layers share one."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Select the base model for every row."""
        self.slot: int | None = None  # This is set if every row uses the same slot.
        self.is_unused: Tensor | None = None  # Otherwise this is [rows, slots, 1], and is false at each row's own.
        self.is_in_graph = False  # A graph must do the same work whichever adapters are loaded when it is replayed.
        self.replacements: Mapping[str, np.ndarray] = {}


class LinearPart(NamedTuple):
    """A part is one of the checkpoint's layers, among those that are fused into one."""

    name: str  # of its weight
    shape: tuple[int, int]  # This is this rank's [outputs, inputs], without padding.
    partition: Partition | None
    has_bias: bool

    @property
    def bias_name(self) -> str:
        return self.name.removesuffix("weight") + "bias"

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.partition:
            shape[self.partition.axis] *= self.partition.num_parts
        return tuple(shape)


class SlotOptions(NamedTuple):
    """These options are the same for all of a model's adapted layers."""

    num_slots: int
    max_rank: int
    device: torch.device
    dtype: torch.dtype
    is_deterministic: bool

    def upload(self, bits: np.ndarray) -> Tensor:
        return to_device(bits, self.device).view(self.dtype)


class LoraLinear:
    """This layer computes `activation(base(x) + x @ A.T @ B.T)`, with each row's own A and B.

    A batch with several adapters is shrunk by all the slots' A in one GEMM. A second GEMM expands each row's own
    slot by that slot's B.
    """

    def __init__(
        self,
        base: LinearOp,
        parts: Sequence[LinearPart],
        activation: str,
        padding: tuple[int, int],
        selection: Selection,
        options: SlotOptions,
    ) -> None:
        """`base` has no activation. `padding` counts the zero features after each part's outputs, and the inputs."""
        self.parts = parts
        self._base = base
        self._activation = activation
        self._selection = selection
        self._options = options
        self._filled_slots: set[int] = set()

        pad_out, pad_in = padding
        self._outputs = []  # These are each part's columns of the result, before the activation.
        num_outputs = 0
        for index, part in enumerate(parts):
            size = part.shape[0]
            if activation in GATED_ACTIVATIONS:
                self._outputs.append(slice(index, size * len(parts), len(parts)))
            else:
                self._outputs.append(slice(num_outputs, num_outputs + size))
            num_outputs += size + pad_out
        self._num_inputs = parts[0].shape[1]
        self._is_batch_invariant = options.is_deterministic and uses_triton(options.device)
        self._slot_width = cdiv(len(parts) * options.max_rank, RANK_MULTIPLE) * RANK_MULTIPLE
        width = options.num_slots * self._slot_width
        self._lora_a = torch.zeros(width, self._num_inputs + pad_in, device=options.device, dtype=options.dtype)
        self._lora_b = self._lora_a.new_zeros(num_outputs, width)
        if options.device.type == "cuda":
            self._compile()

    def _compile(self) -> None:
        """Compile the kernels for one slot and for several, since the profile run has no adapter."""
        x = self._lora_a[:1]
        out = x.new_zeros(1, len(self._lora_b))
        is_unused = x.new_ones((1, self._options.num_slots, 1), dtype=torch.bool)
        with compile_only():
            self._add_and_activate(x, out, *self._slot_views(0), None)
            self._add_and_activate(x, out, self._lora_a, self._lora_b, is_unused)

    def load(self, slot: int, adapter: Adapter) -> None:
        """Put this rank's share of an adapter's pairs in a slot, in place of whatever is there."""
        lora_a, lora_b = self._slot_views(slot)
        if slot in self._filled_slots:
            self._filled_slots.remove(slot)
            lora_a.zero_()
            lora_b.zero_()
        start = 0
        for part, outputs in zip(self.parts, self._outputs, strict=True):
            if part.name not in adapter.pairs:
                continue
            part_a, part_b = map(self._options.upload, adapter.pairs[part.name])
            if part.partition and part.partition.axis == 0:
                part_b = part.partition.of(part_b)
            elif part.partition:
                part_a = part.partition.of(part_a)
            end = start + len(part_a)
            lora_a[start:end, : self._num_inputs] = part_a
            lora_b[outputs, start:end] = part_b
            start = end
            self._filled_slots.add(slot)

    def __call__(self, x: Tensor) -> Tensor:
        selection = self._selection
        out = self._base(x)  # [rows, outputs]
        if selection.replacements:
            self._replace_outputs(x, out, selection.replacements)
        if selection.slot in self._filled_slots:
            return self._add_and_activate(x, out, *self._slot_views(selection.slot), None)
        if selection.is_unused is not None and (self._filled_slots or selection.is_in_graph):
            return self._add_and_activate(x, out, self._lora_a, self._lora_b, selection.is_unused)
        return activate(out, self._activation)

    def _add_and_activate(
        self, x: Tensor, out: Tensor, lora_a: Tensor, lora_b: Tensor, is_unused: Tensor | None
    ) -> Tensor:
        """Add the term of one slot or, given `is_unused`, of each row's own."""
        if self._is_batch_invariant:  # The order of cuBLAS's sums depends on the number of rows.
            shrunk = gemm(x.contiguous(), LinearWeights(lora_a), x.dtype, PORTABLE_TILING)
        else:
            shrunk = F.linear(x, lora_a)  # [rows, slots * slot width]
        if uses_triton(x.device):
            return expand_and_activate(out, shrunk, lora_b, is_unused, self._activation)
        if is_unused is not None:
            # Multiplying by a mask wouldn't do: another request's adapter may overflow on this row, and inf * 0 is NaN.
            shrunk.view(len(x), self._options.num_slots, self._slot_width).masked_fill_(is_unused, 0)
        return activate(out.addmm_(shrunk, lora_b.T), self._activation)

    def _replace_outputs(self, x: Tensor, out: Tensor, replacements: Mapping[str, np.ndarray]) -> None:
        """Recompute the parts that an adapter has saved whole.

        Those weights stay on the host between calls, since no device memory is set aside for them.
        """
        upload = self._options.upload
        for part, outputs in zip(self.parts, self._outputs, strict=True):
            if part.name in replacements:
                bias = upload(replacements[part.bias_name]) if part.has_bias else None
                out[:, outputs] = F.linear(x[:, : self._num_inputs], upload(replacements[part.name]), bias)

    def _slot_views(self, slot: int) -> tuple[Tensor, Tensor]:
        start = slot * self._slot_width
        return self._lora_a.narrow(0, start, self._slot_width), self._lora_b.narrow(1, start, self._slot_width)
