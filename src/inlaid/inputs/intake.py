"""Builds a validated `Prompt` from what a caller sent. Safe to call from several threads."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from inlaid.cancellation import check_wanted
from inlaid.config import MAX_ITEMS, Access, Capacity, EngineConfig
from inlaid.disagg.messages import EncodedItem, Identity, Split, open_items, open_state
from inlaid.disaggregated_params import CONTEXT_ONLY, GENERATION_ONLY, DisaggregatedParams
from inlaid.errors import InvalidRequest, Naming, check_mapping
from inlaid.inputs.chat import ChatTemplate
from inlaid.inputs.forms import PROMPT_KEYS, Forms, Part
from inlaid.inputs.handles import check_has_handles, check_same_prompt, common_root, with_handles, with_stand_ins
from inlaid.inputs.items import Item, ItemLoader
from inlaid.inputs.named import NamedItems
from inlaid.inputs.tokenizer import PromptTokenizer
from inlaid.layout import Attended, Inlay, Piece, count_rows, lay_out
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
        self._readers, self._capacity, self._config = readers, capacity, config
        self.identity = Identity(
            checkpoint.name, checkpoint.key, str(dtype).removeprefix("torch."), capacity.page_size,
            config.kv_cache_dtype, config.deterministic, config.quantization if config.deterministic else None,
        )  # fmt: skip
        self._start_token = next((each.start_token for each in readers.values() if each.start_token is not None), None)
        self._decoders = threading.Semaphore(NUM_DECODERS)
        self._default_options = options_by_reader(readers, config.mm_processor_kwargs)
        hidden_size = checkpoint.config.get_text_config().hidden_size
        self._loader = ItemLoader(config, capacity, hidden_size, dtype, access)
        self._named, self._item_limits = NamedItems(access), config.limit_mm_per_prompt or {}
        self._forms = Forms(checkpoint, readers, self._loader.rows)
        self._tokenizer = PromptTokenizer(
            checkpoint.tokenizer, [each.placeholder for each in readers.values() if each.placeholder]
        )
        self._chat = ChatTemplate(checkpoint, self._tokenizer, self._forms, access)

    def from_chat(
        self,
        messages: Any,
        *,
        mm_processor_kwargs: Any = None,
        chat_template_kwargs: Any = None,
        tools: Any = None,
        cache_salt: Any = None,
        handoff: Any = None,
    ) -> Prompt:
        if (handoff := self._checked(handoff)).request_type == GENERATION_ONLY and messages == []:
            return self._resumed(handoff, cache_salt)
        parts, encoded = self._chat.render(messages, tools, chat_template_kwargs), open_items(self.identity, handoff)
        return self._build(parts, mm_processor_kwargs, cache_salt, handoff, encoded, add_special_tokens=False)

    def from_prompt(self, prompt: Any, handoff: Any = None) -> Prompt:
        if not isinstance(prompt, str | Mapping):
            raise InvalidRequest(f"A prompt must be a string or a dict, not {type(prompt).__name__}.")
        prompt = check_mapping("The prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt, PROMPT_KEYS)
        is_bare = {key for key, value in prompt.items() if value is not None} <= {"prompt_token_ids", "cache_salt"}
        if (handoff := self._checked(handoff)).request_type == GENERATION_ONLY and is_bare:
            resumed = self._resumed(handoff, prompt.get("cache_salt"))
            if not np.array_equal(prompt.get("prompt_token_ids", resumed.token_ids), resumed.token_ids):
                raise InvalidRequest("prompt_token_ids aren't those of the request that this hand-off came from.")
            return resumed
        encoded = open_items(self.identity, handoff)
        parts = self._forms.parts_of(with_stand_ins(prompt, encoded))
        given = prompt.get("parts") or [prompt.get("prompt")]
        if self._start_token is not None:  # it goes behind any leading items
            given = [part for part in parts if not (isinstance(part, Item) and part.reader)][:1] or [""]
        begins_with_text = isinstance(given[0], str)
        options, salt = prompt.get("mm_processor_kwargs"), prompt.get("cache_salt")
        return self._build(parts, options, salt, handoff, encoded, add_special_tokens=begins_with_text)

    def token_ids(self, text: str) -> np.ndarray:
        """With any placeholders left as they are."""
        return np.concatenate([np.asarray(run) for run in self._tokenise([text], add_special_tokens=True)])

    def _checked(self, handoff: Any) -> DisaggregatedParams:
        if handoff is None:
            return DisaggregatedParams()
        if not isinstance(handoff, DisaggregatedParams):
            raise InvalidRequest(f"disaggregated_params must be a DisaggregatedParams, not {type(handoff).__name__}.")
        handoff = replace(handoff)  # its fields may have been set since it was checked
        if self._config.role == "encoder" and (handoff.holds_a_lease or handoff.request_type == GENERATION_ONLY):
            raise InvalidRequest("An encoder is the first worker of a split, and takes no hand-off.")
        if (handoff.opaque_state or handoff.first_gen_tokens) and handoff.request_type != GENERATION_ONLY:
            raise InvalidRequest(f"This hand-off has been prefilled, so its request_type must be {GENERATION_ONLY}.")
        if handoff.request_type in (CONTEXT_ONLY, GENERATION_ONLY) and self._config.tensor_parallel_size > 1:
            raise InvalidRequest(f"A tensor-parallel worker can't hand pages over, as {handoff.request_type} needs.")
        return handoff

    def _root_key(self, salt: Any, others: Sequence[bytes]) -> bytes:
        if salt is not None and not isinstance(salt, str):
            raise InvalidRequest(f"cache_salt must be a string, not {type(salt).__name__}.")
        return common_root(digest(self._model_key, (salt or "").encode(errors="surrogatepass")), bool(salt), others)

    def _resumed(self, handoff: DisaggregatedParams, salt: Any) -> Prompt:
        prompt = open_state(self.identity, handoff)
        self._root_key(salt, [prompt.root_key])
        self._check_length(len(prompt))
        return prompt

    def _build(
        self,
        parts: Sequence[Part],
        options: Any,
        salt: Any,
        handoff: DisaggregatedParams,
        encoded: Sequence[EncodedItem],
        *,
        add_special_tokens: bool,
    ) -> Prompt:
        resumed = self._resumed(handoff, salt) if handoff.request_type == GENERATION_ONLY else None
        root_key = resumed.root_key if resumed else self._root_key(salt, [item.root_key for item in encoded])
        parts = with_handles(parts, encoded) if encoded else parts
        check_has_handles(() if resumed else parts, self._config.role)
        by_part = self._load(parts, options_by_reader(self._readers, options), root_key)
        prompt = lay_out(root_key, self._tokenise([piece for own in by_part for piece in own], add_special_tokens))
        if not len(prompt):
            raise InvalidRequest("The prompt is empty.")
        self._check_length(len(prompt))
        if resumed:
            check_same_prompt(prompt, resumed)
            return resumed
        if self._config.role == "encoder":
            items = [
                EncodedItem(part.reader.name, root_key, own)
                for part, own in zip(parts, by_part, strict=True)
                if isinstance(part, Item) and part.reader and part.needs_tower
            ]
            return replace(prompt, split=Split(items=items))
        return replace(prompt, split=Split(hands_off=True)) if handoff.request_type == CONTEXT_ONLY else prompt

    def _load(self, parts: Sequence[Part], options: Mapping[Any, Layers], root_key: bytes) -> list[Sequence[Piece]]:
        """Each part's pieces. Every item is judged by its header before any is decoded."""
        num_tokens = sum(len(part) for part in parts if isinstance(part, np.ndarray))
        num_tokens += sum(len(part) for part in parts if isinstance(part, str)) // self._tokenizer.max_token_length
        self._check_length(num_tokens, "at least ")
        items = [part for part in parts if isinstance(part, Item)]
        for modality, count in Counter(item.reader.name for item in items if item.reader).items():
            if count > (limit := self._item_limits.get(modality, MAX_ITEMS)):
                raise InvalidRequest(f"The prompt has {count} {modality}s, and limit_mm_per_prompt allows {limit}.")
        for name, reader in self._readers.items():
            if reader.is_required and (count := sum(item.reader is reader for item in items)) != 1:
                raise InvalidRequest(f"This model needs exactly one {name} item in a prompt, and this has {count}.")
        pieces: list[Sequence[Piece]] = []
        num_pages = 0

        def count_in(item: Item, num_rows: int) -> None:
            nonlocal num_tokens, num_pages
            if item.reader and item.reader.most_attended_rows:
                num_pages += self._capacity.count_cross_pages(num_rows)
                if num_pages >= self._capacity.num_pages:
                    raise InvalidRequest("The prompt's media need more than the whole KV cache (kv_cache_tokens).")
            else:
                num_tokens += num_rows
                self._check_length(num_tokens, "at least ")

        with ExitStack() as files:
            opened = []
            for item in items:
                layers = [*self._default_options.get(item.reader, ()), *options.get(item.reader, ()), item.options]
                check_wanted()
                with Naming(item.name):
                    opened.append(self._loader.open(self._named.resolve(item, root_key), layers, root_key, files))
                count_in(item, opened[-1].num_rows)
            opened.reverse()  # each is let go of once it is decoded
            for part in parts:
                if isinstance(part, Item):
                    num_counted = opened[-1].num_rows
                    with Naming(part.name), nullcontext() if opened[-1].is_decoded else self._decoders:
                        check_wanted()
                        pieces.append(own := opened.pop().decode())
                    count_in(part, max(0, count_rows(own) - num_counted))  # sound's length is known only now
                else:
                    pieces.append([part])
        return pieces

    def _tokenise(self, pieces: Sequence[Piece], add_special_tokens: bool) -> list[np.ndarray | Inlay | Attended]:
        runs: list[Any] = []
        for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if is_text:
                text = "".join(map(str, group))
                runs.append(np.array(self._tokenizer.encode(text, begins_prompt=not runs), np.int32))
            else:
                runs += group
        if not add_special_tokens:
            return runs
        if self._start_token is not None:
            return _with_start(runs, self._start_token)
        opening, closing = self._tokenizer.special_edges
        return [np.array(opening, np.int32), *runs, np.array(closing, np.int32)]

    def _check_length(self, num_tokens: int, qualifier: str = "") -> None:
        if num_tokens >= self._max_model_len:
            raise InvalidRequest(
                f"The prompt is too long: it has {qualifier}{num_tokens} tokens, and max_model_len is "
                f"{self._max_model_len}, the output included."
            )


def _with_start(runs: list[Any], token_id: int) -> list[Any]:
    """Unless the caller has placed it, it goes behind the leading items, which it then sees."""
    if any(token_id in run for run in runs if isinstance(run, np.ndarray)):
        return runs
    at = next(
        (n for n, run in enumerate(runs) if isinstance(run, Inlay) or (isinstance(run, np.ndarray) and len(run))),
        len(runs),
    )
    return [*runs[:at], np.array([token_id], np.int32), *runs[at:]]
