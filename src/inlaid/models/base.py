"""`Model` is the contract between a model family and the engine.

A family has two halves, which may run in different processes:

- On the host, its multimodal processors (see `processing.py`) turn each image, video or sound into an encoder's input
  and lay it out in the prompt. They come from the class and the checkpoint's small files, and need no weights.
- On the device, an instance holds the weights. The runner calls `encode` for new media and `embed` for token ids,
  merges both into `Batch.inputs`, calls `forward`, and calls `logits` for the tokens that it samples from.

To add a family, subclass `Decoder` (see `decoder.py`) if its language model is like Llama, or else `Model`. Then list
it in `registry.py`. docs/own-encoders.md says which members are public.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from inlaid.core.cache_spec import AttentionSpec, CacheSpec
from inlaid.core.prompt import Media
from inlaid.layers.batch import Batch
from inlaid.layers.weights import Weights
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.encoder import Encoder, EncoderProcessor
from inlaid.models.pooling import PoolingSpec
from inlaid.models.pooling_files import read_pooling_spec
from inlaid.models.processing import MultiModalProcessor
from inlaid.models.speech import SpeechRecognizer


class DraftHead(ABC):
    """A draft head guesses a model's next tokens cheaply. It keeps all that it needs in the model's `cache_specs`."""

    @abstractmethod
    def follow(self, hidden_states: Tensor, batch: Batch) -> None:
        """Update the head's caches from the final hidden states of all the batch's tokens."""

    @abstractmethod
    def draft(self, batch: Batch) -> Tensor:
        """Return a guess at `forward`'s result for one token of each sequence, and update the caches from that."""

    @abstractmethod
    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return logits for what `draft` gave. They may be rough, since no answer depends on a draft."""

    def draft_logits(self, batch: Batch) -> Tensor:
        return self.logits(self.draft(batch))


class Model(ABC):
    """A model holds weights and arithmetic, and no request's state.

    A subclass must implement `embed`, `forward` and `logits`. One with a tower (a built-in encoder) also implements
    `mm_processors`, `pixel_values` and `encode`. One with cross-attention lists it in `cache_specs` and implements
    `project_item_kv` too.

    `__init__` must take every tensor of the checkpoint from `weights`. A worker may need only the towers or only the
    decoder, as `weights.has_towers` and `weights.has_decoder` say, but the sizes below must be set either way.
    """

    encoders: ClassVar[Mapping[str, type[Encoder]]] = {}  # attached encoders, by their key in `multi_modal_data`
    implementation: ClassVar[str] = "native"  # which code runs the model, for the log
    can_shard: ClassVar[bool] = False  # whether the model supports tensor parallelism
    can_capture: ClassVar[bool] = True  # whether `forward` may be captured in a CUDA graph
    # A model that has this serves `transcribe`.
    recognizer: ClassVar[Callable[..., SpeechRecognizer] | None] = None
    # This template makes one prompt of a query and a document, for a reranker whose own files have none.
    reranker_template: ClassVar[str | None] = None
    draft_head: DraftHead | None = None  # A family that has one loads it if `weights.has_draft_head`.

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config = checkpoint.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = config.max_position_embeddings
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        num_kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        # Each layer finds its part of `Batch.caches` by the index of its spec in this list.
        spec = AttentionSpec(weights.shard.kv_heads(num_kv_heads), self.head_size)
        self.cache_specs: list[CacheSpec] = [spec] * config.num_hidden_layers
        # This is the width of `Batch.inputs`. A tower with deepstack features makes it a multiple of `hidden_size`.
        self.embed_width = self.hidden_size
        self.rounded_tensors = weights.rounded_tensors  # `inlaid verify` rounds the same ones in its reference.
        self.adapter_slots = weights.adapter_slots
        self.pooling_spec = self.read_pooling_spec(checkpoint)
        self.can_generate = True
        if self.pooling_spec.head and weights.has_decoder and weights.shard.rank == 0:
            self.pooling_head = self.pooling_spec.head.load(self.hidden_size, weights)
        self.attached = {name: encoder_class(checkpoint) for name, encoder_class in self.encoders.items()}
        if weights.has_towers:
            for encoder in self.attached.values():
                encoder.load(weights)

    @staticmethod
    def adapt(checkpoint: Checkpoint) -> None:
        """Correct the checkpoint's config, chat template or processor settings, before anything uses them.

        This may be called more than once on the same checkpoint.
        """
        return

    @classmethod
    def mm_processors(cls, checkpoint: Checkpoint) -> dict[str, MultiModalProcessor]:
        """Return a processor for each modality that the model takes, by its key in `multi_modal_data`.

        An override must include the result of `super()`, which has the processors of the attached encoders.
        """
        return {
            name: EncoderProcessor(checkpoint, name, encoder_class(checkpoint))
            for name, encoder_class in cls.encoders.items()
        }

    @classmethod
    def read_pooling_spec(cls, checkpoint: Checkpoint) -> PoolingSpec:
        """Return how the checkpoint makes embeddings and scores. No weights are read."""
        return read_pooling_spec(checkpoint)

    @property
    def reads_spans(self) -> bool:
        """Return whether `forward` may look at `Batch.spans`, which the replay of a CUDA graph would skip."""
        return True

    @staticmethod
    def tensor_name(stored_name: str) -> str | None:
        """Return the name by which the model asks for a checkpoint's tensor, or None to skip the tensor."""
        return stored_name

    @classmethod
    def tensor_loaders(cls, checkpoint: Checkpoint) -> Mapping[str, Callable[[], Tensor]]:
        """Return a function that reads each tensor, by the model's name for it. Override this to split or reorder."""
        loaders = checkpoint.tensor_loaders()
        if checkpoint.stored_format:
            loaders = checkpoint.stored_format.join(loaders)
        prefix = cls._missing_prefix(loaders)
        renamed = ((cls.tensor_name(prefix + stored_name), load) for stored_name, load in loaders.items())
        return {name: load for name, load in renamed if name is not None}

    @classmethod
    def _missing_prefix(cls, stored_names: Collection[str]) -> str:
        """Return what must go before every stored name, for a checkpoint that has only the inner part of a model."""
        return ""

    @classmethod
    def encodes_media(cls, name: str) -> bool:
        """Return whether `encode` or `project_item_kv` may read the tensor that the model has this name for.

        An adapter that changes no such tensor shares encoded media with the base model.
        """
        return True

    def pixel_values(self, items: Sequence[Media]) -> Tensor:
        """Return the tower's input for items of one modality, laid out as the Hugging Face processor does it.

        For audio, this is the spectrogram. The runner calls only `encode`, but `inlaid verify` calls this too.
        """
        raise TypeError(f"{type(self).__name__} has no tower.")

    def encode(self, items: Sequence[Media]) -> Tensor:
        """Return the embeddings of items of one modality, end to end: [num_embeds, embed_width].

        Embeddings are cached by their item's content, so one item's must not depend on the other items.
        """
        raise TypeError(f"{type(self).__name__} has no tower.")

    def capture_tower_graphs(self, max_patches: int) -> None:
        """Capture CUDA graphs for `encode` to replay. This is called once, on a GPU, and only if graphs are allowed."""
        return

    def project_item_kv(self, embeds: Tensor) -> Iterator[Tensor]:
        """Yield each cross-attention layer's keys and values for the output of `encode`.

        Each tensor is [num_embeds, 2 * num_kv_heads, head_size], with the keys first.
        """
        raise TypeError(f"{type(self).__name__} has no cross-attention.")

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """Return the embeddings of token ids: [num_tokens] to [num_tokens, hidden_size]."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the final hidden state of every token in the batch: [num_tokens, hidden_size].

        The tokens of all the step's requests lie end to end. The call may be captured in a CUDA graph, so it must not
        wait for the device.
        """

    def forward_selected(self, batch: Batch, token_indices: Tensor) -> Tensor:
        """Return the final hidden states of only the given tokens. An override may skip work on the others."""
        return self.forward(batch)[token_indices]

    def alignment(self, batch: Batch) -> Tensor:
        """Return the attention of the heads that follow an item in step with the text: float32 [tokens, heads, embeds].

        The batch is a chunk of one request. Only a `recognizer` with alignment heads asks for this.
        """
        raise TypeError(f"{type(self).__name__} has no alignment heads.")

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits for final hidden states: [num_tokens, hidden_size] to [num_tokens, vocab_size]."""
