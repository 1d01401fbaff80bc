"""This resize matches Pillow's bicubic bit for bit on the device: horizontally, then vertically, in fixed point."""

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
    """Resize a contiguous uint8 image, [old height, old width, 3], to [height, width, 3]."""
    if image.shape[:2] != (height, width) and not uses_triton(image.device):
        pil_image = Image.fromarray(image.numpy(force=True))
        pil_image = pil_image.resize((width, pil_image.height), Image.Resampling.BICUBIC)
        pil_image = pil_image.resize((width, height), Image.Resampling.BICUBIC)
        return to_device(np.array(pil_image), image.device)
    for axis, new_length in ((1, width), (0, height)):
        old_length = image.shape[axis]
        if new_length == old_length:
            continue
        taps = to_device(filter_taps(old_length, new_length), image.device)
        num_taps = len(taps) - 1
        out = image.new_empty((*image.shape[:axis], new_length, *image.shape[axis + 1 :]))
        grid = (cdiv(out.numel(), BLOCK),)
        resample_kernel[grid](
            image, out, taps, out.numel(), old_length, new_length, image.stride(axis), num_taps, FRACTION_BITS, BLOCK
        )
        image = out
    return image


@lru_cache(maxsize=64)
def filter_taps(old_length: int, new_length: int) -> np.ndarray:
    """Return the filter for one axis, as int32 [1 + taps, new_length].

    Each new pixel's column holds the first old pixel that it reads, and then the weights of the pixels that it reads.
    """
    scale = old_length / new_length
    filter_scale = max(scale, 1.0)  # Downscaling widens the filter.
    centres = (np.arange(new_length) + 0.5) * scale
    first_pixels = np.maximum(centres - 2 * filter_scale + 0.5, 0).astype(np.int64)
    old_pixels = first_pixels + np.arange(math.ceil(4 * filter_scale) + 1)[:, None]
    # This is Pillow's order of operations, since another would round a few weights the other way.
    x = np.abs((old_pixels - centres + 0.5) * (1 / filter_scale))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    weights *= (x < 2) & (old_pixels < old_length)
    weights = weights / weights.cumsum(0)[-1] * 2**FRACTION_BITS  # Unlike `sum`, `cumsum` adds in order.
    return np.vstack((first_pixels, weights + np.copysign(0.5, weights))).astype(np.int32)


@jit("num_elements", "old_length", "new_length", "stride", "num_taps")
def resample_kernel(
    image: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    num_elements: tl.tensor,
    old_length: tl.tensor,
    new_length: tl.tensor,
    stride: tl.tensor,
    num_taps: tl.tensor,
    FRACTION_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Resample the image along the axis that has this `stride`."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < num_elements
    line_ptrs = image + offsets // stride // new_length * old_length * stride + offsets % stride
    taps += offsets // stride % new_length
    first_pixel = tl.load(taps)
    acc = tl.full((BLOCK,), 1 << (FRACTION_BITS - 1), tl.int32)  # Starting at one half makes the shift round.
    for tap in range(num_taps):
        pixel = tl.load(line_ptrs + tl.minimum(first_pixel + tap, old_length - 1) * stride, mask, 0)
        acc += pixel.to(tl.int32) * tl.load(taps + (tap + 1) * new_length)
    tl.store(out + offsets, tl.minimum(tl.maximum(acc >> FRACTION_BITS, 0), 255).to(tl.uint8), mask)
