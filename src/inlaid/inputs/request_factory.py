"""The request factory joins a prompt and its `SamplingParams` into requests that are sure to finish."""

import copy
import logging
import math
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec

from inlaid.core.block_hashes import extend_block_hashes
from inlaid.core.capacity import Capacity
from inlaid.core.engine_request import EngineCoreRequest
from inlaid.core.prompt import Prompt, digest
from inlaid.core.reuse_points import find_reuse_points
from inlaid.core.sampling import Pooling, ResolvedSampling, pack_logit_bias
from inlaid.core.step import RemotePrefill
from inlaid.core.structured_output import MAX_CHARACTERS, grammar_of
from inlaid.core.token_filter import MAX_WORD_TOKENS, TokenFilter
from inlaid.disagg.messages import Answer, Split
from inlaid.errors import ContextOverflow, InvalidRequest, brief
from inlaid.formats.chat_format import ChatFormat
from inlaid.inputs.data import InputContext
from inlaid.inputs.tokenizer import COUNT_LENGTH
from inlaid.models.checkpoint import Checkpoint
from inlaid.sampling_params import GREEDY_BELOW, SamplingParams

MAX_PROMPT_LOGPROBS = 2**24  # entries over the whole prompt

MAX_DRAFT_CHARACTERS_PER_TOKEN = 32

ANSWER_BYTES = 4096  # An answer's objects take this much, in the front end and the engine together.
PROMPT_TOKEN_BYTES = 64  # A token has an id and three positions in arrays, and is a Python int in the output's list.
PYTHON_ENTRY_BYTES = 160  # An entry of a set, a dict or a list of hashes takes up to this much with its object.
MAX_MASK_BYTES = 2**16  # This is a bit for each token of the largest vocabulary.
BAD_WORD_BYTES = 6 * PYTHON_ENTRY_BYTES  # A word has up to three spellings, each with a key and a list.

