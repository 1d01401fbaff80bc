"""The tower is the checkpoint's own `transformers` model, with a stub in the place of its decoder.

Each model has its own way to call its encoders and to merge their output into the text. Running its `forward` as far
as the stub does all of that, and shows exactly what the decoder would have been given.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import MoeModelOutputWithPast

from inlaid.layers.weights import Weights
from inlaid.models.fallback.skeleton import TOWER_PREFIX, Skeleton
from inlaid.models.fallback.tower_attention import use_varlen_attention
from inlaid.models.fallback.tower_layers import use_faster_layers

HEAD_ROWS = 8192  # The head is widened to the model's dtype this many rows at a time.


class DecoderInputs(NamedTuple):
    """These are the inputs that a decoder would have got for one sequence."""

    rows: Tensor  # [tokens, embed_width], with any deepstack features beside the embeddings
    positions: Tensor | None  # [tokens, 3], or None if the decoder would count them itself


class _DecoderReached(Exception):
    """This ends a model's `forward` at the stub, and carries the decoder's arguments."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class _SharedEmbedding(nn.Module):
    """This runs the model's own embedding module, which may scale or normalise, on the table that Inlaid holds."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        del module.weight
        module.register_buffer("weight", torch.empty(0, module.embedding_dim), persistent=False)
        self.module = module
        self.num_embeddings = module.num_embeddings
        self.padding_idx = module.padding_idx
        module.padding_idx = None
        self.table = torch.empty(0)
        self.dtype = torch.float32

    def forward(self, token_ids: Tensor) -> Tensor:
        if self.table.dtype == self.dtype:
            self.module.weight = self.table
            return self.module(token_ids)
        # Only the rows in use are widened, since a CPU keeps the table in 16 bits.
        used_ids, indices = token_ids.unique(return_inverse=True)
        self.module.weight = self.table[used_ids].to(self.dtype)
        return self.module(indices)


class _StandIn(nn.Module):
    """This takes the place of a module that has weights, and calls whichever function it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.function: Callable[..., Any] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.function is not None
        return self.function(*args, **kwargs)


