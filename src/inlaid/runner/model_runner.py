"""The model runner launches steps. Nothing here waits for the device until a step's results are asked for."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from inlaid.core.capacity import Capacity
from inlaid.core.speculation import HEAD_DRAFT
from inlaid.core.step import Chunk, ChunkResult, Step
from inlaid.kernels.backend import to_device, uses_triton
from inlaid.layers.caches.kv_cache import KVCache
from inlaid.models.base import Model
from inlaid.runner.batch_builder import BatchBuilder
from inlaid.runner.cuda_graphs import CudaGraphRunner
from inlaid.runner.encoder_runner import DeviceTimer, EncoderRunner
from inlaid.runner.head_drafts import HeadDrafts
from inlaid.runner.launched_step import LaunchedStep
from inlaid.runner.logprobs import SLICE_ROWS, PendingLogprobs, compute_logprobs
from inlaid.runner.pooler import Pooler
from inlaid.runner.sampler import SampleMasks, Sampler


class ModelRunner:
    """The model runner encodes a step's items, runs the model on its chunks, and samples."""

    def __init__(self, model: Model, capacity: Capacity, device: torch.device, dtype: torch.dtype) -> None:
        self.model = model
        self.device = device
        self.kv_cache = KVCache(capacity, device, dtype)
        self.encoder_runner = EncoderRunner(model, capacity, self.kv_cache, dtype)
        self.sampler = Sampler(capacity.max_num_seqs, model.vocab_size, device)
        self.batch_builder = BatchBuilder(
            model, capacity, self.kv_cache, self.encoder_runner, self.sampler.last_token_ids
        )
        self.graphs: CudaGraphRunner | None = None
        # PyTorch's sums depend on their operands' shapes, so without Triton only a lone token is reproducible.
        self._runs_tokens_alone = capacity.is_deterministic and not uses_triton(device)
        self._pooler = Pooler(model, self._runs_tokens_alone)

    def launch(self, step: Step) -> LaunchedStep:
        """Launch a step. If it `awaits_masks`, this stops short of sampling, and the caller goes on with `sample`."""
        if step.adapters and self.model.adapter_slots:
            self.model.adapter_slots.hold(step.adapters)
        if step.evicted_keys:
            self.encoder_runner.evict(step.evicted_keys)
        launched = LaunchedStep(step.chunks, step.encoding_ids, DeviceTimer(self.device))
        if step.items_to_encode:
            with launched.encoder_timer:
                launched.failed_media = self.encoder_runner.encode(step.items_to_encode, step.item_blocks)
        if not step.chunks:  # A request's next token attends to more items than one step may encode.
            return launched

        # These go first, so that what stays in the KV cache is what the step's own forward pass writes.
        launched.alignments = {chunk.request_id: self._alignment(chunk) for chunk in step.chunks if chunk.aligned}
        if self.model.draft_head and any(HEAD_DRAFT in chunk.draft_ids for chunk in step.chunks):
            head_drafts = HeadDrafts(step.chunks, self.sampler, self._head_logits)
            hidden_states = self._final_hidden_states(head_drafts.chunks)
            launched.chunks = head_drafts.read()  # The device is busy with the forward pass meanwhile.
        else:
            hidden_states = self._final_hidden_states(step.chunks)
        for new_request in step.new_requests:  # This follows the forward pass, so that the device is busy meanwhile.
            self.sampler.add_request(new_request)

        sample_indices: list[int] = []
        pooled_chunks = []
        offset = 0
        for chunk in step.chunks:
            if chunk.scored:
                launched.prompt_logprobs += self._prompt_logprobs(chunk, hidden_states[offset:])
                offset += len(chunk.scored)
            if chunk.samples:
                num_samples = 1 + len(chunk.draft_ids)
                sample_indices += range(offset, offset + num_samples)
                offset += num_samples
            elif chunk.pooled:
                pooled_chunks.append((chunk, offset))
                offset += len(chunk.pooled)
        if pooled_chunks:
            launched.pooled = self._pooler.pool(hidden_states, pooled_chunks)
        if sample_indices:
            is_prefix = len(sample_indices) == offset  # No prompt token was scored or pooled, so a slice will do.
            selection = slice(offset) if is_prefix else self._to_device(sample_indices)
            launched.hidden_states = hidden_states[selection]
            launched.logits = self._logits(launched.hidden_states)
        if not launched.awaits_masks:
            self.sample(launched, {})
        return launched

    def sample(self, launched: LaunchedStep, masks: Mapping[int, np.ndarray]) -> None:
        """Sample from a launched step's logits, and start to copy its results to the host.

        `masks` has the bitmask of each sample that may take only some tokens, by the sample's index.
        """
        logits = launched.logits
        launched.logits = None
        launched.hidden_states = None
        if logits is not None:
            chunks = [chunk for chunk in launched.chunks if chunk.samples]
            if launched.has_drafts:
                chunks = self.sampler.expand_drafts(chunks)
            sample_masks = SampleMasks.of(masks, self.model.vocab_size) if masks else None
            token_ids = self.sampler.sample(logits, chunks, sample_masks)
            launched.token_ids = token_ids.to("cpu", non_blocking=True)
            launched.logprobs = self._sample_logprobs(chunks, logits, token_ids)
        if self.device.type == "cuda":
            launched.end_event = torch.cuda.current_stream(self.device).record_event()

    def results(self, launched: LaunchedStep) -> list[ChunkResult]:
        """Wait for a step's results. If it has drafts, no later step may have been launched."""
        results = launched.results()
        if launched.has_drafts:
            request_slots = {chunk.request_id: chunk.request_slot for chunk in launched.chunks}
            for result in results:
                self.sampler.record_tokens(request_slots[result.request_id], result.token_ids[1:])
        return results

    def _final_hidden_states(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return the hidden states of the tokens that need logits, in order, perhaps with others behind."""
        if chunks[-1].unsampled_state is None:
            return self._forward(chunks, _logits_indices(chunks))
        parts = [chunk.unsampled_state[None] for chunk in chunks if chunk.unsampled_state is not None]
        if computed := chunks[: -len(parts)]:
            logits_indices = _logits_indices(computed)
            parts.insert(0, self._forward(computed, logits_indices)[: len(logits_indices)])
        return torch.cat(parts)

    def _forward(self, chunks: Sequence[Chunk], logits_indices: Sequence[int]) -> Tensor:
        """Run the model, and return the hidden states of the tokens at `logits_indices`, perhaps with others behind."""
        # If those tokens are the first of the batch, as in decoding, there is nothing to gather.
        num_logits = len(logits_indices)
        is_prefix = num_logits >= len(chunks) and logits_indices[-1] == num_logits - 1

        graph_shape = None if self.graphs is None else self.graphs.shape_for(chunks)
        if self.graphs is not None and graph_shape is not None:
            hidden_states = self.graphs.run(chunks, graph_shape)
        elif self._runs_tokens_alone:
            parts = (part for chunk in chunks for part in chunk.split_finely())
            outputs = [self.model.forward(self.batch_builder.build([part])).clone() for part in parts]
            hidden_states = torch.cat(outputs)
        elif is_prefix:
            hidden_states = self.model.forward(self.batch_builder.build(chunks))
        else:
            return self.model.forward_selected(self.batch_builder.build(chunks), self._to_device(logits_indices or [0]))
        return hidden_states if is_prefix else hidden_states[self._to_device(logits_indices)]

    def _head_logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run the draft head on chunks of one token each."""
        assert self.model.draft_head is not None
        if self.graphs is None:
            return self.model.draft_head.draft_logits(self.batch_builder.build(chunks))
        return self.graphs.run_draft_head(chunks)[: len(chunks)]

    def _alignment(self, chunk: Chunk) -> Tensor:
        """Run a chunk by itself for its alignment, which no graph computes, and start to copy that to the host."""
        parts = chunk.split_finely() if self._runs_tokens_alone else [chunk]
        weights = torch.cat([self.model.alignment(self.batch_builder.build([part])) for part in parts])
        return weights[chunk.aligned.start - chunk.start : chunk.aligned.stop - chunk.start].to(
            "cpu", non_blocking=True
        )

    def _logits(self, hidden_states: Tensor) -> Tensor:
        if self._runs_tokens_alone:
            return torch.cat([self.model.logits(row.clone()) for row in hidden_states.split(1)])
        return self.model.logits(hidden_states)

    def _sample_logprobs(self, chunks: Sequence[Chunk], logits: Tensor, token_ids: Tensor) -> list[PendingLogprobs]:
        """Compute the log-probabilities of the sampled tokens, for the chunks that ask for them."""
        requested = [
            (index, chunk.sampling.logprobs)
            for index, chunk in enumerate(chunks)
            if chunk.sampling.logprobs is not None
        ]
        pending = []
        for start in range(0, len(requested), SLICE_ROWS):
            sample_indices, num_logprobs = zip(*requested[start : start + SLICE_ROWS], strict=True)
            device_indices = self._to_device(sample_indices)
            pending.append(compute_logprobs(logits[device_indices], token_ids[device_indices], num_logprobs))
        return pending

    def _prompt_logprobs(self, chunk: Chunk, hidden_states: Tensor) -> list[PendingLogprobs]:
        """Compute a chunk's prompt log-probabilities. `hidden_states` begins at the chunk's first scored token."""
        pending = []
        for start in chunk.scored[::SLICE_ROWS]:
            end = min(start + SLICE_ROWS, chunk.scored.stop)
            logits = self._logits(hidden_states[start - chunk.scored.start : end - chunk.scored.start])
            # A placeholder id may lie past the vocabulary. Its log-probability is never reported.
            next_ids = np.minimum(chunk.prompt.token_ids[start + 1 : end + 1], self.model.vocab_size - 1)
            num_logprobs = [chunk.sampling.prompt_logprobs or 0] * (end - start)
            pending.append(compute_logprobs(logits, self._to_device(next_ids), num_logprobs))
        return pending

    def _to_device(self, integers: Sequence[int] | np.ndarray) -> Tensor:
        return to_device(np.array(integers, np.int64), self.device)


def _logits_indices(chunks: Sequence[Chunk]) -> list[int]:
    """Return the batch's tokens whose final states are needed: in each chunk, the scored ones and then the rest."""
    indices = []
    batch_end = 0
    for chunk in chunks:
        batch_end += chunk.end - chunk.start
        if chunk.scored:
            indices += [batch_end - chunk.end + position for position in chunk.scored]
        if chunk.samples:
            indices += range(batch_end - 1 - len(chunk.draft_ids), batch_end)
        elif chunk.pooled:
            indices += range(batch_end - len(chunk.pooled), batch_end)
    return indices