# generation_config.json may supply these fields of SamplingParams, under these names.
GENERATION_CONFIG_NAMES = {
    "min_tokens": "min_new_tokens",
    "stop": "stop_strings",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
# Inlaid lacks these settings of generation_config.json. Each is listed with the value that turns it off.
UNSUPPORTED_SETTINGS = {"no_repeat_ngram_size": 0, "bad_words_ids": [], "sequence_bias": [], "num_beams": 1}


class RequestFactory:
    """The request factory fills in the checkpoint's sampling defaults, and checks a request against the limits."""

    def __init__(self, checkpoint: Checkpoint, capacity: Capacity) -> None:
        generation_config = checkpoint.generation_defaults
        vocab_size = checkpoint.vocab_size
        added_tokens = checkpoint.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._chat_format = ChatFormat(checkpoint.tokenizer, checkpoint.chat_template)
        # A special token is left out of the output text, so a stop string that spells one must match by its id. So must
        # the tags around the reasoning, where no stop string applies.
        self._stop_ids = {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if token.special and token_id not in self._chat_format.tag_ids
        }
        if reasoning_format := self._chat_format.reasoning_format:
            for tag in (reasoning_format.opening, reasoning_format.closing):
                self._stop_ids[tag.text] = checkpoint.tokenizer.backend_tokenizer.token_to_id(tag.text)
        self._tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._max_draft_characters = MAX_DRAFT_CHARACTERS_PER_TOKEN * capacity.max_model_len
        self._vocab_size = vocab_size
        self._capacity = capacity
        self._defaults: dict[str, Any] = {
            field: generation_config.get(name) for field, name in GENERATION_CONFIG_NAMES.items()
        }
        if generation_config.get("do_sample") is False:
            self._defaults["temperature"] = 0
        unsupported = [name for name, off in UNSUPPORTED_SETTINGS.items() if generation_config.get(name, off) != off]
        if unsupported:
            logging.getLogger("inlaid").warning(
                "generation_config.json sets %s, which Inlaid lacks.", ", ".join(unsupported)
            )
        self._default_max_tokens = generation_config.get("max_new_tokens") or capacity.max_model_len
        # A prompt that stops before Whisper's task token must still be able to go on with it.
        task_ids = generation_config.get("task_to_id", {}).values()
        suppressed_ids = set(generation_config.get("suppress_tokens", ())) - set(task_ids)
        self._suppress_bias = {token_id: -math.inf for token_id in suppressed_ids if 0 <= token_id < vocab_size}
        self._begin_suppress_ids = tuple(
            token_id for token_id in generation_config.get("begin_suppress_tokens", ()) if 0 <= token_id < vocab_size
        )
        self._eos_ids = checkpoint.eos_ids

    def make(
        self,
        prompt: Prompt,
        params: SamplingParams,
        request_ids: Sequence[int],
        name: str,
        spare_seed: int,
        priority: int = 0,
        *,
        allows_reasoning: bool = True,
        pooling: Pooling | None = None,
    ) -> EngineCoreRequest:
        """Make the request for a prompt's `n` answers. They share its blocks through the prefix cache.

        With `allows_reasoning`, a grammar lets the model open its reasoning first, if the prompt leaves that to it.
        With `pooling`, nothing is sampled, and the parameters count only in the limits.
        """
        if not (pooling or self._capacity.can_generate):
            raise InvalidRequest("This model has no output layer, so it can only embed and score.")
        split = prompt.split or Split()
        if not (split.items or split.answers):  # Neither an encoder worker nor a decode worker computes the prompt.
            self._check_spans(prompt)
        allows_reasoning = allows_reasoning or bool(split.answers)  # The prefill worker has chosen the first token.
        sampling = self._resolve_sampling(
            self.with_defaults(params), prompt, is_prefill=split.hands_off, allows_reasoning=allows_reasoning
        )
        seed = spare_seed if params.seed is None else params.seed
        seeds = [int.from_bytes(digest(f"{seed} {index}".encode())[:8], "little") for index in range(params.n)]
        if split.answers and params.seed is None:
            seeds = [answer.seed for answer in split.answers]
        block_hashes = list(split.block_hashes)
        if not split.items:  # An encoder worker has no blocks, and hashing them would only keep its tower waiting.
            extend_block_hashes(block_hashes, prompt, prompt.token_ids, self._capacity.block_size)
        reuse_points = []
        if self._capacity.layout.has_snapshots and not split.answers:
            reuse_points = find_reuse_points(prompt, self._eos_ids, self._capacity.block_size)
        core_request = EngineCoreRequest(
            request_ids=list(request_ids),
            name=name,
            prompt=prompt,
            block_hashes=block_hashes,
            reuse_points=reuse_points,
            draft_texts=[self._encode_prediction(params.prediction)] if params.prediction else [],
            sampling=ResolvedSampling(max_tokens=1, pooling=pooling) if pooling else sampling,
            seeds=seeds,
            task="prefill" if split.hands_off else "generate",
            priority=priority,
            remote_prefills=_remote_prefills(split.answers, params.n, sampling, len(prompt)),
        )
        core_request.check_ranges()
        return core_request

    def within_context(self, params: SamplingParams, prompt: Prompt) -> SamplingParams:
        """Return the parameters with no larger a `max_tokens` than fits beside the prompt."""
        max_length, _ = self._max_length(prompt)
        fitted = copy.copy(params)
        vars(fitted)["max_tokens"] = params.max_tokens and min(params.max_tokens, max(max_length - len(prompt), 1))
        return fitted

    def draft_texts_of(self, context: InputContext) -> list[bytes]:
        """Return the draft texts that came with a request's input: its pages' text, or what a prefill worker had."""
        text_layers = " ".join(context.text_layers)[: self._max_draft_characters]
        texts = [self._encode_draft_text(text_layers), array("i", context.draft_tokens).tobytes()]
        return [text for text in texts if text]

    def _encode_prediction(self, text: str) -> bytes:
        if len(text) > self._max_draft_characters:
            raise InvalidRequest(
                f"prediction has {len(text)} characters, and no answer has more than {self._max_draft_characters}."
            )
        return self._encode_draft_text(text)

    def _encode_draft_text(self, text: str) -> bytes:
        """Return the token ids of a text that drafts are looked up in, as int32."""
        token_ids = array("i")
        # Pieces bound the tokenizer's memory. A word that is cut in two, or a lone surrogate, only costs a draft.
        for start in range(0, len(text), COUNT_LENGTH):
            piece = text[start : start + COUNT_LENGTH].encode(errors="replace").decode()
            token_ids.extend(self._tokenizer.encode_batch_fast([piece], add_special_tokens=False)[0].ids)
        return token_ids.tobytes()

    def _check_spans(self, prompt: Prompt) -> None:
        """Refuse an item whose tokens attend to each other, if no step could hold them all."""
        max_tokens = self._capacity.max_num_batched_tokens
        for span in prompt.spans:
            if span.length > max_tokens and span.media.modality in self._capacity.layout.bidirectional:
                raise InvalidRequest(
                    f"The {span.media.label} at position {span.start} has {span.length} tokens, which this model must "
                    f"compute in one step, and max_num_batched_tokens is {max_tokens}. "
                    "Raise that or, if the model allows, ask for less detail (mm_processor_kwargs)."
                )

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        """Fill in the checkpoint's defaults. The caller's own values have been checked, and may be long lists."""
        defaults = SamplingParams(
            **{name: value for name, value in self._defaults.items() if vars(params)[name] is None}
        )
        merged = copy.copy(params)
        vars(merged).update({name: vars(defaults)[name] for name in self._defaults if vars(params)[name] is None})
        return merged

    def _output_lengths(self, params: SamplingParams, prompt: Prompt, *, is_prefill: bool) -> tuple[int, int]:
        """Return `min_tokens` and `max_tokens`, and refuse an output that doesn't fit."""
        max_length, limit_name = self._max_length(prompt)
        min_tokens = params.min_tokens or 0
        max_output_tokens = max_length - len(prompt)
        max_tokens = params.max_tokens or max(min(max_output_tokens, self._default_max_tokens), min_tokens, 1)
        if self._capacity.max_model_len <= max_tokens <= self._capacity.max_positions:
            # No prompt would fit beside this many, and model cards write the context's length for "no limit".
            max_tokens = max(max_output_tokens, 1)
        if is_prefill:  # It samples only the first token, which `min_tokens` may still keep from being the last.
            max_tokens = 1
        if max_tokens > max_output_tokens:
            option = "max_tokens" if params.max_tokens or is_prefill else "min_tokens"
            raise ContextOverflow(
                f"The prompt is too long: its {len(prompt)} tokens and {option} of {max_tokens} come to more "
                f"than {limit_name}, which is {max_length}.",
                len(prompt) + max_tokens,
                max_length,
            )
        if min_tokens > max_tokens and not is_prefill:  # The decode worker judges the whole output's length.
            raise InvalidRequest(f"min_tokens ({min_tokens}) is more than max_tokens ({max_tokens}).")
        return min_tokens, max_tokens

    def _resolve_sampling(
        self, params: SamplingParams, prompt: Prompt, *, is_prefill: bool, allows_reasoning: bool
    ) -> ResolvedSampling:
        """Return the engine's form of the parameters, in which nothing is unset."""
        self._check_vocabulary(params, len(prompt))
        min_tokens, max_tokens = self._output_lengths(params, prompt, is_prefill=is_prefill)
        temperature = 1.0 if params.temperature is None else params.temperature
        top_k = params.top_k or 0
        has_constraint = params.stop or params.structured_outputs
        reasoning = self._chat_format.reasoning_after(prompt.token_ids) if has_constraint else None
        if reasoning and not allows_reasoning:
            reasoning = msgspec.structs.replace(reasoning, is_expected=False)
        stop_ids = [self._stop_ids[text] for text in params.stop or () if text in self._stop_ids]
        stop_ids += params.stop_token_ids or ()
        eos_ids = () if params.ignore_eos else self._eos_ids
        suppress_bias = {} if params.structured_outputs else self._suppress_bias
        logit_bias = {**suppress_bias, **(params.logit_bias or {})}
        return ResolvedSampling(
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            temperature=0.0 if temperature < GREEDY_BELOW or top_k == 1 else temperature,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
            stop=tuple(params.stop or ()),
            end_token_ids=frozenset(stop_ids).union(eos_ids),
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            logit_bias=pack_logit_bias(logit_bias),
            never_first=() if params.structured_outputs else self._begin_suppress_ids,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            skip_special_tokens=params.skip_special_tokens,
            tag_ids=self._chat_format.tag_ids,
            reasoning=reasoning,
            grammar=grammar_of(params.structured_outputs, reasoning) if params.structured_outputs else "",
            token_filter=self._token_filter(params),
            eos_ids=frozenset(self._eos_ids),
            include_stop=params.include_stop_str_in_output,
            detokenize=params.detokenize,
        )

    def _token_filter(self, params: SamplingParams) -> TokenFilter | None:
        if not (params.bad_words or params.allowed_token_ids):
            return None
        # A word has other tokens after a space than at the start of a line.
        bare_words = [word.lstrip() for word in params.bad_words or () if not word.isspace()]
        spellings = sorted({*(params.bad_words or ()), *bare_words, *(f" {word}" for word in bare_words)})
        try:
            encodings = self._tokenizer.encode_batch_fast(spellings, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InvalidRequest("bad_words must be valid Unicode, with no lone surrogate.") from None
        for spelling, encoding in zip(spellings, encodings, strict=True):
            if not 0 < len(encoding) <= MAX_WORD_TOKENS:
                raise InvalidRequest(
                    f"Each of bad_words must have 1 to {MAX_WORD_TOKENS} tokens, and {brief(spelling)} has "
                    f"{len(encoding)}."
                )
        return TokenFilter.of(params.allowed_token_ids, [encoding.ids for encoding in encodings], self._vocab_size)

    def _max_length(self, prompt: Prompt) -> tuple[int, str]:
        """Return the limit on the prompt and its output together, and that limit's name for an error message."""
        capacity = self._capacity
        num_embeds_by_key = {cross_input.media.key: cross_input.media.num_embeds for cross_input in prompt.cross_inputs}
        num_item_blocks = sum(map(capacity.layout.count_item_blocks, num_embeds_by_key.values()))
        if num_item_blocks:
            max_length = capacity.longest_sequence(capacity.num_blocks - num_item_blocks)
            if max_length < capacity.max_model_len:
                return max_length, "the room beside its media in the KV cache (kv_cache_tokens)"
        return capacity.max_model_len, "max_model_len"

    def _check_vocabulary(self, params: SamplingParams, num_prompt_tokens: int) -> None:
        """Refuse token ids outside the vocabulary, and more log-probabilities than can be returned."""
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            token_id = max(getattr(params, name) or [0])
            if token_id >= self._vocab_size:
                raise InvalidRequest(f"Token id {token_id} in {name} is outside the vocabulary of {self._vocab_size}.")
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if count > self._vocab_size:
                raise InvalidRequest(f"{name} is {count}, but the vocabulary has only {self._vocab_size} tokens.")
        if (params.prompt_logprobs or 0) * num_prompt_tokens > MAX_PROMPT_LOGPROBS:
            raise InvalidRequest(
                f"prompt_logprobs of {params.prompt_logprobs} for {num_prompt_tokens} tokens "
                f"is more than the limit of {MAX_PROMPT_LOGPROBS} entries."
            )


def count_sequence_bytes(num_prompt_tokens: int, params: SamplingParams, block_size: int) -> int:
    """Return a bound on the host memory that a request takes while it waits in the engine, apart from its media.

    A small body can make it large: each of `n` answers has its own copy of the prompt, and each prompt of a list has
    its own copy of the parameters.
    """
    num_blocks = num_prompt_tokens // block_size + 1
    answer_bytes = ANSWER_BYTES + 5 * num_prompt_tokens + 8 * num_blocks
    num_bytes = params.n * answer_bytes + PROMPT_TOKEN_BYTES * num_prompt_tokens + PYTHON_ENTRY_BYTES * num_blocks
    num_bytes += PYTHON_ENTRY_BYTES * (len(params.stop_token_ids or ()) + len(params.logit_bias or ()))
    num_bytes += 4 * sum(map(len, params.stop or ())) + 8 * len(params.prediction or "")
    if params.bad_words or params.allowed_token_ids:
        num_bytes += MAX_MASK_BYTES + 8 * len(params.allowed_token_ids or ())
        num_bytes += sum(BAD_WORD_BYTES + 48 * len(word) for word in params.bad_words or ())
    return num_bytes + (MAX_CHARACTERS if params.structured_outputs else 0)


def _remote_prefills(
    answers: Sequence[Answer], n: int, sampling: ResolvedSampling, num_prompt_tokens: int
) -> list[RemotePrefill]:
    """Return what a prefill worker computed for each answer, with only the log-probabilities that are asked for."""
    if answers and len(answers) != n:
        raise InvalidRequest(f"n is {n}, but the request was prefilled with {len(answers)}.")
    remote_prefills = []
    for index, (_, remote_prefill) in enumerate(answers):
        first = remote_prefill.first
        scores = _requested_scores("logprobs", sampling.logprobs, first.scores, 1)
        prompt_logprobs = sampling.prompt_logprobs if index == 0 else None
        prompt_scores = _requested_scores(
            "prompt_logprobs", prompt_logprobs, first.prompt_scores, num_prompt_tokens - 1
        )
        first = first._replace(scores=scores, prompt_scores=prompt_scores)
        remote_prefills.append(remote_prefill._replace(first=first))
    return remote_prefills


def _requested_scores(option: str, num_logprobs: int | None, scores: Sequence[Any], num_tokens: int) -> Sequence[Any]:
    """Return a prefill worker's scores if `option` asks for them. They must have been made with the same value."""
    if num_logprobs is None:
        return ()
    if [len(token_scores.token_ids) for token_scores in scores] != [num_logprobs + 1] * num_tokens:
        raise InvalidRequest(f"{option} is {num_logprobs}, so the request must have been prefilled with that too.")
    return scores
