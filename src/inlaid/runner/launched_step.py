"""A launched step holds what the host needs to finish sampling a step, and to read its results."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from inlaid.core.speculation import count_accepted
from inlaid.core.step import Chunk, ChunkResult
from inlaid.kernels.backend import to_device
from inlaid.runner.encoder_runner import DeviceTimer
from inlaid.runner.logprobs import PendingLogprobs
from inlaid.runner.pooler import PendingVectors


@dataclass
class LaunchedStep:
    """A launched step may still be running on the device. It holds the host tensors that its results are copied to.

    A chunk that samples has one sample, and one more for each of its drafts.
    """

    chunks: Sequence[Chunk]
    encoding_ids: Sequence[int]  # These requests waited for the encoder, for as long as `encoder_timer` says.
    encoder_timer: DeviceTimer
    # By item key, this has the error of each item that failed to encode. It is known at once.
    failed_media: dict[bytes, str] = field(default_factory=dict)
    token_ids: Tensor | None = None  # One for each sample.
    logprobs: list[PendingLogprobs] = field(default_factory=list)
    prompt_logprobs: list[PendingLogprobs] = field(default_factory=list)
    pooled: list[PendingVectors] = field(default_factory=list)
    alignments: dict[int, Tensor] = field(default_factory=dict)  # These are by request id.
    # By request id, this has how many drafts may be accepted, where there are masks for only some.
    max_accepted: dict[int, int] = field(default_factory=dict)
    # These have a row for each sample, and are kept on the device until the step has sampled.
    hidden_states: Tensor | None = None
    logits: Tensor | None = None
    end_event: torch.cuda.Event | None = None
    chunk_results: list[ChunkResult] | None = None  # The engine keeps these here once it has read them.

    def __post_init__(self) -> None:
        self.has_drafts = any(chunk.draft_ids for chunk in self.chunks)

    @property
    def awaits_masks(self) -> bool:
        """Return whether sampling needs masks, which depend on the previous step's tokens."""
        return any(chunk.samples and chunk.sampling.needs_masks for chunk in self.chunks)

    @property
    def has_ended(self) -> bool:
        """Return whether the results of a step that has sampled can be read without waiting."""
        return self.end_event is None or self.end_event.query()

    def samples_by_chunk(self) -> Iterator[tuple[Chunk, range]]:
        """Yield each chunk that samples, with the indices of its samples."""
        start = 0
        for chunk in self.chunks:
            if chunk.samples:
                end = start + 1 + len(chunk.draft_ids)
                yield chunk, range(start, end)
                start = end

    def skip_samples(self, request_ids: Collection[int]) -> dict[int, Tensor]:
        """Sample no token for these requests, and return their hidden states. The step must not have sampled yet."""
        assert self.logits is not None and self.hidden_states is not None
        skipped = {}
        kept: list[int] = []
        for chunk, indices in self.samples_by_chunk():
            if chunk.request_id in request_ids:
                skipped[chunk.request_id] = self.hidden_states[indices[0]].clone()
            else:
                kept += indices
        self.logits = self.logits[to_device(np.array(kept, np.int64), self.logits.device)] if kept else None
        self.chunks = [
            chunk._replace(samples=False) if chunk.request_id in request_ids else chunk for chunk in self.chunks
        ]
        return skipped

    def results(self) -> list[ChunkResult]:
        """Wait for the step, and return a result for each chunk that sampled, scored or pooled tokens."""
        if self.end_event is not None:
            self.end_event.synchronize()
        # Each of these runs in the chunks' order, and a chunk takes only the entries that it asked for.
        token_ids = iter([] if self.token_ids is None else self.token_ids.tolist())
        logprobs = (entry for pending in self.logprobs for entry in pending.read())
        prompt_logprobs = (entry for pending in self.prompt_logprobs for entry in pending.read())
        results = [result for pending in self.pooled for result in pending.read()]
        for chunk in self.chunks:
            if not (chunk.samples or chunk.scored):
                continue
            num_samples = 1 + len(chunk.draft_ids) if chunk.samples else 0
            sampled_ids = tuple(islice(token_ids, num_samples))
            scores = () if chunk.sampling.logprobs is None else tuple(islice(logprobs, num_samples))
            if chunk.draft_ids:
                num_kept = 1 + count_accepted(chunk.draft_ids[: self.max_accepted.get(chunk.request_id)], sampled_ids)
                sampled_ids = sampled_ids[:num_kept]
                scores = scores[:num_kept]
            prompt_scores = list(islice(prompt_logprobs, len(chunk.scored))) if chunk.scored else ()
            alignment = self.alignments[chunk.request_id].numpy() if chunk.request_id in self.alignments else None
            results.append(
                ChunkResult(chunk.request_id, sampled_ids, scores, prompt_scores, alignment, len(chunk.draft_ids))
            )
        return results
