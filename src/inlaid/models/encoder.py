"""An encoder from outside the package attaches to a model as one more modality."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.core.prompt import Media, Modality
from inlaid.core.prompt_builder import Piece, PlaceholderRange
from inlaid.errors import InvalidRequest
from inlaid.kernels.backend import to_device
from inlaid.kernels.compilation import compile_only
from inlaid.layers.weights import Weights
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.processing import MultiModalProcessor


class Encoder(ABC):
    """An encoder turns a new kind of item into embeddings in a prompt.

    The engine batches its calls, and caches its embeddings by the item's content.
    `prepare`, `count_rows` and `examples` run on other threads, and on an instance that was never loaded.
    """

    placeholder: str  # stands for one item in a prompt's text; it needn't be a token

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Put the weights on `weights.device`, in `weights.dtype`."""

    @abstractmethod
    def prepare(self, item: Any) -> np.ndarray:
        """Return an array with all that `encode` will know about the item. Raise `ValueError` for a bad item."""

    @abstractmethod
    def count_rows(self, prepared: np.ndarray) -> int:
        """Return the number of embeddings that `encode` will give for a prepared item."""

    @abstractmethod
    def encode(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return [num_embeds, hidden_size] for each prepared item. The inputs are already on the device.

        One item's embeddings must not depend on the other items.
        """

    def examples(self) -> Sequence[Any]:
        """Return two different items of the largest size. Memory is reserved for it, and `inlaid verify` uses both."""
        return ()


class EncoderProcessor(MultiModalProcessor):
    """This processor prepares and checks the items of an attached `Encoder`, on the host."""

    def __init__(self, checkpoint: Checkpoint, name: str, encoder: Encoder) -> None:
        super().__init__(checkpoint, Modality.CUSTOM, encoder.placeholder)
        self.name = name
        self.encoder = encoder

    def from_embeds(self, embeds: np.ndarray, fields: Mapping[str, Any]) -> list[Piece]:
        media = Media.from_embeds(self.modality, embeds, encoder=self.name)
        return [PlaceholderRange(media, self.placeholder_token_id)]

    def media(self, root_key: bytes, item: Any) -> Media:
        """Prepare a caller's item. Any error in the encoder's code fails the request, as `InvalidRequest`."""
        try:
            prepared = self.encoder.prepare(item)
            if isinstance(prepared, Tensor):
                if prepared.dtype == torch.bfloat16:  # NumPy has no such dtype.
                    prepared = prepared.float()
                prepared = prepared.numpy(force=True)
            native_dtype = np.asarray(prepared).dtype.newbyteorder("=")
            prepared = np.array(prepared, native_dtype)
            num_embeds = int(self.encoder.count_rows(prepared))
        except Exception as error:
            raise InvalidRequest(str(error) if isinstance(error, ValueError) else repr(error)) from error
        if prepared.dtype.kind not in "biuf" or not prepared.size or not np.isfinite(prepared).all():
            raise InvalidRequest("once prepared, it must be an array of finite numbers that isn't empty")
        if num_embeds < 1:
            raise InvalidRequest(f"it would have {num_embeds} rows, and must have at least 1")
        return Media.from_input(root_key, self.modality, prepared, (), num_embeds, num_embeds, self.name)


def run_encoder(encoder: Encoder, items: Sequence[Media], hidden_size: int, like: Tensor) -> Tensor:
    """Return an attached encoder's embeddings for the items, end to end, with the width, dtype and device of `like`."""
    with compile_only(False):  # Even at warm-up, its values are read.
        # On a CPU the tensor shares the item's memory, and an item may be encoded again.
        outputs = encoder.encode([to_device(item.data.copy(), like.device) for item in items])
    shapes = [tuple(output.shape) for output in outputs]
    expected_shapes = [(item.num_embeds, hidden_size) for item in items]
    if shapes != expected_shapes:
        raise ValueError(f"{type(encoder).__name__}.encode gave the shapes {shapes}, not {expected_shapes}")
    embeds = torch.cat(list(outputs)).to(like)
    if not embeds.isfinite().all():  # This waits for the device, but NaN would otherwise pass for an answer.
        raise ValueError(f"{type(encoder).__name__}.encode gave values that aren't finite in {like.dtype}")
    return F.pad(embeds, (0, like.shape[1] - hidden_size))
