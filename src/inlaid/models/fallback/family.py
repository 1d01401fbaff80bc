"""The fallback makes a family for a checkpoint: its own `transformers` processor and tower, before Inlaid's decoder."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from inlaid.core.prompt import Media
from inlaid.layers.weights import Weights
from inlaid.models.base import Model
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.decoder import Decoder
from inlaid.models.fallback.decoder_choice import choose_decoder
from inlaid.models.fallback.items import Expansion, pixels_of
from inlaid.models.fallback.processing import make_processors
from inlaid.models.fallback.recognizer import recognizer_for
from inlaid.models.fallback.skeleton import TOWER_PREFIX, Skeleton, find_architecture
from inlaid.models.fallback.tower import Tower
from inlaid.models.fallback.tower_check import check_head, check_tower
from inlaid.models.processing import MultiModalProcessor

_families: WeakKeyDictionary[Checkpoint, type[Model]] = WeakKeyDictionary()


class Fallback(Model):
    """This is mixed into a decoder's class. The decoder sees its tensors under the names of a text model's."""

    skeleton: ClassVar[Skeleton]

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        with _refusing(checkpoint, "run its decoder on Inlaid's own attention and cache"):
            super().__init__(checkpoint, weights.without_towers())

    @staticmethod
    def adapt(checkpoint: Checkpoint) -> None:
        """Do nothing, since a decoder's family would take the checkpoint for one of its own."""


class WithTower(Fallback):
    """This puts the checkpoint's own tower before the decoder."""

    processors: ClassVar[Mapping[str, Any]]
    embedding: Tensor

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        self._dtype = weights.dtype
        with _refusing(checkpoint, "run its tower apart from its decoder"):
            self.embed_width *= 1 + self.skeleton.num_deepstack_layers
            if not weights.has_towers:
                return
            table_name = self.skeleton.tensor_name(f"{self.skeleton.embedding_path}.weight") or ""
            table_shape = self.skeleton.embedding.weight.shape
            if not weights.has_decoder:  # An item's markers and labels are among its rows.
                self.embedding = weights.take(table_name, *table_shape)
            stored_names = () if weights.is_random else Model.tensor_loaders(checkpoint)
            self.tower = Tower(self.skeleton, weights, list(stored_names), self.embedding)
            expanders = [processor.expander for processor in self.processors.values()]
            check_tower(self, self.tower, expanders, with_text=weights.has_decoder)
            if weights.has_decoder and not weights.is_random:
                self._check_head(weights)

    def _check_head(self, weights: Weights) -> None:
        shape = self.skeleton.head.weight.shape
        weight = weights.borrow("lm_head.weight", *shape) if "lm_head.weight" in weights else self.embedding
        bias = weights.take("lm_head.bias", shape[0]) if "lm_head.bias" in weights else None
        check_head(self, self.tower, weight, bias, weights.dtype)

    @classmethod
    def mm_processors(cls, checkpoint: Checkpoint) -> dict[str, MultiModalProcessor]:
        return dict(cls.processors)

    def pixel_values(self, items: Sequence[Media]) -> Tensor:
        return torch.cat([pixels_of(Expansion.unpack(item.data).inputs) for item in items]).to(self._dtype)

    def encode(self, items: Sequence[Media]) -> Tensor:
        # Items run one by one, since each processor has its own way to pad and to join a batch.
        rows = []
        expansions = [Expansion.unpack(item.data) for item in items]
        all_inputs = [self.tower.upload(expansion.inputs) for expansion in expansions]
        for item, inputs, (_, start, end) in zip(items, all_inputs, expansions, strict=True):
            rows.append(self.tower.rows(inputs)[start:end].to(self._dtype))
            if len(rows[-1]) != item.num_embeds:
                raise ValueError(f"The tower gave {len(rows[-1])} rows for {item.num_embeds} tokens.")
        return torch.cat(rows)


def fallback_family(
    checkpoint: Checkpoint, architecture: str, decoders: Sequence[type[Decoder]], *, is_forced: bool
) -> type[Model]:
    """Return the family for a checkpoint of this architecture, or raise `ValueError` with what it needs.

    One of the native `decoders` is used if it fits, except in a text model for which the fallback `is_forced`.
    """
    if checkpoint not in _families:
        with _refusing(checkpoint, "build it from its config.json and find its decoder"):
            _check_layout(checkpoint)
            skeleton = Skeleton(checkpoint, find_architecture(architecture))
            candidates = () if is_forced and skeleton.is_text_only else decoders
            decoder = choose_decoder(checkpoint, skeleton, candidates)
        with _refusing(checkpoint, "load its processor and try it on samples"):
            _families[checkpoint] = _make_family(checkpoint, skeleton, decoder)
    return _families[checkpoint]


def _check_layout(checkpoint: Checkpoint) -> None:
    """Refuse a config whose sections `transformers` doesn't know, since it would use its own defaults for them."""
    sections = {name for name in checkpoint.raw_config if name.endswith("_config")} - {"quantization_config"}
    known_sections = checkpoint.config.sub_configs.keys()
    if sections and known_sections and sections.isdisjoint(known_sections):
        raise ValueError(
            f"its config.json has {min(sections)} where transformers reads {' and '.join(known_sections)}. "
            "Use the model's conversion for transformers, whose name often ends in -hf"
        )


def _make_family(checkpoint: Checkpoint, skeleton: Skeleton, decoder: type[Model]) -> type[Model]:
    checkpoint.config.tie_word_embeddings = skeleton.ties_head

    def tensor_name(stored_name: str) -> str | None:
        name = skeleton.tensor_name(stored_name)
        return name if name is None or name.startswith(TOWER_PREFIX) else decoder.tensor_name(name)

    name = type(skeleton.model).__name__
    implementation = f"{decoder.implementation.removesuffix(' decoder')} decoder"
    members = {"skeleton": skeleton, "tensor_name": staticmethod(tensor_name), "implementation": implementation}
    if skeleton.is_text_only:
        return type(name, (Fallback, decoder), members)
    processors = make_processors(checkpoint, skeleton)
    members["processors"] = processors
    members["recognizer"] = recognizer_for(processors)
    members["implementation"] = f"transformers tower, {implementation}"
    return type(name, (WithTower, decoder), members)


@contextmanager
def _refusing(checkpoint: Checkpoint, need: str) -> Iterator[None]:
    """Turn whatever goes wrong in `transformers`' code, or in a check of it, into one kind of refusal.

    Our own checks give their reasons. Any other error makes sense only beside the `need` that it stood in the way of.
    """
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        reason = str(error)
        if not _is_own_refusal(error):
            reason = f"Inlaid has to {need}, and that failed ({type(error).__name__}: {reason.strip().rstrip('.')})"
        reason = " ".join(reason.split()).rstrip(".")
        raise ValueError(f"{checkpoint.name} can't be served through transformers: {reason}.") from error


def _is_own_refusal(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, ValueError) and frame.f_globals.get("__name__", "").startswith("inlaid.")
