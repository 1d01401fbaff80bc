"""The streaming API."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from inlaid.errors import InvalidRequest, brief
from inlaid.frontend import Frontend
from inlaid.outputs import RequestOutput
from inlaid.prompt import Prompt
from inlaid.sampling_params import SamplingParams
from inlaid.step import Update


@dataclass
class _Stream:
    request_ids: Sequence[int] = ()  # empty until it is in the engine
    aborted: bool = False


class AsyncLLM(Frontend):
    """A model that streams. Closing a stream, or cancelling the task that reads it, frees its request."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._streams: dict[str, _Stream] = {}

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        cache_salt: str | None = None,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Answer one conversation. Each output has the whole answer so far or, with `deltas`, only what is new."""
        build = partial(
            self._intake.from_chat,
            messages,
            mm_processor_kwargs=mm_processor_kwargs,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            cache_salt=cache_salt,
        )
        return self._stream(build, sampling_params, request_id, deltas)

    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continue one prompt, with no chat template. It streams as `chat` does."""
        return self._stream(partial(self._intake.from_prompt, prompt), sampling_params, request_id, deltas)

    async def abort(self, request_id: str) -> None:
        """End that request's stream, with the finish reason "abort". An id that isn't running is ignored."""
        if stream := self._streams.get(request_id):
            stream.aborted = True
            self._thread.abort(stream.request_ids)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _stream(
        self, build_prompt: Callable[[], Prompt], params: SamplingParams | None, name: str | None, deltas: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        stream, loop, has_news = _Stream(), asyncio.get_running_loop(), asyncio.Event()
        name = uuid.uuid4().hex if name is None else name
        if self._streams.setdefault(name, stream) is not stream:
            raise InvalidRequest(f"A request with the id {brief(name)} is already running.")

        def listen(update: Update) -> None:
            collector.inbox.append(update)
            if not has_news.is_set():
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(has_news.set)

        try:
            requests = await asyncio.wrap_future(self._prepare(build_prompt, params))
            collector = self._collector(requests, name)
            self._thread.submit(requests, listen)
            del requests
            stream.request_ids = collector.request_ids
            if stream.aborted:
                self._thread.abort(stream.request_ids)
            while stream.request_ids:
                await has_news.wait()
                has_news.clear()
                if collector.inbox:
                    output = collector.take(deltas=deltas)
                    if output.finished:
                        stream.request_ids = ()
                    yield output
        finally:
            self._thread.abort(stream.request_ids)
            del self._streams[name]
