"""What `LLM` and `AsyncLLM` share: an engine on its thread, and workers that prepare requests for it."""

import os
import random
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from inlaid.collector import Collector
from inlaid.config import EngineConfig
from inlaid.engine import Engine
from inlaid.engine_thread import EngineThread
from inlaid.errors import InvalidRequest
from inlaid.gc_pause import gc_paused
from inlaid.inputs.intake import Intake
from inlaid.inputs.requests import RequestFactory
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.registry import find_family
from inlaid.prompt import Prompt
from inlaid.request import Request
from inlaid.sampling_params import SamplingParams

NUM_INTAKE_THREADS = 8


class Frontend:
    @gc_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Load `model`, a hub name or a folder. The options are listed in docs/python-api.md."""
        config = EngineConfig(**options)
        self._checkpoint = checkpoint = Checkpoint(os.fspath(model))
        processor = find_family(checkpoint).processor_class(checkpoint)
        self._thread = EngineThread(partial(Engine, checkpoint, processor, config))
        self._workers = ThreadPoolExecutor(NUM_INTAKE_THREADS, thread_name_prefix="inlaid-intake")
        self._close = weakref.finalize(self, _shut_down, self._thread, self._workers)

        self._capacity, vocabulary = self._thread.engine.capacity, self._thread.engine.vocabulary
        self._intake = Intake(checkpoint, processor, self._capacity, config.mm_processor_kwargs)
        self._factory = RequestFactory(checkpoint.generation_defaults, processor.vocab_size, self._capacity)
        self._spell = cache(lambda token_id: vocabulary.decode([token_id]))
        self._lock = threading.Lock()
        self._seeds = random.Random(config.seed)
        self._num_requests = 0

    def get_tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._checkpoint.tokenizer

    def close(self) -> None:
        """Stop the engine and free its memory. Requests that are still open raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, build_prompt: Callable[[], Prompt], params: SamplingParams | None) -> Future[list[Request]]:
        """Decode, tokenise and check a request on a worker thread."""
        self._thread.check_running()
        if params is not None and not isinstance(params, SamplingParams):
            raise InvalidRequest(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        snapshot = SamplingParams() if params is None else replace(params)  # checks it again, too
        with self._lock:
            request_ids = range(self._num_requests, self._num_requests + snapshot.n)
            self._num_requests += snapshot.n
            spare_seed = self._seeds.getrandbits(64)
        factory = self._factory

        def prepare() -> list[Request]:
            try:
                return factory.make(build_prompt(), snapshot, request_ids, spare_seed)
            except InvalidRequest as error:
                reason = str(error)
            raise InvalidRequest(reason)  # a new one, since the first one's frames hold the decoded media

        return self._workers.submit(prepare)

    def _collector(self, requests: Sequence[Request], name: str | None = None) -> Collector:
        return Collector(str(requests[0].id) if name is None else name, requests, self._spell)


def _shut_down(thread: EngineThread, workers: ThreadPoolExecutor) -> None:
    thread.close()
    workers.shutdown(wait=False)
