"""SmolVLM (the Idefics3 architecture): SigLIP over square tiles, a pixel shuffle, and Llama."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from inlaid.errors import check_boolean, check_integer, check_mapping
from inlaid.kernels.backend import cdiv, to_device
from inlaid.layers.linear import linear
from inlaid.layers.weights import Weights
from inlaid.models.base import ImagePlan, ImageProcessor, Processor, blank_image
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.decoder import Decoder
from inlaid.models.towers.pixels import PixelScaler
from inlaid.models.towers.siglip import Siglip
from inlaid.prompt import Media
from inlaid.resize import resize

MAX_EDGE = 4096  # the reference processor's own ceiling
BOUNDARY, WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


class TileOptions(NamedTuple):
    split: bool
    longest_edge: int


class SmolVLMImages(ImageProcessor):
    """An item is [tiles, size, size, 3]: a `grid` of (rows, columns) of tiles, then the whole image as one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, settings = checkpoint.config, checkpoint.image_settings
        self.placeholder_id = config.image_token_id
        self.low_detail = {"do_image_splitting": False}
        self.tile_size = config.vision_config.image_size
        self.tile_patches = (self.tile_size // config.vision_config.patch_size) ** 2
        self.tile_rows = self.tile_patches // config.scale_factor**2
        self.resample = settings.get("resample", Image.Resampling.LANCZOS)
        longest_edge = settings.get("size", {}).get("longest_edge", 4 * self.tile_size)
        self.defaults = TileOptions(settings.get("do_image_splitting", True), longest_edge)
        if (stated := settings.get("max_image_size", {}).get("longest_edge", self.tile_size)) != self.tile_size:
            raise ValueError(
                f"{checkpoint.name} cuts tiles of {stated} pixels for a tower that takes {self.tile_size}."
            )

    def resolve_options(self, layers: Sequence[Mapping[str, Any]]) -> TileOptions:
        split, longest_edge = self.defaults
        for layer in layers:
            check_mapping("mm_processor_kwargs", layer, ("do_image_splitting", "size"))
            size = check_mapping("size", layer.get("size"), ("longest_edge",))
            split = check_boolean("do_image_splitting", layer.get("do_image_splitting", split))
            longest_edge = check_integer("longest_edge", size.get("longest_edge", longest_edge), 1, MAX_EDGE)
        return TileOptions(split, longest_edge)

    def plan(self, width: int, height: int, options: TileOptions) -> ImagePlan:
        tile = self.tile_size
        short = _short_side(width, height, options.longest_edge)
        scaled = _oriented(width, height, options.longest_edge, max(1, short + short % 2))
        columns = rows = 1
        if options.split:
            long_tiles = cdiv(max(scaled), tile)
            short_tiles = max(1, cdiv(_short_side(*scaled, long_tiles * tile), tile))
            columns, rows = _oriented(*scaled, long_tiles, short_tiles)
        grid = (rows, columns) if rows * columns > 1 else (0, 0)
        num_tiles = math.prod(grid) + 1
        sizes = (scaled, (columns * tile, rows * tile))
        return ImagePlan(sizes, grid, num_tiles * self.tile_rows, num_tiles * self.tile_patches)

    def pixels(self, image: Image.Image, plan: ImagePlan) -> np.ndarray:
        for size in plan.sizes:
            image = resize(image, size, self.resample)
        (rows, columns), tile = plan.grid, self.tile_size
        whole = np.array(resize(image, (tile, tile), self.resample))[None]
        if not rows:
            return whole
        tiles = np.asarray(image).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)
        return np.concatenate((tiles.reshape(-1, tile, tile, 3), whole))

    def max_patches(self, options: TileOptions) -> int:
        return self.plan(1, 1, options).num_patches

    def blank(self, num_patches: int) -> Media:
        num_tiles = cdiv(num_patches, self.tile_patches)
        shape = (num_tiles, self.tile_size, self.tile_size, 3)
        return blank_image(shape, (1, num_tiles - 1), num_tiles * self.tile_rows, num_tiles * self.tile_patches)


def _short_side(width: int, height: int, long_side: int) -> int:
    # The order of these operations decides the rounding, which must be the reference's.
    return int(long_side / (width / height)) if width >= height else int(long_side * (width / height))


def _oriented(width: int, height: int, long: int, short: int) -> tuple[int, int]:
    return (long, short) if width >= height else (short, long)


class SmolVLMProcessor(Processor):
    images: SmolVLMImages

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.images = SmolVLMImages(checkpoint)
        self._tokenizer = checkpoint.tokenizer.backend_tokenizer

    def expand(self, media: Media) -> list[np.ndarray | range]:
        rows, columns = media.grid
        labels = [
            "\n" * (row > 0 and column == 0) + f"{BOUNDARY}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        labels.append("\n\n" * bool(rows) + BOUNDARY + WHOLE_IMAGE)
        pieces: list[np.ndarray | range] = []
        for tile, label in enumerate(labels):
            pieces += self._encode(label), range(tile * self.images.tile_rows, (tile + 1) * self.images.tile_rows)
        return [*pieces, self._encode(BOUNDARY)]

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids)


class SmolVLM(Decoder):
    processor_class = SmolVLMProcessor
    prefix = "model.text_model"

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config = checkpoint.config
        if config.text_config.model_type != "llama":
            raise ValueError(
                f"{checkpoint.name} has a {config.text_config.model_type} decoder; only llama is supported."
            )
        super().__init__(checkpoint, weights)
        self.device, self.shuffle = weights.device, config.scale_factor
        scaler = PixelScaler(checkpoint.image_settings, [0.5] * 3, [0.5] * 3, weights)
        self.tower = Siglip(config.vision_config, weights / "model.vision_model", scaler)
        shuffled_width = config.vision_config.hidden_size * self.shuffle**2
        connector = weights / "model.connector.modality_projection"
        self.project = linear(connector, shuffled_width, {"proj": self.row_width}, bias=False)

    def encode(self, items: Sequence[Media]) -> Tensor:
        tiles = torch.cat([to_device(item.data, self.device) for item in items])
        # A CPU is fastest when a tile's activations stay in its caches.
        return torch.cat([self._encode_tiles(some) for some in (tiles.split(1) if tiles.is_cpu else [tiles])])

    def _encode_tiles(self, tiles: Tensor) -> Tensor:
        features = self.tower(tiles)
        side = features.shape[1] // self.shuffle
        squares = features.view(len(tiles), side, self.shuffle, side, -1).transpose(2, 3)
        return self.project(squares.reshape(len(tiles) * side * side, -1))
