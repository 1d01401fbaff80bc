"""Qwen2.5-VL: images at their own size, and positions on three axes (M-RoPE)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from inlaid.errors import InvalidRequest, check_integer, check_mapping
from inlaid.layers.weights import Weights
from inlaid.models.base import ImagePlan, ImageProcessor, Processor, blank_image
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.text import Qwen2
from inlaid.models.towers.pixels import PixelScaler
from inlaid.models.towers.qwen2_5_vision import Qwen25Vision
from inlaid.prompt import Media, Span
from inlaid.resize import resize, rows_come_first

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
MOST_PIXELS = 2**40  # only keeps the arithmetic in range; the engine's own limits are far lower


class PixelRange(NamedTuple):
    least: int
    most: int

    def under(self, options: Mapping[str, Any]) -> "PixelRange":
        size = check_mapping("size", options.get("size"), ("shortest_edge", "longest_edge", "min_pixels", "max_pixels"))
        least = options.get("min_pixels", size.get("shortest_edge", size.get("min_pixels")))
        most = options.get("max_pixels", size.get("longest_edge", size.get("max_pixels")))
        least = None if least is None else check_integer("min_pixels", least, 1, MOST_PIXELS)
        most = None if most is None else check_integer("max_pixels", most, 1, MOST_PIXELS)
        if least and most and least > most:
            raise InvalidRequest(f"min_pixels ({least}) is more than max_pixels ({most}).")
        # A bound that is given moves an inherited one out of its way.
        return PixelRange(least or min(self.least, most or self.least), most or max(self.most, least or self.most))


class QwenImages(ImageProcessor):
    """An item is [height, width, 3], with a `grid` of (rows, columns) of cells, one token each.

    The tower resizes it to fit the grid, unless that has been done here.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision, settings = checkpoint.config.vision_config, checkpoint.image_settings
        self.placeholder_id = checkpoint.config.image_token_id
        self.cell_size = vision.patch_size * vision.spatial_merge_size
        self.cell_patches = vision.spatial_merge_size**2
        self.resample = settings.get("resample", Image.Resampling.BICUBIC)
        self.defaults = PixelRange(56 * 56, 28 * 28 * 1280).under(settings)
        self.low_detail = {"max_pixels": min(512 * 512, self.defaults.most)}

    def resolve_options(self, layers: Sequence[Mapping[str, Any]]) -> PixelRange:
        options = self.defaults
        for layer in layers:
            options = options.under(check_mapping("mm_processor_kwargs", layer, ("min_pixels", "max_pixels", "size")))
        return options

    def plan(self, width: int, height: int, options: PixelRange) -> ImagePlan:
        cell, sides = self.cell_size, (height, width)
        rows, columns = (round(side / cell) for side in sides)
        if rows * columns * cell**2 > options.most:
            shrink = math.sqrt(height * width / options.most)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in sides)
        elif rows * columns * cell**2 < options.least:
            grow = math.sqrt(options.least / (height * width))
            rows, columns = (math.ceil(side * grow / cell) for side in sides)
        num_cells = rows * columns
        return ImagePlan(((columns * cell, rows * cell),), (rows, columns), num_cells, num_cells * self.cell_patches)

    def pixels(self, image: Image.Image, plan: ImagePlan) -> np.ndarray:
        [size] = plan.sizes
        saves_memory = image.width * image.height > 2 * math.prod(size)
        if saves_memory or self.resample != Image.Resampling.BICUBIC or not rows_come_first(image, size):
            image = resize(image, size, self.resample)
        return np.array(image)

    def max_patches(self, options: PixelRange) -> int:
        return options.most // self.cell_size**2 * self.cell_patches

    def blank(self, num_patches: int) -> Media:
        side = math.ceil(math.sqrt(num_patches / self.cell_patches))
        shape = (side * self.cell_size + 1, side * self.cell_size + 1, 3)  # so that it is resized
        return blank_image(shape, (side, side), side * side, side * side * self.cell_patches)


class QwenVLProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.images = QwenImages(checkpoint)

    def positions(self, num_tokens: int, spans: Sequence[Span]) -> tuple[np.ndarray, float]:
        """Text counts up on all three axes. An image at p has (p, p + row, p + column), and uses up its longer side."""
        positions = np.empty((num_tokens, 3), np.float32)
        done = delta = 0
        for span in spans:
            positions[done : span.start] = np.arange(done, span.start)[:, None] + delta
            positions[span.start : span.end] = np.indices((1, *span.media.grid)).reshape(3, -1).T + span.start + delta
            done, delta = span.end, delta + max(span.media.grid) - span.length
        positions[done:] = np.arange(done, num_tokens)[:, None] + delta
        return positions, delta


class Qwen25VL(Qwen2):
    processor_class = QwenVLProcessor

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        scaler = PixelScaler(checkpoint.image_settings, CLIP_MEAN, CLIP_STD, weights)
        self.tower = Qwen25Vision(checkpoint.config.vision_config, weights / "visual", scaler)

    @staticmethod
    def tensor_name(stored_name: str) -> str:
        """From the names that `transformers` uses inside to the published ones."""
        return stored_name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")

    @staticmethod
    def rotary_axes(config: Any, num_frequencies: int) -> list[int]:
        sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
        return [axis for axis, count in enumerate(sections) for _ in range(count)]

    def encode(self, items: Sequence[Media]) -> Tensor:
        return self.tower(items)
