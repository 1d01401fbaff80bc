"""The engine's loop, on one thread: schedule, launch, then take in the previous step's results."""

from collections.abc import Mapping

import torch

from inlaid.config import EngineConfig
from inlaid.detokenizer import Detokenizer, Vocabulary
from inlaid.grammar import Grammars
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.readers import Reader
from inlaid.models.registry import choose_device, choose_dtype, load_model
from inlaid.request import Request
from inlaid.runner.runner import LaunchedStep
from inlaid.runner.startup import gpu_budget, start_runner
from inlaid.scheduler.scheduler import Scheduler
from inlaid.step import ChunkResult, Step, Update


class Engine:
    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, readers: Mapping[str, Reader], config: EngineConfig) -> None:
        self.device = choose_device(config.device)
        self.dtype, budget = choose_dtype(config.dtype, checkpoint, self.device), 0
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            budget = gpu_budget(self.device, config.gpu_memory_utilization)
        model = load_model(checkpoint, config, self.device, self.dtype)
        self.runner, self.capacity = start_runner(model, readers, config, self.device, self.dtype, budget)
        self.scheduler = Scheduler(self.capacity, reuse_prefixes=config.enable_prefix_caching)
        self.vocabulary = Vocabulary(checkpoint.tokenizer)
        self.grammars = Grammars(checkpoint.tokenizer, checkpoint.vocab_size, checkpoint.eos_ids)
        self.overlap = self.device.type == "cuda"  # a CPU has finished a step by the time it has launched it
        self._detokenizers: dict[int, Detokenizer] = {}
        self._in_flight: LaunchedStep | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._detokenizers) or self._in_flight is not None

    def add(self, request: Request) -> None:
        self._detokenizers[request.id] = Detokenizer(self.vocabulary, request.sampling)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> list[Update]:
        request = self.scheduler.find(request_id)
        return [] if request is None else [self._finish(request, Update(request_id, finish_reason="abort"))]

    @torch.inference_mode()
    def step(self) -> list[Update]:
        step = self.scheduler.schedule()
        launched = self.runner.launch(step) if step.chunks or step.encode else None
        updates = self._fail(step, launched.failed_media) if launched and launched.failed_media else []
        previous, self._in_flight = self._in_flight, None
        if launched and launched.awaits_masks:
            # A mask depends on the last token. The device is busy with this step's forward pass meanwhile.
            updates += self._take_in_all(previous)
            previous = None
            self._sample_under_masks(launched)
        due, self._in_flight = (previous, launched) if self.overlap else (launched, None)
        return updates + self._take_in_all(due)

    def _sample_under_masks(self, launched: LaunchedStep) -> None:
        requests = (self.scheduler.find(chunk.request_id) for chunk in launched.chunks if chunk.samples)
        guides = {index: request.guide for index, request in enumerate(requests) if request and request.guide}
        self.runner.sample(launched, (list(guides), self.grammars.masks(list(guides.values()))) if guides else None)

    def _take_in_all(self, launched: LaunchedStep | None) -> list[Update]:
        # A request that ended while this step was in flight has nothing more to hear.
        pairs = (
            (self.scheduler.find(result.request_id), result) for result in (launched.results() if launched else ())
        )
        return [self._take_in(request, result) for request, result in pairs if request is not None]

    def _take_in(self, request: Request, result: ChunkResult) -> Update:
        sampling, detokenizer = request.sampling, self._detokenizers[request.id]
        text, reason, count = "", None, 0
        while reason is None and count < len(result.token_ids):
            token_id = result.token_ids[count]
            count += 1
            self.scheduler.append(request, token_id)
            if guide := request.guide:
                guide.accept(token_id)
                if guide.error:
                    error = f"The structured output couldn't be enforced: {guide.error}"
                    return self._finish(request, Update(request.id, finish_reason="invalid", error=error))
            if token_id not in sampling.end_token_ids:
                text += detokenizer.add(token_id, may_stop=request.num_output_tokens > sampling.min_tokens)
            if token_id in sampling.end_token_ids or detokenizer.stopped or (guide and guide.is_complete):
                reason = "stop"
            elif request.num_output_tokens == sampling.max_tokens:
                reason = "length"
        token_ids, scores, num_cached = result.token_ids[:count], result.scores[:count], request.num_cached_tokens or 0
        update = Update(request.id, text, token_ids, scores, result.prompt_scores, num_cached, reason)
        return update if reason is None else self._finish(request, update)

    def _fail(self, step: Step, reasons: dict[bytes, str]) -> list[Update]:
        updates = []
        for request in self.scheduler.retract(step, reasons):
            span = next(span for span in request.prompt.places if span.media.key in reasons)
            item = f"The {span.media.label} at position {span.start}"
            error = f"{item} could not be encoded: {reasons[span.media.key]}"
            updates.append(self._finish(request, Update(request.id, finish_reason="error", error=error)))
        return updates

    def _finish(self, request: Request, update: Update) -> Update:
        self.scheduler.remove(request)
        text = update.text + self._detokenizers.pop(request.id).flush()
        return update._replace(text=text, num_cached_tokens=request.num_cached_tokens or 0)
