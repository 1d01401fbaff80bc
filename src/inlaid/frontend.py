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

NUM_INTAKE_THREADS = 128  # started as needed; most of so many would be waiting for downloads


class Frontend:
    @gc_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Load `model`, a hub name or a folder. The options are listed in docs/python-api.md."""
        config = EngineConfig.of(options)
        checkpoint = Checkpoint(os.fspath(model))
        readers = find_family(checkpoint, config).readers(checkpoint)
        self._thread = EngineThread(partial(Engine, checkpoint, readers, config))
        self._workers = ThreadPoolExecutor(NUM_INTAKE_THREADS, thread_name_prefix="inlaid-intake")
        self._close = weakref.finalize(self, _shut_down, self._thread, self._workers)

        engine = self._thread.engine
        self._capacity, self._spell = engine.capacity, cache(engine.vocabulary.spell)
        self._intake = Intake(checkpoint, readers, config, engine.capacity, engine.dtype)
        self._factory = RequestFactory(checkpoint, engine.capacity)
        self._callers_tokenizer = cache(checkpoint.load_tokenizer)
        self._lock = threading.Lock()
        self._seeds = random.Random(config.seed)
        self._num_requests = 0

    def get_tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._callers_tokenizer()

    def close(self) -> None:
        """Stop the engine and free its memory. Requests that are still open raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, build_prompt: Callable[[], Prompt], params: SamplingParams, name: str | None = None
    ) -> Future[list[Request]]:
        """Decode, tokenise and check a request on a worker thread."""
        self._thread.check_running()
        with self._lock:
            request_ids = range(self._num_requests, self._num_requests + params.n)
            self._num_requests += params.n
            spare_seed = self._seeds.getrandbits(64)
        factory, name = self._factory, str(request_ids[0]) if name is None else name

        def prepare() -> list[Request]:
            try:
                return factory.make(build_prompt(), params, request_ids, name, spare_seed)
            except InvalidRequest as error:
                reason = str(error)
            raise InvalidRequest(reason)  # a new one, since the first one's frames hold the decoded media

        return self._workers.submit(prepare)

    def _collector(self, requests: Sequence[Request]) -> Collector:
        return Collector(requests, self._spell)


def checked_copy(params: SamplingParams | None) -> SamplingParams:
    if params is not None and not isinstance(params, SamplingParams):
        raise InvalidRequest(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
    return SamplingParams() if params is None else replace(params)


def _shut_down(thread: EngineThread, workers: ThreadPoolExecutor) -> None:
    thread.close()
    workers.shutdown(wait=False)
