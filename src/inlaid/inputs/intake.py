"""Builds a validated `Prompt` from what a caller sent. Safe to call from several threads."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from PIL import Image

from inlaid.config import Capacity
from inlaid.errors import InvalidRequest, brief, check_mapping
from inlaid.inputs.chat import ChatTemplate, ImageInput
from inlaid.inputs.images import decode_image, open_image
from inlaid.inputs.tokenizer import PromptTokenizer
from inlaid.models.base import ImagePlan, ImageProcessor, Part, Processor
from inlaid.models.checkpoint import Checkpoint
from inlaid.prompt import Media, Modality, Prompt, digest

PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")


class Intake:
    def __init__(
        self, checkpoint: Checkpoint, processor: Processor, capacity: Capacity, image_options: Mapping[str, Any] | None
    ) -> None:
        self._model_key, self._processor, self._capacity = checkpoint.key, processor, capacity
        self._image_options = image_options or {}
        self._tokenizer = PromptTokenizer(checkpoint.tokenizer)
        self._chat = ChatTemplate(checkpoint, self._tokenizer, takes_parts=processor.images is not None)

    def from_chat(
        self,
        messages: Any,
        *,
        mm_processor_kwargs: Any = None,
        chat_template_kwargs: Any = None,
        tools: Any = None,
        cache_salt: Any = None,
    ) -> Prompt:
        token_ids, images = self._chat.render(messages, tools, chat_template_kwargs)
        return self._build(token_ids, images, mm_processor_kwargs, cache_salt)

    def from_prompt(self, prompt: Any) -> Prompt:
        if not isinstance(prompt, str | Mapping):
            raise InvalidRequest(f"A prompt must be a string or a dict, not {type(prompt).__name__}.")
        prompt = check_mapping("The prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt, PROMPT_KEYS)
        text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if (text is None) == (token_ids is None):
            raise InvalidRequest("A prompt needs exactly one of 'prompt' and 'prompt_token_ids'.")
        if token_ids is None:
            if not isinstance(text, str):
                raise InvalidRequest(f"'prompt' must be a string, not {type(text).__name__}.")
            token_ids = self._tokenizer.encode(text, add_special_tokens=True)
        sources = check_mapping("multi_modal_data", prompt.get("multi_modal_data"), ("image",)).get("image")
        if not isinstance(sources, list | tuple):
            sources = [] if sources is None else [sources]
        images = [ImageInput(source, f"Image {index + 1}") for index, source in enumerate(sources)]
        return self._build(token_ids, images, prompt.get("mm_processor_kwargs"), prompt.get("cache_salt"))

    def _build(self, token_ids: Any, images: Sequence[ImageInput], options: Any, salt: Any) -> Prompt:
        if salt is not None and not isinstance(salt, str):
            raise InvalidRequest(f"cache_salt must be a string, not {type(salt).__name__}.")
        root_key = digest(self._model_key, (salt or "").encode(errors="surrogatepass"))
        token_ids = self._check_token_ids(token_ids)
        options = check_mapping("mm_processor_kwargs", options)
        parts: list[Part] = [token_ids]
        if self._processor.images is not None:
            parts = self._with_images(self._processor.images, token_ids, images, options, root_key)
        elif images:
            raise InvalidRequest("The prompt has an image, but this model takes only text.")
        prompt = self._processor.lay_out(root_key, parts)
        self._check_length(len(prompt))
        return prompt

    def _with_images(
        self,
        processor: ImageProcessor,
        token_ids: np.ndarray,
        images: Sequence[ImageInput],
        request_options: Mapping[str, Any],
        root_key: bytes,
    ) -> list[Part]:
        """Put each image in its placeholder's place. This is the only time that placeholders are looked for."""
        places = np.flatnonzero(token_ids == processor.placeholder_id)
        if len(places) != len(images):
            raise InvalidRequest(
                f"The prompt has {len(places)} image placeholders (token {processor.placeholder_id}) "
                f"but {len(images)} images."
            )
        layers = [self._image_options, request_options]
        usual = processor.resolve_options(layers)

        # Judge every image by its header before decoding any.
        opened: list[tuple[Image.Image, Any]] = []
        num_tokens = len(token_ids) - len(places)
        for source, name, low_detail in images:
            options = processor.resolve_options([*layers, processor.low_detail]) if low_detail else usual
            with _Naming(name):
                opened.append((open_image(source), options))
                num_tokens += self._plan(processor, *opened[-1]).num_rows
            self._check_length(num_tokens, "at least ")

        first, *runs = np.split(token_ids, places)
        parts: list[Part] = [first]
        for (_, name, _), run in zip(images, runs, strict=True):
            image, options = opened.pop(0)
            with _Naming(name):
                image = decode_image(image)
                plan = self._plan(processor, image, options)  # it may have been turned
            pixels = processor.pixels(image, plan)
            parts += Media.of(root_key, Modality.IMAGE, pixels, plan.grid, plan.num_rows, plan.num_patches), run[1:]
        return parts

    def _plan(self, processor: ImageProcessor, image: Image.Image, options: Any) -> ImagePlan:
        plan = processor.plan(image.width, image.height, options)
        for need, limit, unit, option in (
            (plan.num_patches, self._capacity.max_item_patches, "patches", "max_encoder_patches"),
            (plan.num_rows, self._capacity.num_media_rows, "tokens", "encoder_cache_tokens"),
        ):
            if need > limit:
                raise InvalidRequest(
                    f"at {image.width}x{image.height} it needs {need} {unit}, and this engine has room for {limit}. "
                    f"Ask for less detail (mm_processor_kwargs), or raise {option}"
                )
        return plan

    def _check_token_ids(self, given: Any) -> np.ndarray:
        vocab_size = self._processor.vocab_size
        token_ids = given.tolist() if isinstance(given, np.ndarray | torch.Tensor) else given
        if not isinstance(token_ids, list | tuple | range):
            raise InvalidRequest(f"prompt_token_ids must be a list of integers, not {type(given).__name__}.")
        if not token_ids:
            raise InvalidRequest("The prompt is empty.")
        self._check_length(len(token_ids), "at least " if self._processor.images else "")
        for position, token_id in enumerate(token_ids):
            if not (type(token_id) is int or isinstance(token_id, np.integer)) or not 0 <= token_id < vocab_size:
                raise InvalidRequest(
                    f"Token id {brief(token_id)} at position {position} is outside the vocabulary, "
                    f"whose {vocab_size} ids are the integers from 0 to {vocab_size - 1}."
                )
        return np.array(token_ids, np.int32)

    def _check_length(self, num_tokens: int, qualifier: str = "") -> None:
        if num_tokens >= self._capacity.max_model_len:
            raise InvalidRequest(
                f"The prompt is too long: it has {qualifier}{num_tokens} tokens, and max_model_len is "
                f"{self._capacity.max_model_len}, the output included."
            )


class _Naming(AbstractContextManager[Any]):
    """Puts an item's name before an error about it. A generator would tie the error's frames into a cycle."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidRequest):
            error.args = (f"{self._name}: {str(error).rstrip('.')}.",)
