"""On a GPU, packed weights lie in chunks of 128 inputs, which a kernel unpacks straight into tensor-core operands."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import cdiv, jit, tl
from inlaid.kernels.fp8 import MIN_SCALE
from inlaid.kernels.packed.operands import PackedWeights, pack_nibbles, unpack_nibbles

CHUNK = 128
MIN_GROUP_SIZE = 32  # One product of FP8 values on the tensor cores has this many inputs, which must share a scale.
MIN_SCALE_RATIO = 2.0**-40

# This turns two nibbles into a pair of 16-bit weights in three instructions, where Triton's own code takes five.
# Its operands are the two weights, the word, the negated and shifted zero, and the scale.
UNPACK_PTX = """{{
    .reg .b32 pair, zeros, scales, ones, nothing;
    mov.b32 zeros, {{$3, $3}};
    mov.b32 scales, {{$4, $4}};
    mov.b32 ones, 0x{one:x}{one:x};
    mov.b32 nothing, 0x80008000;
    lop3.b32 pair, $2, 0x000f000f, 0x{exponent:x}{exponent:x}, 0xea;
    fma.rn.{name}x2 pair, pair, ones, zeros;
    fma.rn.{name}x2 pair, pair, scales, nothing;
    mov.b32 {{$0, $1}}, pair;
}}"""
UNPACK_PTX_BY_DTYPE = {
    torch.bfloat16: UNPACK_PTX.format(name="bf16", one=0x3F80, exponent=0x4300),
    torch.float16: UNPACK_PTX.format(name="f16", one=0x3C00, exponent=0x6400),
}


class TiledWeights(NamedTuple):
    """These operands stand for [N, K]. Chunks come first, so that a tile's bytes are contiguous.

    A chunk of 4-bit values is 16 words. Nibble `j + 4 * p` of word `2 * i + h` belongs to input
    `64 * h + 16 * j + 2 * i + p`. So a shift and a mask give the pair of neighbours that one register of a tensor
    core's operand holds, and no value moves between threads.

    With 4 bits, a scale's last four bits hold its group's zero. A 16-bit scale has no use for them, and a float32 one
    changes by less than a millionth.
    """

    values: Tensor  # int32 [chunks, N, 16] with 4 bits, and uint8 [chunks, N, 128] with 8
    scales: Tensor  # float32 [chunks, N, groups in a chunk]
    bits: int
    group_size: int  # This divides `CHUNK`.
    N: int
    K: int

    @property
    def signature(self) -> tuple[Any, ...]:
        """Return all that a kernel is compiled for."""
        return self.values.device, self.bits, self.group_size, self.N, self.K

    def unpack_ptx(self, dtype: torch.dtype) -> str:
        """Return the code that unpacks these weights to `dtype`, or nothing if plain Triton is to do that."""
        return UNPACK_PTX_BY_DTYPE.get(dtype, "") if self.bits == 4 and self.values.is_cuda else ""


def can_tile(weights: PackedWeights) -> bool:
    return weights.scales.shape[1] == 1 or weights.group_size % MIN_GROUP_SIZE == 0


def tile_weights(weights: PackedWeights) -> TiledWeights:
    """Rearrange the weights, with K padded to whole chunks."""
    N, K = weights.shape
    num_chunks = cdiv(K, CHUNK)
    num_stored_groups = weights.scales.shape[1]
    group_size = CHUNK if num_stored_groups == 1 else math.gcd(weights.group_size, CHUNK)
    group_starts = torch.arange(0, num_chunks * CHUNK, group_size, device=weights.values.device)
    groups = (group_starts // weights.group_size).clamp_(max=num_stored_groups - 1)
    scales = weights.scales[:, groups]
    values = F.pad(weights.values, (0, (num_chunks * CHUNK - K) * weights.bits // 8))
    if weights.zeros is None:
        # `block_fp8_kernel` divides one scale by another. What this adds to a sum is far below its last bit.
        smallest = (scales.abs().amax(1, keepdim=True) * MIN_SCALE_RATIO).clamp_(min=MIN_SCALE)
        scales = torch.where(scales.abs() < smallest, smallest, scales)
    else:
        scales = ((scales.view(torch.int32) + 8) & -16 | weights.zeros[:, groups]).view(torch.float32)
        nibbles = unpack_nibbles(values).view(-1, 2, 4, 8, 2)  # The docstring above calls these axes h, j, i and p.
        values = pack_nibbles(nibbles.permute(0, 3, 1, 4, 2)).contiguous().view(N, -1).view(torch.int32)
    values, scales = (array.reshape(N, num_chunks, -1).transpose(0, 1).contiguous() for array in (values, scales))
    return TiledWeights(values, scales, weights.bits, group_size, N, K)


@jit()
def load_int4(
    values: tl.tensor,
    scales: tl.tensor,
    chunk_rows: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    UNPACK_PTX: tl.constexpr,
) -> tl.tensor:
    """Return these rows of a chunk as [rows, 128] of `DTYPE`.

    Triton loads straight into the tensor cores' layout only if constants, joins and reshapes are all that lies between.
    """
    ROWS: tl.constexpr = chunk_rows.shape[0]
    GROUPS: tl.constexpr = 128 // GROUP_SIZE
    words = tl.reshape(tl.load(values + chunk_rows[:, None] * 16 + tl.arange(0, 16)[None, :]), (ROWS, 8, 2))
    words = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))  # [rows, i, h, j // 2, j % 2]
    scale_bits = tl.load(scales + chunk_rows[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :])
    scale_bits = tl.reshape(scale_bits, (ROWS, 1, 2 if GROUPS > 1 else 1, 2 if GROUPS > 2 else 1, 1))
    scale_bits = scale_bits.to(tl.int32, bitcast=True)
    group_scales = (scale_bits & -16).to(tl.float32, bitcast=True)
    zeros = scale_bits & 15
    if UNPACK_PTX != "":
        # A conversion is slow. These exponents make the mantissa's last bit worth 1, so an OR does the same work.
        NEGATIVE_EXPONENT: tl.constexpr = 0xC300 if DTYPE.is_bf16() else 0xE400
        operands = [words, (zeros | NEGATIVE_EXPONENT).to(tl.int16), group_scales.to(DTYPE)]
        even, odd = tl.inline_asm_elementwise(UNPACK_PTX, "=h,=h,r,h,h", operands, (tl.int16, tl.int16), True, 1)
        even = even.to(DTYPE, bitcast=True)
        odd = odd.to(DTYPE, bitcast=True)
    else:
        even = (((words & 15) - zeros) * group_scales).to(DTYPE)
        odd = ((((words >> 16) & 15) - zeros) * group_scales).to(DTYPE)
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 4, 1, 5)), (ROWS, 128))


@jit()
def unpack_fp8(value_bytes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert FP8 by moving its bits into a float16, which needs no FP8 instruction."""
    bits = value_bytes.to(tl.uint16)
    # The exponents' biases differ by 8.
    return ((((bits & 127) << 7) | ((bits & 128) << 8)).to(tl.float16, bitcast=True) * 256).to(DTYPE)


