"""As many different JPEGs as a workload needs."""

import io
import random
from importlib.resources import files
from itertools import product

from PIL import Image

PIECE = 256


class Photos:
    """Mosaics of random crops of real photographs. Nothing is enlarged, which would make them cheaper to decode."""

    def __init__(self, side: int) -> None:
        self._side, self._random = side, random.Random(0)
        folder = files("inlaid") / "photos"
        self._sources = [
            Image.open(io.BytesIO((folder / name).read_bytes())) for name in ("astronaut.jpg", "coffee.jpg")
        ]

    def take(self, count: int) -> list[bytes]:
        return [self.make(self._side, self._side) for _ in range(count)]

    def make(self, width: int, height: int) -> bytes:
        mosaic = Image.new("RGB", (width, height))
        for x, y in product(range(0, width, PIECE), range(0, height, PIECE)):
            source = self._random.choice(self._sources)
            left, top = (self._random.randrange(side - PIECE) for side in source.size)
            mosaic.paste(source.crop((left, top, left + PIECE, top + PIECE)), (x, y))
        jpeg = io.BytesIO()
        mosaic.save(jpeg, "JPEG", quality=90)
        return jpeg.getvalue()
