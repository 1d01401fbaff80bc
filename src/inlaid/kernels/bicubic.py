"""Pillow's bicubic resize on the device, bit for bit: rows, then columns, each in fixed point."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
from PIL import Image
from torch import Tensor

from inlaid.kernels.backend import cdiv, jit, tl, to_device, uses_triton

BLOCK = 512
FRACTION_BITS = 22


def resize_bicubic(image: Tensor, height: int, width: int) -> Tensor:
    """Contiguous uint8 [height, width, 3] to another size."""
    if image.shape[:2] != (height, width) and not uses_triton(image.device):
        picture = Image.fromarray(image.numpy(force=True))
        for size in ((width, picture.height), (width, height)):
            picture = picture.resize(size, Image.Resampling.BICUBIC)
        return to_device(np.array(picture), image.device)
    for axis, length in ((1, width), (0, height)):
        if length != image.shape[axis]:
            taps = to_device(_taps(image.shape[axis], length), image.device)
            out = image.new_empty((*image.shape[:axis], length, *image.shape[axis + 1 :]))
            resample_kernel[(cdiv(out.numel(), BLOCK),)](
                image, out, taps, out.numel(), image.shape[axis], length, image.stride(axis), len(taps) - 1,
                FRACTION_BITS, BLOCK,
            )  # fmt: skip
            image = out
    return image


@lru_cache(maxsize=256)
def _taps(old_length: int, new_length: int) -> np.ndarray:
    """int32 [1 + taps, new_length]: for each new pixel, the first old one that it reads, then their weights."""
    step = old_length / new_length
    stretch = max(step, 1.0)  # a reduction widens the filter
    centres = (np.arange(new_length) + 0.5) * step
    firsts = np.maximum(centres - 2 * stretch + 0.5, 0).astype(np.int64)
    read = firsts + np.arange(math.ceil(4 * stretch) + 1)[:, None]
    x = np.abs(read - centres + 0.5) / stretch
    weights = np.where(x < 1, 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2)
    weights *= (x < 2) & (read < old_length)
    weights *= 2**FRACTION_BITS / weights.sum(0)
    return np.vstack((firsts, weights + np.copysign(0.5, weights))).astype(np.int32)


@jit("num_cells", "old_length", "new_length", "stride", "num_taps")
def resample_kernel(
    image: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    num_cells: tl.tensor,
    old_length: tl.tensor,
    new_length: tl.tensor,
    stride: tl.tensor,
    num_taps: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < num_cells
    line = image + cells // stride // new_length * old_length * stride + cells % stride
    taps += cells // stride % new_length
    first = tl.load(taps)
    total = tl.full((BLOCK,), 1 << (FRACTION_BITS - 1), tl.int32)
    for tap in range(num_taps):
        pixel = tl.load(line + tl.minimum(first + tap, old_length - 1) * stride, inside, 0)
        total += pixel.to(tl.int32) * tl.load(taps + (tap + 1) * new_length)
    tl.store(out + cells, tl.minimum(tl.maximum(total >> FRACTION_BITS, 0), 255).to(tl.uint8), inside)
