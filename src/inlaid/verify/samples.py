"""Photos and clips to check with."""

import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

NUM_FRAMES, FRAME_RATE = 4, 2


def photo_file(name: str) -> bytes:
    return (files("inlaid") / "photos" / name).read_bytes()


def photo(name: str) -> Image.Image:
    return Image.open(io.BytesIO(photo_file(name)))


def pan(name: str, size: tuple[int, int]) -> list[Image.Image]:
    return [photo(name).crop((40 * index, 0, 40 * index + 360, 300)).resize(size) for index in range(NUM_FRAMES)]


def lossless_clip(frames: Sequence[Image.Image]) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", "mov") as container:
        width, height = frames[0].size
        stream: Any = container.add_stream("png", FRAME_RATE, width=width, height=height, pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(frame))))
        container.mux(stream.encode())
    return file.getvalue()
