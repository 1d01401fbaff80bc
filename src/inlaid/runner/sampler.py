"""Sampling that never waits for the device. A request's history lives there, in the row that it was given."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from inlaid.kernels.backend import to_device
from inlaid.kernels.cutoffs import set_least_scores
from inlaid.kernels.draw import draw, splitmix64
from inlaid.kernels.penalties import ENDS_OUTPUT, GENERATED_ONCE, IN_PROMPT, SETTINGS, adjust_logits
from inlaid.runner.logprobs import SLICE_ROWS
from inlaid.step import Admission, Chunk

HOLD_END, HAS_HISTORY = SETTINGS.index("hold_end"), SETTINGS.index("has_history")
TOP_K = len(SETTINGS)  # behind it are top_p, min_p, and the least score that they allow
MOST_UNSLICED_TOP_K = 1024

Masks = tuple[Sequence[int], np.ndarray]  # some samples, and for each a bit for every token that it may be


class Sampler:
    def __init__(self, num_rows: int, vocab_size: int, device: torch.device) -> None:
        self.last_tokens = torch.zeros(num_rows, dtype=torch.int32, device=device)
        self._history = torch.empty((num_rows, vocab_size), dtype=torch.int32, device=device)
        self._bias = torch.empty((num_rows, vocab_size), dtype=torch.float32, device=device)
        self._vocab_size, self._device = vocab_size, device
        # On the host, by row:
        self._settings = np.zeros((num_rows, TOP_K + 4), np.float32)
        self._seeds = np.zeros(num_rows, np.uint64)
        self._may_end_at = np.zeros(num_rows, np.int64)
        self._is_random, self._is_cut = np.zeros((2, num_rows), bool)

    def admit(self, admission: Admission) -> None:
        row, prompt, sampling, output_ids = admission
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        has_history = penalties != (1, 0, 0) or sampling.min_tokens > 0
        cutoffs = sampling.top_k or self._vocab_size, sampling.top_p, sampling.min_p
        self._settings[row] = (
            sampling.temperature or 1, *penalties, 0, has_history, bool(sampling.logit_bias), *cutoffs, -np.inf,
        )  # fmt: skip
        self._seeds[row] = sampling.seed
        self._may_end_at[row] = len(prompt) + sampling.min_tokens
        self._is_random[row] = sampling.temperature > 0
        self._is_cut[row] = sampling.temperature > 0 and cutoffs != (self._vocab_size, 1, 0)
        if has_history:
            marked = list(sampling.end_token_ids), np.unique(prompt.token_ids[prompt.is_text()]), output_ids
            marks = np.repeat([ENDS_OUTPUT, IN_PROMPT, GENERATED_ONCE], [len(ids) for ids in marked])
            self._fill(self._history[row], np.concatenate(marked), marks.astype(np.int32))
        if sampling.logit_bias:
            token_ids, biases = np.array(sampling.logit_bias).T
            self._fill(self._bias[row], token_ids, biases.astype(np.float32))

    def sample(self, logits: Tensor, chunks: Sequence[Chunk], masks: Masks | None) -> Tensor:
        """The next token of each chunk's sequence, as int32 on the device."""
        rows, positions = np.array([(chunk.row, chunk.end) for chunk in chunks]).T
        settings = self._settings[rows]
        settings[:, HOLD_END] = positions < self._may_end_at[rows]
        device_rows, device_settings = self._send(rows.astype(np.int64)), self._send(settings)
        scores = adjust_logits(logits, device_rows, device_settings, self._history, self._bias)
        for index, chunk in enumerate(chunks):
            if chunk.sampling.never_first and chunk.end == len(chunk.prompt):
                scores[index].index_fill_(0, self._send(np.array(chunk.sampling.never_first)), -torch.inf)
        if masks is not None:
            for first in range(0, len(masks[0]), SLICE_ROWS):
                self._forbid(scores, *(self._send(np.array(each[first : first + SLICE_ROWS])) for each in masks))

        if len(cut := np.flatnonzero(self._is_cut[rows])):
            self._cut_tails(scores, cut, settings[:, TOP_K], device_settings[:, TOP_K:])

        keys = None
        if (is_random := self._is_random[rows]).any():
            keys = self._send((splitmix64(self._seeds[rows], positions).view(np.int64) | 1) * is_random)
        token_ids = draw(scores, keys, device_settings[:, -1])
        self.last_tokens.index_copy_(0, device_rows, token_ids)
        if settings[:, HAS_HISTORY].any():
            cells = torch.add(token_ids, device_rows, alpha=self._vocab_size)
            self._history.view(-1).index_add_(0, cells, torch.full_like(token_ids, GENERATED_ONCE))
        return token_ids

    def _forbid(self, scores: Tensor, samples: Tensor, words: Tensor) -> None:
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=self._device) & 1
        # The least finite score, so that an end token held back by min_tokens still beats a forbidden one.
        allowed = scores[samples].clamp_(min=torch.finfo(scores.dtype).min)
        scores.index_copy_(0, samples, allowed.masked_fill_(bits.flatten(1)[:, : self._vocab_size] == 0, -torch.inf))

    def _cut_tails(self, scores: Tensor, cut: np.ndarray, top_k: np.ndarray, cutoffs: Tensor) -> None:
        is_whole = len(cut) == len(scores) and top_k.max() <= MOST_UNSLICED_TOP_K
        for some in [cut] if is_whole else np.split(cut, range(SLICE_ROWS, len(cut), SLICE_ROWS)):
            samples = self._send(some)
            best = (scores if is_whole else scores[samples]).topk(int(top_k[some].max())).values
            set_least_scores(best, samples, cutoffs)

    def _fill(self, row: Tensor, token_ids: np.ndarray, values: np.ndarray) -> None:
        row.zero_().index_add_(0, self._send(token_ids.astype(np.int64)), self._send(values))

    def _send(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)
