"""The engine core ties the scheduler, the model runner and the KV connector into the loop that generates tokens."""

import copy
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch

from inlaid.config import EngineConfig
from inlaid.core.detokenizer import Detokenizer, Vocabulary
from inlaid.core.request import Request
from inlaid.core.speculation import speculation_of
from inlaid.core.step import ChunkResult, EngineOutput, EngineStats, Step
from inlaid.core.structured_output import GrammarMatcher
from inlaid.core.token_filter import NOTHING_ALLOWED
from inlaid.engine.base import EngineCoreBase
from inlaid.engine.grammar_pool import GrammarPool
from inlaid.engine.kv_connector import TRANSFER_BYTES, KVConnector
from inlaid.errors import InvalidRequest
from inlaid.kernels.compilation import compiling_in_parallel
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.processing import MultiModalProcessor
from inlaid.models.registry import load_model
from inlaid.runner.launched_step import LaunchedStep
from inlaid.runner.tensor_parallel import TensorParallelWorkers
from inlaid.runner.warm_up import gpu_budget, start_runner
from inlaid.scheduler.drafts.speculator import Speculator
from inlaid.scheduler.failed_items import invalidate_failed_items
from inlaid.scheduler.scheduler import Scheduler


class EngineCore(EngineCoreBase):
    """The engine core schedules a step, launches it, and then updates the requests from the previous step's results."""

    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, mm_processors: Mapping[str, MultiModalProcessor], config: EngineConfig
    ) -> None:
        super().__init__(checkpoint, config)
        budget = gpu_budget(self.device, config.gpu_memory_utilization) if self.device.type == "cuda" else 0
        if config.role is not None:
            budget -= TRANSFER_BYTES
        with ExitStack() as on_failure, compiling_in_parallel(self.device):
            self.tp_workers = TensorParallelWorkers(checkpoint.name, config, self.device)
            on_failure.callback(self.tp_workers.close)
            model = load_model(checkpoint, config, self.device, self.dtype, self.tp_workers.shard)
            self.tp_workers.attach(model, self._report_fatal_error)
            self.runner, self.capacity = start_runner(
                model, mm_processors, config, self.device, self.dtype, budget, self.tp_workers.min_spare_bytes
            )
            on_failure.pop_all()
        self.speculator = Speculator(
            speculation_of(config, checkpoint.vocab_size, is_on_gpu=self.device.type == "cuda")
        )
        self.scheduler = Scheduler(
            self.capacity, speculator=self.speculator, enable_prefix_caching=config.enable_prefix_caching
        )
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self.grammars = GrammarPool(checkpoint.tokenizer, checkpoint.vocab_size, checkpoint.eos_ids, self._wake_client)
        self.overlap = self.device.type == "cuda"  # A CPU has finished a step by the time it has launched it.
        self._detokenizers: dict[int, Detokenizer] = {}  # Every unfinished request has one.
        self._in_flight: LaunchedStep | None = None
        # A stalled engine waits for a transfer, a lease or a grammar, any of which wakes it.
        self._is_stalled = False
        self.kv_connector = KVConnector(
            config, self.runner, self.scheduler, self.call_soon, self._fail_request, self._report_fatal_error
        )
        self.scheduler.connector = self.kv_connector

    @property
    def has_work(self) -> bool:
        is_busy = bool(self._detokenizers) and not self._is_stalled
        return is_busy or self._in_flight is not None or not self._callbacks.empty() or self.grammars.has_work

    def add(self, *requests: Request) -> list[EngineOutput]:
        self._is_stalled = False
        self._detokenizers |= {request.id: Detokenizer(self.vocabulary, request.sampling) for request in requests}
        for request in requests:
            sampling = request.sampling
            if sampling.grammar:
                request.grammar_matcher = self.grammars.add(
                    request.id, sampling.grammar, request.prompt, sampling.reasoning
                )
                request.grammar_matcher.wants_forced_ids = self.speculator.speculates(request)
        first_results = self.kv_connector.add_requests(requests)
        for request, result in first_results:
            self._advance_grammar(request, result.token_ids)
        return [self._update_from_result(request, result) for request, result in first_results]

    def abort(self, request_id: int) -> list[EngineOutput]:
        request = self._find(request_id)
        self._is_stalled = False
        self.kv_connector.end_lease(request_id)
        if request is None:
            return []
        return [self._finish(request, EngineOutput(request_id, finish_reason="abort"))]

    def reset_prefix_cache(self) -> bool:
        if self.scheduler.running:
            return False
        self.scheduler.block_pool.forget_all()
        return True

    def stats(self) -> EngineStats:
        kv_connector = self.kv_connector
        return self.scheduler.stats()._replace(
            handoff_pages_fetched=kv_connector.num_blocks_fetched, num_leases=kv_connector.num_leases
        )

    def close(self) -> None:
        self.grammars.close()
        self.kv_connector.close()
        self.tp_workers.close()
        # Each of these refers back to the engine, or holds device memory.
        del self.kv_connector, self.scheduler.connector, self.runner, self._callbacks, self._in_flight

    @torch.inference_mode()
    def step(self) -> list[EngineOutput]:
        engine_outputs = self._run_callbacks() + self._update_from_grammars()
        num_preemptions = self.scheduler.num_preemptions
        step = self.scheduler.schedule()
        self.kv_connector.before_launch(step)
        is_empty = not (step.chunks or step.items_to_encode)
        self._is_stalled = is_empty and self._in_flight is None and self.scheduler.num_preemptions == num_preemptions
        if self._is_stalled and self.scheduler.waiting and not self.scheduler.running:
            self._is_stalled = not self.kv_connector.offload_oldest_lease()

        if self._in_flight and self.grammars.has_requests and self._in_flight.has_ended:
            # The device is ahead of the host, so the masks are best computed while the host launches the next step.
            self._read_results(self._in_flight)
        launched = None if is_empty else self.runner.launch(step)
        if launched and launched.failed_media:
            engine_outputs += self._fail_unencoded(step, launched.failed_media)
        previous = self._in_flight
        self._in_flight = None
        if launched and launched.awaits_masks:
            # A grammar's mask depends on the last token. The device is busy with this step's forward pass meanwhile.
            engine_outputs += self._update_from_step(previous)
            previous = None
            engine_outputs += self._sample_under_masks(launched)
        # The next step can't be planned until it is known how many of this one's drafts were accepted.
        if self.overlap and not (launched and launched.has_drafts):
            self._in_flight = launched
            engine_outputs += self._update_from_step(previous)
        else:
            engine_outputs += self._update_from_step(previous)
            engine_outputs += self._update_from_step(launched)
        self.grammars.flush()
        return engine_outputs

    def _sample_under_masks(self, launched: LaunchedStep) -> list[EngineOutput]:
        """Sample a launched step's tokens, with a mask for each request that has a grammar or a token filter.

        A request whose mask is late keeps its last hidden state, and samples from that once the mask has come.
        """
        matchers = {}
        for chunk in launched.chunks:
            request = self.scheduler.find(chunk.request_id) if chunk.samples else None
            if request and request.grammar_matcher:
                matchers[request.id] = request.grammar_matcher
                if chunk.draft_ids:
                    self.grammars.ask_for_draft_masks(request.id, request.grammar_matcher, chunk.draft_ids)
        engine_outputs = self._update_from_grammars(list(matchers.values()))
        late_ids = set()
        for request_id, matcher in matchers.items():
            if matcher.num_unanswered and self.scheduler.find(request_id):
                matcher.is_slow = True
                late_ids.add(request_id)
        if late_ids:
            for request_id, hidden_state in launched.skip_samples(late_ids).items():
                request = self.scheduler.find(request_id)
                assert request is not None
                self.scheduler.take_back_sample(request, hidden_state)
        masks: dict[int, np.ndarray] = {}
        for chunk, sample_indices in launched.samples_by_chunk():
            request = self.scheduler.find(chunk.request_id) if chunk.sampling.needs_masks else None
            if request is None:
                continue
            chunk_masks = _masks_for(request, chunk.draft_ids)
            if not chunk_masks:
                refusal = EngineOutput(request.id, finish_reason="invalid", error=NOTHING_ALLOWED)
                engine_outputs.append(self._finish(request, refusal))
                continue
            masks.update(zip(sample_indices, chunk_masks, strict=False))
            launched.max_accepted[request.id] = len(chunk_masks) - 1
        self.runner.sample(launched, masks)
        return engine_outputs

    def _update_from_grammars(self, wanted: Sequence[GrammarMatcher] = ()) -> list[EngineOutput]:
        """Take in the masks that have come, and end the requests whose grammars are complete or have failed."""
        engine_outputs = []
        for request_id in self.grammars.collect(wanted):
            request = self._find(request_id)
            if request is None:
                continue
            matcher = request.grammar_matcher
            assert matcher is not None
            request.timings.grammar_ready_at = request.timings.grammar_ready_at or time.monotonic()
            if matcher.error:
                reason = "invalid" if isinstance(matcher.error, InvalidRequest) else "error"
                last_output = EngineOutput(request_id, finish_reason=reason, error=str(matcher.error))
            elif matcher.num_unanswered or not request.num_output_tokens:
                continue
            elif matcher.is_complete and matcher.starts_after is None:
                last_output = EngineOutput(request_id, finish_reason="stop")
            elif request.num_output_tokens == request.sampling.max_tokens:
                last_output = EngineOutput(request_id, finish_reason="length")
            else:
                continue
            engine_outputs.append(self._finish(request, last_output))
        return engine_outputs

    def _find(self, request_id: int) -> Request | None:
        return self.scheduler.find(request_id) or self.kv_connector.find(request_id)

    def _read_results(self, launched: LaunchedStep) -> list[ChunkResult]:
        """Wait for a step's results, and send its tokens to the grammars' processes, unless that has been done.

        The requests must be updated from these results before any mask is collected, since a mask may end its request.
        """
        if launched.chunk_results is None:
            launched.chunk_results = self.runner.results(launched)
            if self.grammars.has_requests:
                for result in launched.chunk_results:
                    if request := self.scheduler.find(result.request_id):
                        self._advance_grammar(request, result.token_ids)
                self.grammars.flush()
        return launched.chunk_results

    def _advance_grammar(self, request: Request, token_ids: Sequence[int]) -> None:
        """Give a request's grammar, if it has one, the new tokens that come before any that ends the output."""
        if request.grammar_matcher:
            for token_id in token_ids:
                if token_id in request.sampling.end_token_ids:
                    return
                self.grammars.accept(request.id, request.grammar_matcher, token_id)

    def _update_from_step(self, launched: LaunchedStep | None) -> list[EngineOutput]:
        """Wait for a launched step's results, and return an output for each of its unfinished requests."""
        if launched is None:
            return []
        results = self._read_results(launched)
        for request_id in launched.encoding_ids:
            if request := self.scheduler.find(request_id):
                request.timings.encoder_seconds += launched.encoder_timer.seconds()
        engine_outputs = []
        for result in results:
            request = self.scheduler.find(result.request_id)
            if request is None:  # A request may have ended while the step was in flight.
                continue
            if result.pooled is None:
                engine_outputs.append(self._update_from_result(request, result))
            else:
                engine_outputs.append(self._update_from_pooled(request, result))
        return engine_outputs

    def _update_from_pooled(self, request: Request, result: ChunkResult) -> EngineOutput:
        """Return the output for a chunk's vectors. The prompt's last chunk ends the request."""
        engine_output = EngineOutput(request.id, pooled=result.pooled)
        if result.pooled_end < request.num_prompt_tokens:
            return engine_output
        return self._finish(request, engine_output._replace(finish_reason="stop"))

    def _update_from_result(self, request: Request, result: ChunkResult) -> EngineOutput:
        """Append a request's new tokens, up to the one that ends it, and return its output."""
        sampling = request.sampling
        detokenizer = self._detokenizers[request.id]
        grammar_matcher = request.grammar_matcher
        text = ""
        finish_reason = None
        num_new_tokens = 0
        while finish_reason is None and num_new_tokens < len(result.token_ids):
            token_id = result.token_ids[num_new_tokens]
            num_new_tokens += 1
            self.scheduler.append(request, token_id, is_draft=num_new_tokens < len(result.token_ids))
            if token_id in sampling.end_token_ids:
                text += detokenizer.add_end_token(token_id)
            else:
                text += detokenizer.add(token_id, may_stop=request.num_output_tokens > sampling.min_tokens)
            if detokenizer.stopped:
                finish_reason = "stop"
                break
            # The last token may complete a grammar, so then the grammar's process decides between "length" and "stop".
            awaits_grammar = grammar_matcher and grammar_matcher.num_unanswered
            if request.num_output_tokens == sampling.max_tokens and not awaits_grammar:
                finish_reason = "length"
        token_ids = result.token_ids[:num_new_tokens]
        scores = result.scores[:num_new_tokens]
        num_cached_tokens = request.num_cached_tokens or 0
        engine_output = EngineOutput(
            request.id, text, token_ids, scores, result.prompt_scores, num_cached_tokens, finish_reason
        )
        if result.num_drafts:
            self.scheduler.kv_cache.settle_drafts(request)
            num_accepted = min(num_new_tokens, len(result.token_ids) - 1)
            self.speculator.record(request, result.num_drafts, num_accepted)
            engine_output = engine_output._replace(num_drafts=result.num_drafts, num_accepted_drafts=num_accepted)
        if result.alignment is not None:
            engine_output = engine_output._replace(alignment=result.alignment)
        if token_ids and request.timings.first_token_at is None:
            request.timings.first_token_at = time.monotonic()
            engine_output = engine_output._replace(timings=copy.copy(request.timings))
        return engine_output if finish_reason is None else self._finish(request, engine_output)

    def _fail_unencoded(self, step: Step, reasons: dict[bytes, str]) -> list[EngineOutput]:
        """Fail the requests that need an item which `step` couldn't encode. `reasons` is keyed by `Media.key`."""
        engine_outputs = []
        for request in invalidate_failed_items(self.scheduler, step, reasons):
            failed = next(placement for placement in request.prompt.placements if placement.media.key in reasons)
            item = f"The {failed.media.label} at position {failed.start}"
            error = f"{item} could not be encoded: {reasons[failed.media.key]}"
            engine_outputs.append(self._fail_request(request, error))
        return engine_outputs

    def _fail_request(self, request: Request, error: str) -> EngineOutput:
        return self._finish(request, EngineOutput(request.id, finish_reason="error", error=error))

    def _finish(self, request: Request, engine_output: EngineOutput) -> EngineOutput:
        """Free a request, and return its last output, with any text that was held back and any transfer handle."""
        if self.scheduler.find(request.id):
            self.scheduler.remove(request)
        self.grammars.remove(request.id)
        request.timings.finished_at = time.monotonic()
        has_succeeded = engine_output.finish_reason in ("stop", "length")
        try:
            transfer_handle = self.kv_connector.request_finished(request, has_succeeded)
        except OSError as error:
            engine_output = EngineOutput(request.id, finish_reason="error", error=f"It can't be handed off: {error}")
            transfer_handle = b""
        detokenizer = self._detokenizers.pop(request.id)
        return engine_output._replace(
            text=engine_output.text + detokenizer.flush(),
            stop_reason=detokenizer.stop_reason,
            num_cached_tokens=request.num_cached_tokens or 0,
            transfer_handle=transfer_handle,
            timings=request.timings,
        )


def _masks_for(request: Request, draft_ids: Sequence[int]) -> list[np.ndarray]:
    """Return the masks for a request's next sample, and for those after as many of its drafts as may be accepted."""
    grammar_masks = None
    if matcher := request.grammar_matcher:
        assert matcher.next_mask is not None
        grammar_masks = [matcher.next_mask, *matcher.draft_masks[: len(draft_ids)]]
    if token_filter := request.sampling.token_filter:
        return token_filter.masks(request.token_ids[request.num_prompt_tokens :], draft_ids, grammar_masks)
    return grammar_masks or []
