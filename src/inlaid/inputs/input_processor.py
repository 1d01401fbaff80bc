"""The input processor builds a validated `Prompt` from what a caller sent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from inlaid.config import Access, EngineConfig
from inlaid.core.capacity import Capacity
from inlaid.core.prompt import Prompt, digest
from inlaid.core.prompt_builder import CrossAttentionPlaceholder, Piece, PlaceholderRange, assemble_prompt
from inlaid.core.record import RequestRecord
from inlaid.core.report import warn
from inlaid.disagg.messages import EncodedItem, Split, open_items, open_state
from inlaid.disaggregated_params import CONTEXT_ONLY, GENERATION_ONLY, DisaggregatedParams
from inlaid.errors import InvalidRequest, check_mapping
from inlaid.formats.probe import TemplateProbe
from inlaid.host.budget import shared_budget
from inlaid.inputs.chat import ChatTemplate
from inlaid.inputs.data import ChatInput, InputContext, RequestInput
from inlaid.inputs.handoff import (
    check_has_handles,
    check_same_adapter,
    check_same_prompt,
    common_root_key,
    validate_handoff,
    with_handles,
    with_missing_media,
)
from inlaid.inputs.item_loader import ItemLoader
from inlaid.inputs.items import Item
from inlaid.inputs.limits import RequestLimits
from inlaid.inputs.mm_data import merge_encoder_prompt
from inlaid.inputs.pages import PageCounts, with_pages
from inlaid.inputs.prompt_parser import PROMPT_KEYS, Part, PromptParser
from inlaid.inputs.span_details import span_details
from inlaid.inputs.text_work import TextWork, measure_chat, measure_prompt
from inlaid.inputs.tokenizer import PromptTokenizer
from inlaid.kernels.cpu import resize
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.identity import identify
from inlaid.models.processing import MultiModalProcessor


class InputProcessor:
    """The input processor parses a prompt or a chat, loads its items and tokenises its text. It is thread-safe."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        mm_processors: Mapping[str, MultiModalProcessor],
        config: EngineConfig,
        capacity: Capacity,
        dtype: torch.dtype,
        access: Access,
    ) -> None:
        self._model_key = checkpoint.key
        self._config = config
        self._limits = RequestLimits(config, capacity)
        self.identity = identify(checkpoint, config, dtype, capacity.block_size)
        start_token_ids = [processor.start_token for processor in mm_processors.values()]
        self._start_token_id = next((token_id for token_id in start_token_ids if token_id is not None), None)
        self._adds_special_tokens_to_chats = any(
            processor.adds_special_tokens_to_chats for processor in mm_processors.values()
        )
        hidden_size = checkpoint.config.get_text_config().hidden_size
        self._budget = shared_budget(config.request_memory_gb)
        self._loader = ItemLoader(mm_processors, config, self._limits, hidden_size, dtype, access, self._budget)
        self._prompt_parser = PromptParser(checkpoint, mm_processors, self._loader.read_prompt_embeds)
        placeholders = [processor.placeholder for processor in mm_processors.values() if processor.placeholder]
        self._tokenizer = PromptTokenizer(checkpoint.tokenizer, placeholders)
        self._text_work = TextWork(self._tokenizer, self._limits)
        self._access = access
        self._chat_template = self.make_chat_template(TemplateProbe(checkpoint.tokenizer, checkpoint.chat_template))
        if mm_processors:
            resize.library()  # No request should wait for the compiler.

    def make_chat_template(self, probe: TemplateProbe, kind: type[ChatTemplate] = ChatTemplate) -> ChatTemplate:
        """Return a template for `from_chat`, which may be another than the model's own."""
        return kind(probe, self._tokenizer, self._prompt_parser, self._access)

    def process(self, request_input: RequestInput, context: InputContext) -> Prompt:
        """Build a request's prompt. This blocks, so it runs on an input thread."""
        context.disagg_request_id = getattr(request_input.handoff, "disagg_request_id", None)
        if isinstance(request_input, ChatInput):
            return self.from_chat(**vars(request_input), context=context)
        return self.from_prompt(request_input.prompt, request_input.handoff, context)

    def from_chat(
        self,
        messages: Any,
        *,
        mm_processor_kwargs: Any = None,
        chat_template_kwargs: Any = None,
        tools: Any = None,
        cache_salt: Any = None,
        handoff: Any = None,
        context: InputContext | None = None,
        chat_template: ChatTemplate | None = None,
        add_special_tokens: bool = False,
    ) -> Prompt:
        """Build the prompt for a conversation. The messages may be empty if a prefill worker's hand-off has it."""
        context = context or self._ended_context()
        handoff = validate_handoff(handoff, self._config)
        if handoff.request_type == GENERATION_ONLY and messages == []:
            return self._resumed_prompt(handoff, cache_salt, context)
        measure = partial(measure_chat, messages, tools, chat_template_kwargs)
        template = chat_template or self._chat_template
        render = partial(template.render, messages, tools, chat_template_kwargs, context=context)
        parts = self._text_work.parse(measure, render, context)
        handles = open_items(self.identity, handoff)

        def lay_out(page_counts: PageCounts) -> Sequence[Part]:
            return self._text_work.parse(measure, partial(render, page_counts), context)

        return self._build(
            parts,
            lay_out,
            mm_processor_kwargs,
            cache_salt,
            handoff,
            handles,
            context,
            add_special_tokens=add_special_tokens or self._adds_special_tokens_to_chats,
        )

    def from_prompt(self, prompt: Any, handoff: Any = None, context: InputContext | None = None) -> Prompt:
        """Build the prompt for a string, or for a dict in any of the forms that `PromptParser` reads."""
        context = context or self._ended_context()
        if not isinstance(prompt, str | Mapping):
            raise InvalidRequest(f"A prompt must be a string or a dict, not {type(prompt).__name__}.")
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        prompt = check_mapping("The prompt", merge_encoder_prompt(prompt), PROMPT_KEYS)
        given_keys = {key for key, value in prompt.items() if value is not None}
        cache_salt = prompt.get("cache_salt")
        handoff = validate_handoff(handoff, self._config)
        if handoff.request_type == GENERATION_ONLY and given_keys <= {"prompt_token_ids", "cache_salt"}:
            resumed = self._resumed_prompt(handoff, cache_salt, context)
            if not np.array_equal(prompt.get("prompt_token_ids", resumed.token_ids), resumed.token_ids):
                raise InvalidRequest("prompt_token_ids aren't those of the request that this hand-off came from.")
            return resumed
        handles = open_items(self.identity, handoff)
        parse = partial(self._prompt_parser.parse, with_missing_media(prompt, handles))
        parts = self._text_work.parse(partial(measure_prompt, prompt), parse, context)
        context.prompt_text = prompt.get("prompt")
        begins_with_text = self._begins_with_text(prompt, parts)
        mm_processor_kwargs = prompt.get("mm_processor_kwargs")
        lay_out = partial(self._prompt_parser.repeat_documents, parts)
        return self._build(
            parts,
            lay_out,
            mm_processor_kwargs,
            cache_salt,
            handoff,
            handles,
            context,
            add_special_tokens=begins_with_text,
        )

    def token_ids(self, text: str) -> np.ndarray:
        """Tokenise a text with its special tokens, and leave any placeholders as they are."""
        context = self._ended_context()
        self._text_work.count_min_tokens([text], context)
        runs = self._tokenise([text], context, add_special_tokens=True)
        return np.concatenate([np.asarray(run) for run in runs])

    def _ended_context(self) -> InputContext:
        """Return a context for a direct call. Its work is budgeted, but no request will hold the prompt's memory."""
        context = InputContext(self._budget, 0, RequestRecord())
        context.close()
        return context

    def _begins_with_text(self, prompt: Mapping[str, Any], parts: Sequence[Part]) -> bool:
        """Return whether the prompt begins with text, in which case it gets the model's special tokens."""
        given_parts = prompt.get("parts") or [prompt.get("prompt")]
        if self._start_token_id is None:
            return isinstance(given_parts[0], str)
        # The start token goes after any leading items, so what counts is the first part that follows them.
        first_part = next((part for part in parts if not (isinstance(part, Item) and part.processor)), "")
        return isinstance(first_part, str)

    def _root_key(self, cache_salt: Any, handoff_root_keys: Sequence[bytes]) -> bytes:
        """Return the key that the prompt's hashes start from. A hand-off for another `cache_salt` is refused."""
        if cache_salt is not None and not isinstance(cache_salt, str):
            raise InvalidRequest(f"cache_salt must be a string, not {type(cache_salt).__name__}.")
        root_key = digest(self._model_key, (cache_salt or "").encode(errors="surrogatepass"))
        return common_root_key(root_key, bool(cache_salt), handoff_root_keys)

    def _resumed_prompt(self, handoff: DisaggregatedParams, cache_salt: Any, context: InputContext) -> Prompt:
        """Return the prompt in a prefill worker's hand-off, and repeat its report. Check its salt and its length."""
        prompt = open_state(self.identity, handoff)
        self._root_key(cache_salt, [prompt.root_key])
        check_same_adapter(prompt.adapter_key, context.adapter.key if context.adapter else b"")
        self._limits.check_length(len(prompt))
        context.span_details = list(prompt.split.span_details)
        context.draft_tokens = handoff.draft_tokens or ()
        for sentence in prompt.split.warnings:
            warn(sentence)
        return prompt

    def _build(
        self,
        parts: Sequence[Part],
        lay_out: Callable[[PageCounts], Sequence[Part]],
        mm_processor_kwargs: Any,
        cache_salt: Any,
        handoff: DisaggregatedParams,
        handles: Sequence[EncodedItem],
        context: InputContext,
        *,
        add_special_tokens: bool,
    ) -> Prompt:
        """Load the items, tokenise the text, and assemble the prompt with its role in a split, if it has one."""
        resumed = None
        if handoff.request_type == GENERATION_ONLY:
            resumed = self._resumed_prompt(handoff, cache_salt, context)
        root_key = resumed.root_key if resumed else self._root_key(cache_salt, [handle.root_key for handle in handles])
        media_key = context.adapter.media_key if context.adapter else b""
        for handle in handles:
            check_same_adapter(handle.adapter_key, media_key)
        if handles:
            parts = with_handles(parts, handles)
        if not resumed:
            check_has_handles(parts, self._config.role)

        num_text_tokens = self._text_work.count_min_tokens(parts, context)
        loaded_by_part = self._loader.load(parts, num_text_tokens, mm_processor_kwargs, root_key, context)
        parts, loaded = with_pages(parts, loaded_by_part, lay_out)
        pieces = [piece for loaded_part in loaded for piece in loaded_part.pieces]
        runs = self._tokenise(pieces, context, add_special_tokens)
        self._prompt_parser.check_in_vocabulary(run for run in runs if isinstance(run, np.ndarray))
        prompt = assemble_prompt(root_key, runs)
        if context.adapter:
            prompt = context.adapter.apply_to(prompt)
        if not len(prompt):
            raise InvalidRequest("The prompt is empty.")
        self._limits.check_length(len(prompt))
        if not resumed:
            context.span_details = span_details(parts, loaded)
            context.text_layers = [part.report.text_layer for part in loaded if part.report.text_layer]

        # The rest is for split serving. An ordinary prompt is returned as it is.
        if resumed:
            check_same_prompt(prompt, resumed)
            return resumed
        if self._config.role == "encoder":
            items = [
                EncodedItem(
                    part.processor.name,
                    root_key,
                    loaded_part.pieces,
                    loaded_part.report,
                    loaded_part.is_later_page,
                    media_key,
                )
                for part, loaded_part in zip(parts, loaded, strict=True)
                if isinstance(part, Item) and part.processor and part.needs_tower
            ]
            return replace(prompt, split=Split(items=items))
        if handoff.request_type == CONTEXT_ONLY:
            return replace(prompt, split=Split(hands_off=True))
        return prompt

    def _tokenise(
        self, pieces: Sequence[Piece], context: InputContext, add_special_tokens: bool
    ) -> list[np.ndarray | PlaceholderRange | CrossAttentionPlaceholder]:
        """Replace each run of adjacent text pieces with its token ids."""
        runs: list[Any] = []
        for is_text, group in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if is_text:
                runs.append(self._text_work.encode("".join(map(str, group)), context, begins_prompt=not runs))
            else:
                runs.extend(group)
        if not add_special_tokens:
            return runs
        if self._start_token_id is not None:
            return _with_start_token(runs, self._start_token_id)
        opening, closing = self._tokenizer.special_edges
        return [np.array(opening, np.int32), *runs, np.array(closing, np.int32)]


def _with_start_token(runs: list[Any], token_id: int) -> list[Any]:
    """Insert the start token, unless the caller has written it.

    The token goes after the leading cross-attention inputs, so that it attends to them.
    """
    if any(token_id in run for run in runs if isinstance(run, np.ndarray)):
        return runs
    position = len(runs)
    for index, run in enumerate(runs):
        if isinstance(run, PlaceholderRange) or (isinstance(run, np.ndarray) and len(run)):
            position = index
            break
    return [*runs[:position], np.array([token_id], np.int32), *runs[position:]]