@jit()
def packed_dot(
    x_rows: tl.tensor,
    mask_m: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first_chunk: tl.tensor,
    end_chunk: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    EVEN_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    UNPACK_PTX: tl.constexpr,
) -> tl.tensor:
    """Return the float32 product, [M, rows], of these rows of `x` and of the weights, over a range of chunks.

    `x_rows` points to the start of each row. The weights are operand A, which the tensor cores take from registers.
    4-bit weights are scaled in the dtype of `x`, as `transformers` scales them. FP8 ones enter unscaled, and each
    group's sum is scaled in float32.
    """
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    WIDTH: tl.constexpr = 128 if BITS == 4 else GROUP_SIZE  # One product has this many inputs.
    columns = tl.arange(0, WIDTH)
    acc = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    for chunk in range(first_chunk, end_chunk):
        chunk_rows = rows.to(tl.int64) + chunk * N
        for part in tl.static_range(128 // WIDTH):
            offsets_k = (chunk * 128 + part * WIDTH + columns)[:, None]
            mask = mask_m[None, :]
            if not EVEN_K:
                mask = mask & (offsets_k < K)
            x_tile = tl.load(x_rows[None, :] + offsets_k, mask, 0.0)
            if BITS == 4:
                weight_tile = load_int4(values, scales, chunk_rows, GROUP_SIZE, DTYPE, UNPACK_PTX)
                acc = tl.dot(weight_tile, x_tile, acc, input_precision="ieee")
                if UNPACK_PTX != "":
                    # Reading the sums waits for them. Triton 3.6 would otherwise unpack the next chunk into
                    # registers that Hopper's tensor cores are still reading.
                    acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)
            else:
                value_bytes = tl.load(values + chunk_rows[:, None] * 128 + part * WIDTH + columns[None, :])
                if DTYPE.primitive_bitwidth == 8:
                    weight_tile = value_bytes.to(DTYPE, bitcast=True)
                else:
                    weight_tile = unpack_fp8(value_bytes, DTYPE)
                group_scales = tl.load(scales + chunk_rows * (128 // WIDTH) + part)
                acc += tl.dot(weight_tile, x_tile, input_precision="ieee") * group_scales[:, None]
    return tl.trans(acc)
