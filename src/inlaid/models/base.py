"""What a model family provides: a `Processor` for the host, and a `Model` for the device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from inlaid.layers.batch import Batch
from inlaid.layers.weights import Weights
from inlaid.models.checkpoint import Checkpoint
from inlaid.prompt import Media, Modality, Prompt, Span

Part = np.ndarray | Media  # token ids, or an item


class ImagePlan(NamedTuple):
    """What an image will become, known from its size alone."""

    sizes: tuple[tuple[int, int], ...]  # (width, height) after each resize
    grid: tuple[int, ...]
    num_rows: int
    num_patches: int


class ImageProcessor(ABC):
    """Turns pictures into an encoder's input. Options have the names of the Hugging Face processor's."""

    placeholder_id: int  # stands for one image in a caller's prompt
    low_detail: Mapping[str, Any]  # the options that `detail: "low"` means

    @abstractmethod
    def resolve_options(self, layers: Sequence[Mapping[str, Any]]) -> Any:
        """The checkpoint's options under each of `layers` in turn. Raises `InvalidRequest` for a bad one."""

    @abstractmethod
    def plan(self, width: int, height: int, options: Any) -> ImagePlan: ...

    @abstractmethod
    def pixels(self, image: Image.Image, plan: ImagePlan) -> np.ndarray:
        """The encoder's input for an upright RGB image, as uint8: scaling it is the device's work."""

    @abstractmethod
    def max_patches(self, options: Any) -> int:
        """The cost of the largest image under these options."""

    @abstractmethod
    def blank(self, num_patches: int) -> Media:
        """An item of at least this cost, to measure the encoder's memory with."""


class Processor:
    """Lays parts out as a `Prompt`. It needs no weights. As it stands, it serves a text model."""

    images: ImageProcessor | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.vocab_size: int = checkpoint.config.get_text_config().vocab_size

    def expand(self, media: Media) -> Sequence[np.ndarray | range]:
        """What stands for an item: token ids, and ranges of its rows."""
        return [range(media.num_rows)]

    def positions(self, num_tokens: int, spans: Sequence[Span]) -> tuple[np.ndarray | None, float]:
        """The positions of a prompt that has media, if they aren't 0..n, and the delta for what follows it."""
        return None, 0

    def lay_out(self, root_key: bytes, parts: Sequence[Part]) -> Prompt:
        runs: list[np.ndarray] = []
        spans: list[Span] = []
        length = 0
        for part in parts:
            for piece in self.expand(part) if isinstance(part, Media) else [part]:
                if isinstance(piece, range):
                    assert isinstance(part, Media) and self.images is not None
                    spans.append(Span(length, len(piece), part, piece.start))
                    piece = np.full(len(piece), self.images.placeholder_id)
                runs.append(piece)
                length += len(piece)
        positions, delta = self.positions(length, spans) if spans else (None, 0)
        return Prompt(root_key, np.concatenate(runs).astype(np.int32), tuple(spans), positions, delta)


class Model(ABC):
    """A model's weights and arithmetic. It holds no request's state."""

    processor_class: ClassVar[type[Processor]] = Processor

    vocab_size: int
    max_positions: int
    row_width: int  # of `Batch.inputs`; an encoder may add features to the decoder's width
    cache_shapes: list[tuple[int, ...]]  # what each layer keeps for a token

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None: ...

    @staticmethod
    def tensor_name(stored_name: str) -> str | None:
        """The name by which the model asks for a checkpoint's tensor, or None to skip the tensor."""
        return stored_name

    def encode(self, items: Sequence[Media]) -> Tensor:
        """The items' rows, end to end: [rows, row_width]. An item's rows don't depend on the others."""
        raise TypeError(f"{type(self).__name__} has no encoder.")

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows, row_width]"""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of every row. It may be captured in a CUDA graph, so it can't wait for the device."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...


def blank_image(shape: tuple[int, ...], grid: tuple[int, ...], num_rows: int, num_patches: int) -> Media:
    return Media(Modality.IMAGE, b"", np.zeros(shape, np.uint8), grid, num_rows, num_patches)
