"""This is Pillow's bicubic resize, bit for bit and several times as fast. It reads an image's pixels in place."""

import ctypes
import sys
from concurrent.futures import Executor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from inlaid.kernels.bicubic import filter_taps
from inlaid.kernels.cpu.native import load_library

SOURCE = Path(__file__).with_name("resize.c")
SIGNATURES = {"resize_rows": "pppiiiii", "resize_columns": "pppiiii"}
GROUP_PIXELS = 8
MAX_SIDE = 2**14  # The filters take memory in proportion to the sides, and are cached.
MAX_BAND_PIXELS = 2**21


class _ArrowArray(ctypes.Structure):
    """These are the first fields of an array in Arrow's C data interface, through which Pillow lends its pixels."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def library() -> Any:
    """Return resize.c as a loaded library, or None if it can't be compiled."""
    return load_library(SOURCE, SIGNATURES, ()) if sys.byteorder == "little" else None


def can_resize(image: Image.Image, size: tuple[int, int]) -> bool:
    # Pillow lends only pixels that lie in one block with no gaps, as they do unless its allocator has been tuned.
    lends_pixels = Image.core.get_alignment() == 1 and Image.core.get_block_size() >= 4 * MAX_BAND_PIXELS
    return image.mode == "RGB" and max(*image.size, *size) <= MAX_SIDE and lends_pixels and library() is not None


def resize(image: Image.Image, size: tuple[int, int], workers: Executor) -> Image.Image:
    """Resize an image's rows and then its columns. A large image's rows are in bands, which `workers` share."""
    width, height = size
    padded_width = width + -width % GROUP_PIXELS
    halfway = np.zeros((image.height, padded_width), np.uint32)
    row_filters = np.ascontiguousarray(filter_taps(image.width, width).T)
    band_height = MAX_BAND_PIXELS // image.width
    image.load()  # Otherwise several threads might start to decode it.

    def resize_rows(top: int) -> None:
        bottom = min(top + band_height, image.height)
        # A read-only image has borrowed its pixels, and Pillow 11 crashes if it is asked to lend those.
        is_lendable = bottom - top == image.height and not image.readonly
        band = image if is_lendable else image.crop((0, top, image.width, bottom))
        _, capsule = band.__arrow_c_array__()  # The pixels stay valid for as long as the capsule lives.
        pixels = _open_capsule(capsule, b"arrow_array").contents.children[0].contents.buffers[1]
        addresses = pixels, halfway[top].ctypes.data, row_filters.ctypes.data
        if library().resize_rows(*addresses, row_filters.shape[1] - 1, band.height, band.width, width, padded_width):
            raise MemoryError

    if image.height <= band_height:
        resize_rows(0)
    else:
        list(workers.map(resize_rows, range(0, image.height, band_height)))
    resized = np.empty((height, padded_width), np.uint32)
    column_filters = np.ascontiguousarray(filter_taps(image.height, height).T)
    addresses = halfway.ctypes.data, resized.ctypes.data, column_filters.ctypes.data
    library().resize_columns(*addresses, column_filters.shape[1] - 1, padded_width, image.height, height)
    return Image.frombytes("RGB", size, resized.data, "raw", "RGBX", 4 * padded_width)
