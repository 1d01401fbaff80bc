"""The sampler never waits for the device, because each request's token history is kept there, in its request slot."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inlaid.core.sampling import LOGIT_BIAS_ENTRY
from inlaid.core.speculation import MAX_STEP_DRAFTS
from inlaid.core.step import Chunk, NewRequestData
from inlaid.kernels.backend import cdiv, stage, to_device, uses_triton
from inlaid.kernels.sampling.bitmask import apply_bitmasks
from inlaid.kernels.sampling.penalties import ENDS_OUTPUT, GENERATED_ONCE, IN_PROMPT, SETTINGS, adjust_logits
from inlaid.kernels.sampling.sample import sample_tokens, splitmix64
from inlaid.kernels.sampling.top_k_top_p import search_score_thresholds, set_score_thresholds
from inlaid.layers.cuda_graph import GraphPool, Replay
from inlaid.runner.logprobs import SLICE_ROWS

# A request's settings are the columns of `SETTINGS`, and then top_k, top_p, min_p and the threshold that they give.
HOLD_END = SETTINGS.index("hold_end")
HAS_HISTORY = SETTINGS.index("has_history")
TOP_K = len(SETTINGS)
SCORE_THRESHOLD = TOP_K + 3
NUM_SETTINGS = SCORE_THRESHOLD + 1
WORDS_PER_SAMPLE = 8  # A sample's request slot, noise key and settings fit in eight int64 words.

MAX_GRAPH_SAMPLES = 4
MAX_GRAPH_TOP_K = 64
MAX_UNSLICED_TOP_K = 1024
# A search takes about as long for a whole batch as for one sample, and a sort is faster for only a few.
MIN_SEARCHED_SAMPLES = 8


class SampleMasks(NamedTuple):
    """These masks say which tokens some of a step's samples may take."""

    pairs: np.ndarray  # [masked samples, 2]: a sample's index, and its row of `bitmasks`
    bitmasks: np.ndarray  # int32 [masks, vocabulary / 32]

    @classmethod
    def of(cls, masks: Mapping[int, np.ndarray], vocab_size: int) -> "SampleMasks":
        """Pack masks that are given by sample index. Samples that have the same array share a row."""
        distinct = {id(mask): mask for mask in masks.values()}
        row_by_id = {mask_id: row for row, mask_id in enumerate(distinct)}
        pairs = np.array([(index, row_by_id[id(mask)]) for index, mask in masks.items()])
        num_words = cdiv(vocab_size, 32)  # A grammar's masks also cover the tokenizer's ids that lie past the model's.
        return cls(pairs, np.stack([mask[:num_words] for mask in distinct.values()]))


