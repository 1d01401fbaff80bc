"""Builds a validated `Prompt` from what a caller sent. Safe to call from several threads."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch

from inlaid.cancellation import check_wanted
from inlaid.config import MAX_ITEMS, Access, Capacity, EngineConfig
from inlaid.errors import InvalidRequest, Naming, check_mapping
from inlaid.inputs.chat import ChatTemplate
from inlaid.inputs.forms import PROMPT_KEYS, Forms, Part
from inlaid.inputs.items import Item, ItemLoader
from inlaid.inputs.named import NamedItems
from inlaid.inputs.tokenizer import PromptTokenizer
from inlaid.layout import Inlay, Piece, lay_out
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.readers import Layers, Reader, options_by_reader
from inlaid.prompt import Prompt, digest
from inlaid.resize import NUM_CORES

NUM_DECODERS = min(8, max(2, NUM_CORES))  # a request that is downloading, or has only text, needs none


class Intake:
    def __init__(
        self,
        checkpoint: Checkpoint,
        readers: Mapping[str, Reader],
        config: EngineConfig,
        capacity: Capacity,
        dtype: torch.dtype,
        access: Access,
    ) -> None:
        self._model_key, self._max_model_len = checkpoint.key, capacity.max_model_len
        self._readers = readers
        self._decoders = threading.Semaphore(NUM_DECODERS)
        self._default_options = options_by_reader(readers, config.mm_processor_kwargs)
        hidden_size = checkpoint.config.get_text_config().hidden_size
        self._loader = ItemLoader(config, capacity, hidden_size, dtype, access)
        self._named, self._item_limits = NamedItems(access), config.limit_mm_per_prompt or {}
        self._forms = Forms(checkpoint, readers, self._loader.rows)
        self._tokenizer = PromptTokenizer(checkpoint.tokenizer, [reader.placeholder for reader in readers.values()])
        self._chat = ChatTemplate(checkpoint, self._tokenizer, self._forms, access)

    def from_chat(
        self,
        messages: Any,
        *,
        mm_processor_kwargs: Any = None,
        chat_template_kwargs: Any = None,
        tools: Any = None,
        cache_salt: Any = None,
    ) -> Prompt:
        parts = self._chat.render(messages, tools, chat_template_kwargs)
        return self._build(parts, mm_processor_kwargs, cache_salt, add_special_tokens=False)

    def from_prompt(self, prompt: Any) -> Prompt:
        if not isinstance(prompt, str | Mapping):
            raise InvalidRequest(f"A prompt must be a string or a dict, not {type(prompt).__name__}.")
        prompt = check_mapping("The prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt, PROMPT_KEYS)
        parts = self._forms.parts_of(prompt)
        begins_with_text = isinstance(next(iter(prompt.get("parts") or ()), prompt.get("prompt")), str)
        options, salt = prompt.get("mm_processor_kwargs"), prompt.get("cache_salt")
        return self._build(parts, options, salt, add_special_tokens=begins_with_text)

    def _build(self, parts: Sequence[Part], options: Any, salt: Any, *, add_special_tokens: bool) -> Prompt:
        if salt is not None and not isinstance(salt, str):
            raise InvalidRequest(f"cache_salt must be a string, not {type(salt).__name__}.")
        root_key = digest(self._model_key, (salt or "").encode(errors="surrogatepass"))
        pieces = self._load(parts, options_by_reader(self._readers, options), root_key)
        prompt = lay_out(root_key, self._tokenise(pieces, add_special_tokens))
        if not len(prompt):
            raise InvalidRequest("The prompt is empty.")
        self._check_length(len(prompt))
        return prompt

    def _load(self, parts: Sequence[Part], options: Mapping[Any, Layers], root_key: bytes) -> list[Piece]:
        """Every item is judged by its header before any is decoded."""
        num_tokens = sum(len(part) for part in parts if isinstance(part, np.ndarray))
        num_tokens += sum(len(part) for part in parts if isinstance(part, str)) // self._tokenizer.max_token_length
        self._check_length(num_tokens, "at least ")
        items = [part for part in parts if isinstance(part, Item)]
        for modality, count in Counter(item.reader.name for item in items if item.reader).items():
            if count > (limit := self._item_limits.get(modality, MAX_ITEMS)):
                raise InvalidRequest(f"The prompt has {count} {modality}s, and limit_mm_per_prompt allows {limit}.")
        pieces: list[Piece] = []
        with ExitStack() as files:
            opened = []
            for item in items:
                layers = [*self._default_options.get(item.reader, ()), *options.get(item.reader, ()), item.options]
                check_wanted()
                with Naming(item.name):
                    opened.append(self._loader.open(self._named.resolve(item, root_key), layers, root_key, files))
                num_tokens += opened[-1].num_rows
                self._check_length(num_tokens, "at least ")
            opened.reverse()  # each is let go of once it is decoded
            for part in parts:
                if isinstance(part, Item):
                    with Naming(part.name), nullcontext() if opened[-1].is_decoded else self._decoders:
                        check_wanted()
                        pieces += opened.pop().decode()
                else:
                    pieces.append(part)
        return pieces

    def _tokenise(self, pieces: Sequence[Piece], add_special_tokens: bool) -> list[np.ndarray | Inlay]:
        opening, closing = self._tokenizer.special_edges if add_special_tokens else ([], [])
        runs: list[Any] = []
        for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if is_text:
                text = "".join(map(str, group))
                runs.append(np.array(self._tokenizer.encode(text, begins_prompt=not runs), np.int32))
            else:
                runs += group
        return [np.array(opening, np.int32), *runs, np.array(closing, np.int32)]

    def _check_length(self, num_tokens: int, qualifier: str = "") -> None:
        if num_tokens >= self._max_model_len:
            raise InvalidRequest(
                f"The prompt is too long: it has {qualifier}{num_tokens} tokens, and max_model_len is "
                f"{self._max_model_len}, the output included."
            )
