"""The gated activation of a SwiGLU feed-forward layer."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import cdiv, jit, tl, uses_triton

BLOCK = 1024


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """[rows, 2 * width], the gate then the value, to [rows, width]. May overwrite its input."""
    if uses_triton(gate_up.device):
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        silu_and_mul_kernel[(rows * cdiv(width, BLOCK),)](gate_up, out, width, BLOCK)
        return out
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate, inplace=True) * up


@jit()
def silu_and_mul_kernel(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