class Tower:
    """The tower holds every weight of the model that is outside its decoder and its head."""

    def __init__(self, skeleton: Skeleton, weights: Weights, stored_names: Sequence[str], embedding: Tensor) -> None:
        """Load the tower's share of the checkpoint's tensors. `embedding` is the table of token embeddings."""
        self._device = weights.device
        self._dtype = weights.dtype
        self._signature = inspect.signature(skeleton.decoder.forward)
        signatures = (inspect.signature(module.forward) for module in skeleton.decoder.modules())
        self._decoder_argument_names = {name for signature in signatures for name in signature.parameters}
        self._model = _load(skeleton, weights, stored_names)
        self._takes_positions = "position_ids" in inspect.signature(self._model.forward).parameters
        shared_embedding = self._model.get_submodule(skeleton.embedding_path)
        shared_embedding.table = embedding
        shared_embedding.dtype = weights.dtype
        self._head = self._model.get_submodule(skeleton.head_path)
        self._decoder = self._model.get_submodule(skeleton.decoder_path)

    def decoder_inputs(self, inputs: Mapping[str, Tensor]) -> DecoderInputs:
        """Run the model on a processor's output for one sequence, and stop where it calls its decoder.

        Raise `ValueError` if the decoder would get anything that Inlaid's wouldn't.
        """

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _DecoderReached(dict(zip(self._signature.parameters, args, strict=False)) | kwargs)

        try:
            self._forward(inputs, stop)
        except _DecoderReached as reached:
            return self._read(reached.arguments)
        raise ValueError("its forward pass never calls its decoder")

    def rows(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return only the rows of `decoder_inputs`. A model that is given positions doesn't spend time on its own."""
        if self._takes_positions and "position_ids" not in inputs:
            token_ids = inputs["input_ids"]
            inputs = {**inputs, "position_ids": torch.arange(token_ids.shape[1], device=token_ids.device)[None]}
        return self.decoder_inputs(inputs).rows

    def use_faster_kernels(self) -> None:
        """Use Inlaid's attention and, on a GPU, faster norms and MLPs. The self-check takes its reference first."""
        use_varlen_attention(self._model)
        if self._device.type == "cuda":
            use_faster_layers(self._model)

    def upload(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Start to copy a processor's output to a GPU, so that the host needn't wait for it between items."""
        if self._device.type != "cuda":
            return dict(inputs)
        return {name: tensor.pin_memory().to(self._device, non_blocking=True) for name, tensor in inputs.items()}

    def logits(self, hidden: Tensor, head_weight: Tensor, head_bias: Tensor | None) -> Tensor:
        """Return the logits that the model would make of its decoder's final hidden states."""

        def head(states: Tensor) -> Tensor:
            logits = torch.cat([F.linear(states, rows.to(states)) for rows in head_weight.split(HEAD_ROWS)], -1)
            return logits if head_bias is None else logits + head_bias

        def decode(*args: Any, **kwargs: Any) -> Any:
            return DecoderOutput(last_hidden_state=hidden[None])

        self._head.function = head
        try:
            token_ids = torch.zeros((1, len(hidden)), dtype=torch.long)
            return self._forward({"input_ids": token_ids}, decode).logits[0]
        finally:
            self._head.function = None

    def _forward(self, inputs: Mapping[str, Tensor], decoder: Callable[..., Any]) -> Any:
        # A model may write to its inputs, and these may be an item's own data.
        on_device = {name: tensor.to(self._device, copy=True) for name, tensor in inputs.items()}
        for name, tensor in on_device.items():
            # Pixels and features have several axes. Times and lengths, which have one, mustn't be rounded.
            if tensor.is_floating_point() and tensor.ndim > 1:
                on_device[name] = tensor.to(self._dtype)
        self._decoder.forward = decoder
        # By default, cuDNN keeps only 10 bits of a float32 convolution's operands.
        is_float32_gpu = self._device.type == "cuda" and self._dtype == torch.float32
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if is_float32_gpu else nullcontext()
        with torch.inference_mode(), exact:
            return self._model(**on_device, use_cache=False)

    def _read(self, arguments: dict[str, Any]) -> DecoderInputs:
        embeds = arguments.pop("inputs_embeds", None)
        if embeds is None:
            raise ValueError("its decoder takes token ids, and not embeddings")
        rows = [embeds[0]]
        visual_mask = arguments.pop("visual_pos_masks", None)
        for features in arguments.pop("deepstack_visual_embeds", None) or ():
            rows.append(torch.zeros_like(embeds[0]).index_put_((visual_mask[0],), features.to(embeds)))
        if not _is_causal(arguments.pop("attention_mask", None)) or arguments.get("is_causal") is False:
            raise ValueError("its decoder gets an attention_mask that isn't causal")
        positions = arguments.pop("position_ids", None)
        if positions is not None:
            # A fourth axis, in front, only tells packed sequences apart.
            positions = positions.reshape(-1, embeds.shape[1])[-3:].expand(3, -1).T.float()
        # What no layer of the decoder names is passed on to its attention function, which ignores it.
        for name in sorted(arguments.keys() & self._decoder_argument_names - {"cache_position"}):
            if isinstance(arguments[name], Tensor | list | tuple | dict):
                raise ValueError(f"its decoder also takes {name}")
        return DecoderInputs(torch.cat(rows, 1), positions)


class DecoderOutput(MoeModelOutputWithPast):
    """Decoders' outputs have different optional fields, and this one says that any of them is absent."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _is_causal(mask: Any) -> bool:
    """Return whether a mask hides nothing but the future. Sliding windows are the decoder's own business."""
    if isinstance(mask, Mapping):
        return all(map(_is_causal, mask.values()))
    if mask is None:
        return True
    if mask.ndim == 2:
        return bool(mask.all())
    is_visible = mask if mask.dtype == torch.bool else mask == 0
    return not is_visible.triu(1).any() and bool(is_visible.diagonal(0, -2, -1).all())


def _load(skeleton: Skeleton, weights: Weights, stored_names: Sequence[str]) -> Any:
    """Load the model without its decoder."""
    tensors = {}
    if weights.is_random:
        for name, parameter in skeleton.model.named_parameters():
            if not name.startswith((f"{skeleton.decoder_path}.", f"{skeleton.head_path}.")):
                tensors[name] = weights.borrow(name, *parameter.shape).cpu()
    for stored_name in stored_names:
        name = skeleton.tensor_name(stored_name) or ""
        if name.startswith(TOWER_PREFIX):
            tensors[stored_name] = weights.borrow(name, *(weights.shape_of(name) or ())).to("cpu", copy=True)
    return skeleton.load(_remove_decoder, tensors, weights.dtype, is_random=weights.is_random).to(weights.device)


def _remove_decoder(model: Any, skeleton: Skeleton) -> None:
    """Take the decoder's and the head's weights out of a model that is still on the meta device."""
    embedding = _SharedEmbedding(model.get_submodule(skeleton.embedding_path))
    model.set_submodule(skeleton.embedding_path, embedding)
    model.set_submodule(skeleton.head_path, _StandIn())
    decoder = model.get_submodule(skeleton.decoder_path)
    for name, child in list(decoder.named_children()):
        if child.state_dict():
            if embedding in child.modules():
                raise ValueError("its token embeddings have more weights than one table")
            delattr(decoder, name)
    decoder._parameters.clear()