class Sampler:
    """The sampler turns logits into scores, by bias, penalties and temperature, and picks one token from each row.

    A "sample" is one such row. It is "truncated" if top-k, top-p or min-p applies to it.
    """

    def __init__(self, max_num_seqs: int, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._device = device
        # Each of a step's drafts borrows one of the request slots from here on, for the sample that follows it.
        self._first_draft_slot = max_num_seqs
        num_slots = max_num_seqs + MAX_STEP_DRAFTS

        # These are on the device, indexed by request slot.
        self.last_token_ids = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self._history = torch.empty((num_slots, vocab_size), dtype=torch.int32, device=device)
        self._logit_bias = torch.empty((num_slots, vocab_size), dtype=torch.float32, device=device)

        # These are on the host, indexed by request slot.
        self._settings = np.zeros((num_slots, NUM_SETTINGS), np.float32)
        self._seeds = np.zeros(num_slots, np.uint64)
        self._min_lengths = np.zeros(num_slots, np.int64)  # The prompt's length plus min_tokens.
        self._is_random = np.zeros(num_slots, bool)
        self._is_truncated = np.zeros(num_slots, bool)

        self._inputs = torch.zeros(WORDS_PER_SAMPLE * _aligned(num_slots), dtype=torch.int64, device=device)
        self._history_increments = torch.full_like(self.last_token_ids, GENERATED_ONCE)
        self._replays: dict[tuple[int, bool], Replay] = {}  # By the number of samples, and whether they are truncated.

    def add_request(self, new_request: NewRequestData) -> None:
        """Set up a request slot with its request's settings, token history and logit bias."""
        request_slot, prompt, sampling, output_ids = new_request
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        has_history = penalties != (1, 0, 0) or sampling.min_tokens > 0
        truncation = sampling.top_k or self._vocab_size, sampling.top_p, sampling.min_p
        self._settings[request_slot] = (
            sampling.temperature or 1,
            *penalties,
            0,  # HOLD_END is set for each step.
            has_history,
            bool(sampling.logit_bias),
            *truncation,
            -np.inf,  # SCORE_THRESHOLD is raised on the device, if the sample is truncated.
        )
        self._seeds[request_slot] = sampling.seed
        self._min_lengths[request_slot] = len(prompt) + sampling.min_tokens
        self._is_random[request_slot] = sampling.temperature > 0
        self._is_truncated[request_slot] = sampling.temperature > 0 and truncation != (self._vocab_size, 1, 0)
        if has_history:
            prompt_ids = np.unique(prompt.token_ids[prompt.is_text()])
            id_groups = list(sampling.end_token_ids), prompt_ids, output_ids
            marks = np.repeat([ENDS_OUTPUT, IN_PROMPT, GENERATED_ONCE], [len(ids) for ids in id_groups])
            self._fill_row(self._history[request_slot], np.concatenate(id_groups), marks.astype(np.int32))
        if sampling.logit_bias:
            entries = np.frombuffer(sampling.logit_bias, LOGIT_BIAS_ENTRY)
            self._fill_row(self._logit_bias[request_slot], entries["token_id"], entries["bias"].copy())

    def capture_graphs(self) -> None:
        """Capture CUDA graphs for a few samples, whose kernels take longer to launch than a small model's step."""
        pool = GraphPool()
        max_top_k = min(MAX_GRAPH_TOP_K, self._vocab_size)
        self._graph_logits = torch.zeros((MAX_GRAPH_SAMPLES, self._vocab_size), device=self._device)
        self._graph_sample_indices = torch.arange(MAX_GRAPH_SAMPLES, device=self._device)

        def run(num_samples: int, is_truncated: bool) -> Tensor:
            request_slots, noise_keys, settings = _unpack_inputs(self._inputs, num_samples)
            logits = self._graph_logits[:num_samples]
            scores = adjust_logits(logits, request_slots, settings, self._history, self._logit_bias)
            if is_truncated:
                set_score_thresholds(scores.topk(max_top_k).values, self._graph_sample_indices, settings[:, TOP_K:])
            return self._sample_and_record(scores, request_slots, noise_keys, settings)

        max_samples = min(MAX_GRAPH_SAMPLES, len(self.last_token_ids))
        for num_samples in range(1, max_samples + 1):
            for is_truncated in (False, True):
                self._replays[num_samples, is_truncated] = pool.capture(partial(run, num_samples, is_truncated))

    def draft_slots(self, chunks: Sequence[Chunk]) -> list[range]:
        """Return the request slots that each chunk's drafts borrow."""
        bounds = accumulate((len(chunk.draft_ids) for chunk in chunks), initial=self._first_draft_slot)
        return [range(start, end) for start, end in pairwise(bounds)]

    def expand_drafts(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Return a chunk for each sample that these chunks take: one before each draft, and one after the last.

        A sample after a draft gets a copy of its request's slot, as it would be had the drafts before been generated.
        """
        samples = []
        for chunk, draft_slots in zip(chunks, self.draft_slots(chunks), strict=True):
            slots = [chunk.request_slot, *draft_slots]
            positions = range(chunk.end - len(draft_slots), chunk.end + 1)
            samples += [chunk._replace(request_slot=slot, end=end) for slot, end in zip(slots, positions, strict=True)]
            if draft_slots:
                self.copy_slot(chunk, draft_slots)
                self._record_drafts(chunk, draft_slots)
        return samples

    def record_tokens(self, request_slot: int, token_ids: Sequence[int]) -> None:
        """Add to a request's history the tokens that were sampled in its drafts' slots."""
        if token_ids and self._settings[request_slot, HAS_HISTORY]:
            device_ids = self._to_device(np.array(token_ids))
            self._history[request_slot].index_add_(0, device_ids, self._history_increments[: len(token_ids)])

    def copy_slot(self, chunk: Chunk, draft_slots: range) -> None:
        """Give each of the draft slots a copy of the chunk's request slot."""
        request_slot = chunk.request_slot
        copies = slice(draft_slots.start, draft_slots.stop)
        for values in (self._settings, self._seeds, self._min_lengths, self._is_random, self._is_truncated):
            values[copies] = values[request_slot]
        if chunk.sampling.logit_bias:
            self._logit_bias[copies] = self._logit_bias[request_slot]
        if self._settings[request_slot, HAS_HISTORY]:
            self._history[copies] = self._history[request_slot]

    def _record_drafts(self, chunk: Chunk, draft_slots: range) -> None:
        """Add to each draft slot's history its own draft, and those before it."""
        if self._settings[chunk.request_slot, HAS_HISTORY]:
            history = self._history[draft_slots.start : draft_slots.stop]
            rows, drafts = np.tril_indices(len(history))
            device_indices = self._to_device(rows * self._vocab_size + np.array(chunk.draft_ids)[drafts])
            history.view(-1).index_add_(0, device_indices, self._history_increments[:1].expand(len(rows)))

    def sample(self, logits: Tensor, chunks: Sequence[Chunk], masks: SampleMasks | None) -> Tensor:
        """Sample each chunk's next token from `logits`, [chunks, vocabulary].

        Returns int32 [chunks] on the device, which is valid until the next call.
        """
        num_samples = len(chunks)
        request_slots, positions = np.array([(chunk.request_slot, chunk.end) for chunk in chunks]).T
        top_k = self._upload_inputs(request_slots, positions)
        truncated = np.flatnonzero(self._is_truncated[request_slots])
        # These samples are their requests' first output tokens, for which some ids are suppressed.
        suppressing = [
            index for index, chunk in enumerate(chunks) if chunk.sampling.never_first and chunk.end == len(chunk.prompt)
        ]

        replay = self._replays.get((num_samples, len(truncated) > 0))
        if replay and masks is None and not suppressing:
            # A graph truncates either none of its samples or all of them, and then only to a small top-k.
            fits_graph = not len(truncated) or (len(truncated) == num_samples and top_k.max() <= MAX_GRAPH_TOP_K)
            if fits_graph:
                self._graph_logits[:num_samples] = logits
                return replay()

        device_request_slots, noise_keys, settings = _unpack_inputs(self._inputs, num_samples)
        scores = adjust_logits(logits, device_request_slots, settings, self._history, self._logit_bias)
        for index in suppressing:
            scores[index].index_fill_(0, self._to_device(np.array(chunks[index].sampling.never_first)), -torch.inf)
        if masks is not None:
            apply_bitmasks(scores, self._to_device(masks.pairs), self._to_device(masks.bitmasks))
        if len(truncated):
            self._apply_top_k_top_p(scores, truncated, top_k, settings[:, TOP_K:])
        needs_noise_keys = uses_triton(self._device) or self._is_random[request_slots].any()
        return self._sample_and_record(scores, device_request_slots, noise_keys if needs_noise_keys else None, settings)

    def _upload_inputs(self, request_slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Send the samples' request slots, noise keys and settings in one copy, and return each sample's top_k."""
        num_samples = len(request_slots)
        stride = _aligned(num_samples)
        words = np.zeros(WORDS_PER_SAMPLE * stride, np.int64)
        settings = self._settings[request_slots]
        settings[:, HOLD_END] = positions < self._min_lengths[request_slots]
        words[:num_samples] = request_slots
        is_random = self._is_random[request_slots]
        if is_random.any():
            # A noise key of 0 means greedy sampling, so a random sample's key always has its lowest bit set.
            noise_keys = splitmix64(self._seeds[request_slots], positions).view(np.int64) | 1
            words[stride : stride + num_samples] = noise_keys * is_random
        words[2 * stride :].view(np.float32)[: settings.size] = settings.ravel()
        self._inputs[: len(words)].copy_(stage(words, self._device), non_blocking=True)
        return settings[:, TOP_K]

    def _sample_and_record(
        self, scores: Tensor, request_slots: Tensor, noise_keys: Tensor | None, settings: Tensor
    ) -> Tensor:
        """Pick a token from each row of `scores`, and record it in its request's last token and history."""
        token_ids = sample_tokens(scores, noise_keys, settings[:, SCORE_THRESHOLD])
        self.last_token_ids.index_copy_(0, request_slots, token_ids)
        # A request that keeps no history is counted too. That is harmless, since its history is never read.
        flat_indices = torch.add(token_ids, request_slots, alpha=self._vocab_size)
        self._history.view(-1).index_add_(0, flat_indices, self._history_increments[: len(request_slots)])
        return token_ids

    def _apply_top_k_top_p(self, scores: Tensor, truncated: np.ndarray, top_k: np.ndarray, truncation: Tensor) -> None:
        """Set the score threshold of each truncated sample.

        `truncation` is [samples, 4]: top_k, top_p, min_p, and the threshold to set.
        """
        has_no_top_k = top_k[truncated] == self._vocab_size
        # Both ways give the same thresholds, so the choice can't make a sample depend on its batch.
        if has_no_top_k.sum() >= (MIN_SEARCHED_SAMPLES if uses_triton(self._device) else 1):
            search_score_thresholds(scores, self._to_device(truncated[has_no_top_k]), truncation)
            truncated = truncated[~has_no_top_k]
        if not len(truncated):
            return
        all_at_once = len(truncated) == len(scores) and top_k.max() <= MAX_UNSLICED_TOP_K
        groups = [truncated] if all_at_once else np.split(truncated, range(SLICE_ROWS, len(truncated), SLICE_ROWS))
        for sample_indices in groups:
            device_indices = self._to_device(sample_indices)
            max_top_k = int(top_k[sample_indices].max())
            top_scores = (scores if all_at_once else scores[device_indices]).topk(max_top_k).values
            set_score_thresholds(top_scores, device_indices, truncation)

    def _fill_row(self, row: Tensor, token_ids: np.ndarray, values: np.ndarray) -> None:
        """Zero a row of the vocabulary's width, and add each value at its token id."""
        row.zero_().index_add_(0, self._to_device(token_ids.astype(np.int64)), self._to_device(values))

    def _to_device(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)


def _aligned(num_words: int) -> int:
    """Round up to an even count, since Triton compiles a kernel again for a pointer that isn't 16-byte aligned."""
    return num_words + num_words % 2


def _unpack_inputs(inputs: Tensor, num_samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the samples' request slots, noise keys and settings, as `_upload_inputs` lays them out."""
    stride = _aligned(num_samples)
    request_slots = inputs[:num_samples]
    noise_keys = inputs[stride : stride + num_samples]
    settings = inputs[2 * stride :].view(torch.float32)[: num_samples * NUM_SETTINGS].view(num_samples, NUM_SETTINGS)
    return request_slots, noise_keys, settings
