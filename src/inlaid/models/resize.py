"""This module resizes as Pillow does, bit for bit, but with a faster kernel or on several cores."""

from itertools import pairwise

import numpy as np
from PIL import Image

from inlaid.host.machine import NUM_CORES
from inlaid.host.shared_threads import SharedThreads
from inlaid.kernels.cpu import resize as bicubic

NUM_BANDS = min(6, NUM_CORES // 2 + 1)
MIN_BANDED_SIDE = 512
# A larger image's bands would keep the shared workers from other requests' photos, and double its memory.
MAX_BANDED_PIXELS = 2**25

_workers = SharedThreads(NUM_CORES, "inlaid-resize")


def resizes_rows_first(old_size: tuple[int, int], new_size: tuple[int, int]) -> bool:
    """Return whether every version of Pillow resizes the rows before the columns, for these (width, height) sizes.

    Some versions start with the columns of a tall strip, or when the height shrinks far more than the width.
    """
    old_width, old_height = old_size
    new_width, new_height = new_size
    return old_height <= 16 * old_width and old_height - new_height <= max(0, 2 * (old_width - new_width))


def resize(image: Image.Image, size: tuple[int, int], resample: int) -> Image.Image:
    """Resize an image, in parallel bands if it is large.

    Pillow resizes each row, rounds, then resizes each column, so the bands within either pass are independent.
    """
    width, height = size
    if image.size == size:
        return image
    if image.width * image.height > MAX_BANDED_PIXELS or not resizes_rows_first(image.size, size):
        return image.resize(size, resample)
    if resample == Image.Resampling.BICUBIC and bicubic.can_resize(image, size):
        return bicubic.resize(image, size, _workers)
    if NUM_BANDS < 2 or min(*image.size, *size) < MIN_BANDED_SIDE:
        return image.resize(size, resample)
    halfway = Image.new(image.mode, (width, image.height), None)
    resized = Image.new(image.mode, size, None)

    def resize_rows(bounds: tuple[int, int]) -> None:
        top, bottom = bounds
        band = image.crop((0, top, image.width, bottom)).resize((width, bottom - top), resample)
        halfway.paste(band, (0, top))

    def resize_columns(bounds: tuple[int, int]) -> None:
        left, right = bounds
        band = halfway.crop((left, 0, right, image.height)).resize((right - left, height), resample)
        resized.paste(band, (left, 0))

    for resize_band, length in ((resize_rows, image.height), (resize_columns, width)):
        edges = np.linspace(0, length, NUM_BANDS + 1, dtype=int).tolist()
        list(_workers.map(resize_band, pairwise(edges)))
    return resized
