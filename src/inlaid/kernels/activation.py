"""An activation follows a GEMM: in the epilogue of a Triton kernel, or as a separate pass after a library's GEMM."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import cdiv, is_hopper, jit, pdl_wait, tl, uses_triton

BLOCK = 2048
SWIGLU = "swiglu"
GEGLU = "geglu"  # Its GELU is the tanh approximation.
# A gated activation's input interleaves the gate and up projections, so its output is half as wide.
GATED_ACTIVATIONS = (SWIGLU, GEGLU)


def gelu_in_place(x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        # PyTorch's GELU would make oneDNN keep a kernel for each new shape.
        return x.mul_(x.mul(-(0.5**0.5)).erfc_()).mul_(0.5)
    return torch.ops.aten.gelu_(x)


TORCH_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    SWIGLU: lambda x: F.silu(x[:, 0::2].contiguous(), inplace=True).mul_(x[:, 1::2]),
    GEGLU: lambda x: F.gelu(x[:, 0::2], approximate="tanh").mul_(x[:, 1::2]),
    "gelu": gelu_in_place,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
    "quick_gelu": lambda x: x.mul_((1.702 * x).sigmoid_()),
}


def output_width(activation: str, width: int) -> int:
    """Return the width of the activation's output, given the width of its input."""
    return width // 2 if activation in GATED_ACTIVATIONS else width


def activate(x: Tensor, activation: str) -> Tensor:
    """Apply an activation to contiguous [tokens, width], which may be overwritten. The name "" means none."""
    if not activation:
        return x
    if not uses_triton(x.device):
        return TORCH_ACTIVATIONS[activation](x)
    num_tokens, width = x.shape
    out = x.new_empty(num_tokens, width // 2) if activation in GATED_ACTIVATIONS else x
    grid = (num_tokens * cdiv(width, BLOCK),)
    # Without fusion the bits are those of the other kernels that apply an activation, as deterministic mode needs.
    activate_kernel[grid](x, out, activation, width, BLOCK, enable_fp_fusion=False, launch_pdl=is_hopper(x.device))
    return out


@jit()
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Compute a sigmoid in a third of `tl.sigmoid`'s instructions. The tensor cores idle during a GEMM's epilogue."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@jit()
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@jit()
def apply_gate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply a gated activation to float32 gate and up projections, inside a kernel."""
    gate = gelu_tanh(gate) if ACTIVATION == "geglu" else gate * sigmoid(gate)
    return gate * up


@jit()
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply an activation to a float32 tile, [tokens, width], inside a kernel."""
    if ACTIVATION == "swiglu" or ACTIVATION == "geglu":
        gate, up = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = apply_gate(gate, up, ACTIVATION)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = gelu_tanh(x)
    elif ACTIVATION == "quick_gelu":
        x *= sigmoid(1.702 * x)
    return x


@jit()
def activate_kernel(
    x: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    TILES_PER_TOKEN: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    INPUTS_PER_OUTPUT: tl.constexpr = 2 if ACTIVATION == "swiglu" or ACTIVATION == "geglu" else 1
    OUT_WIDTH: tl.constexpr = WIDTH // INPUTS_PER_OUTPUT
    OUT_BLOCK: tl.constexpr = BLOCK // INPUTS_PER_OUTPUT
    token = (tl.program_id(0) // TILES_PER_TOKEN).to(tl.int64)
    tile = tl.program_id(0) % TILES_PER_TOKEN
    columns = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    pdl_wait()
    inputs = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    y = apply_activation(inputs, ACTIVATION)
    out_columns = tile * OUT_BLOCK + tl.arange(0, OUT_BLOCK)[None, :]
    tl.store(out + token * OUT_WIDTH + out_columns, y, out_columns < OUT_WIDTH)
