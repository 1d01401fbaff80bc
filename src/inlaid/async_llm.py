"""`AsyncLLM` is the streaming API."""

import asyncio
import contextlib
import os
import uuid
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from inlaid import compat
from inlaid.core.record import RequestRecord
from inlaid.core.step import EngineOutput
from inlaid.disaggregated_params import DisaggregatedParams
from inlaid.errors import EngineError, InvalidRequest, brief, raise_if_cancelled
from inlaid.frontend.base import Frontend, checked_copy, with_prompt_flags
from inlaid.frontend.output_processor import OutputProcessor
from inlaid.frontend.pooling import ONE_STEP, ScoreInputs, as_inputs, with_dimensions
from inlaid.frontend.pooling_call import PoolingCall
from inlaid.frontend.reply_memory import ReplyMemory, output_bytes
from inlaid.frontend.request import FrontendRequest
from inlaid.frontend.speech_job import SpeechOptions
from inlaid.frontend.transcriber import join_transcriptions
from inlaid.host.shared_threads import SharedThreads
from inlaid.inputs.data import ChatInput, PoolingInput, PoolingOptions, PromptInput
from inlaid.inputs.snapshot import snapshot
from inlaid.lora_request import LoRARequest
from inlaid.outputs import CompletionOutput, EmbeddingRequestOutput, RequestOutput, ScoringRequestOutput, Transcription
from inlaid.pooling_params import PoolingParams
from inlaid.sampling_params import RequestOutputKind, SamplingParams

MAX_INLINE_BYTES = 2**16  # Up to this much output is processed on the event loop, where it takes about a millisecond.
MAX_SLICE_BYTES = 2**19  # More is processed on a thread, this much at a time, so that large replies take turns.
MAX_PROCESSING = 2  # of one group's prompts at a time, since each input thread competes with the loop for the GIL

output_thread = SharedThreads(1, "inlaid-output")  # More would only compete for the GIL.


@dataclass
class StreamGroup:
    """The streams of one reply, which has one for each of its prompts, share its memory and its input threads."""

    memory: ReplyMemory = field(default_factory=ReplyMemory)
    on_submitted: Callable[[], None] = lambda: None
    turns: asyncio.Semaphore = field(default_factory=partial(asyncio.Semaphore, MAX_PROCESSING))


@dataclass
class _Stream:
    """A stream holds the state of one streamed reply, from the call until its last output."""

    request: FrontendRequest
    group: StreamGroup
    error: Exception | None = None  # This is set if the outputs outgrow the reply's memory.
    request_ids: Sequence[int] = ()  # These are set only while the requests are in the engine.
    aborted: bool = False
    ready: asyncio.Event = field(default_factory=asyncio.Event)  # This is set when the reader has something to do.


class _Waker:
    """A waker sets an event loop's events from another thread, with one system call for a whole step's worth."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._is_scheduled = False

    def wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False
        while self._due:
            self._due.popleft().set()


class AsyncLLM(Frontend):
    """An `AsyncLLM` streams its answers. Closing a stream, or cancelling the task that reads it, frees its request."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        # The references are weak, since a stream that is never read has no chance to remove itself.
        self._streams: weakref.WeakValueDictionary[str | None, _Stream] = weakref.WeakValueDictionary()
        self._wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = weakref.WeakKeyDictionary()

    @compat.accepts_foreign(compat.CALL_ARGUMENTS)
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        cache_salt: str | None = None,
        disaggregated_params: DisaggregatedParams | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Answer one conversation. Each output has the whole answer so far or, with `deltas`, only what is new."""
        chat_template_kwargs = with_prompt_flags(chat_template_kwargs, add_generation_prompt, continue_final_message)
        chat = ChatInput(
            messages=snapshot(messages),
            mm_processor_kwargs=snapshot(mm_processor_kwargs),
            chat_template_kwargs=snapshot(chat_template_kwargs),
            tools=snapshot(tools),
            cache_salt=cache_salt,
            handoff=snapshot(disaggregated_params),
        )
        request = FrontendRequest(chat, checked_copy(sampling_params), priority, request_id, lora_request=lora_request)
        return self._open(request, deltas)

    @compat.accepts_foreign(compat.CALL_ARGUMENTS)
    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        disaggregated_params: DisaggregatedParams | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        deltas: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continue one prompt, with no chat template. The outputs are streamed as in `chat`."""
        prompt_input = PromptInput(snapshot(prompt), snapshot(disaggregated_params))
        request = FrontendRequest(
            prompt_input, checked_copy(sampling_params), priority, request_id, lora_request=lora_request
        )
        return self._open(request, deltas)

    @compat.accepts_foreign(compat.POOLING_ARGUMENTS)
    async def embed(
        self,
        prompts: Any,
        *,
        dimensions: int | None = None,
        instruction: str | None = None,
        prompt_name: str | None = None,
        pooling_params: PoolingParams | None = None,
        add_special_tokens: bool | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> list[EmbeddingRequestOutput]:
        """Embed what `LLM.embed` takes, and return the same list. Cancelling this frees its requests."""
        options = PoolingOptions(
            instruction, mm_processor_kwargs, chat_template_kwargs, cache_salt, prompt_name, add_special_tokens
        )
        params = with_dimensions(pooling_params, dimensions)
        inputs = self._pooling.embed_inputs(snapshot(as_inputs(prompts)), params, snapshot(options))
        return await self._pooling_call(priority, lora_request).run(ScoreInputs([], inputs), "prompts")

    @compat.accepts_foreign(compat.POOLING_ARGUMENTS)
    async def score(
        self,
        query: Any,
        documents: Any,
        *,
        instruction: str | None = None,
        pooling_params: PoolingParams | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> list[ScoringRequestOutput]:
        """Score what `LLM.score` takes, and return the same list. Cancelling this frees its requests."""
        options = snapshot(PoolingOptions(instruction, mm_processor_kwargs, chat_template_kwargs, cache_salt))
        queries = snapshot(as_inputs(query))
        inputs = self._pooling.score_inputs(queries, snapshot(as_inputs(documents)), pooling_params, options)
        return await self._pooling_call(priority, lora_request).run(inputs, "documents")

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        timestamps: bool = False,
        word_timestamps: bool = False,
        temperature: float = 0.0,
        seed: int | None = None,
        cache_salt: str | None = None,
        deltas: bool = False,
    ) -> AsyncGenerator[Transcription, None]:
        """Transcribe one recording. Each window gives an output: all so far or, with `deltas`, only what is new."""
        options = SpeechOptions(language, task, prompt, timestamps, temperature, seed, cache_salt, word_timestamps)
        return self._stream_speech(self._transcribe(snapshot(audio), options, RequestRecord()), deltas)

    async def abort(self, request_id: str) -> None:
        """End a request's stream, with the finish reason "abort". An id that isn't running is ignored."""
        stream = self._streams.get(request_id)
        if stream:
            stream.aborted = True
            stream.ready.set()
            self._engine_client.abort(stream.request_ids)

    async def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache, and return True. While a request is running, return False instead."""
        return await asyncio.to_thread(self._reset_prefix_cache)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _open(
        self, request: FrontendRequest, deltas: bool, group: StreamGroup | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Register a stream under its request's name. Its input isn't processed until the stream is first read."""
        if request.name is None:
            request.name = uuid.uuid4().hex
        stream = _Stream(request, group or StreamGroup())
        if self._streams.setdefault(request.name, stream) is not stream:
            raise InvalidRequest(f"A request with the id {brief(request.name)} is already running.")
        return self._stream(stream, deltas or request.params.output_kind is RequestOutputKind.DELTA)

    def _pooling_call(
        self,
        priority: int,
        lora_request: LoRARequest | None = None,
        record: RequestRecord | None = None,
        memory: ReplyMemory | None = None,
    ) -> PoolingCall:
        """Return a call whose requests share one record, one reply's memory and a few input threads."""
        group = StreamGroup(memory or ReplyMemory())
        shared_record = record or RequestRecord()

        def open_stream(request_input: PoolingInput, is_sibling: bool) -> AsyncGenerator[Any, None]:
            request = FrontendRequest(
                request_input, ONE_STEP, priority, None, shared_record, is_sibling, lora_request=lora_request
            )
            return self._open(request, deltas=False, group=group)

        return PoolingCall(open_stream, self._on_input_thread, group.memory, 2 * self._capacity.max_num_seqs)

    async def _stream_speech(
        self, windows: Generator[Transcription, None, None], deltas: bool
    ) -> AsyncGenerator[Transcription, None]:
        """Run the blocking generator `windows` on an input thread, and stream what it yields."""
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Transcription | None] = asyncio.Queue()  # None marks the end.

        def send_to_loop(delta: Transcription | None) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, delta)

        def transcribe_windows() -> None:
            with contextlib.closing(windows):
                for delta in windows:
                    send_to_loop(delta)
                    raise_if_cancelled()

        self._engine_client.check_running()
        transcribing = self._on_input_thread(transcribe_windows)
        so_far: Transcription | None = None
        try:
            transcribing.add_done_callback(lambda _: send_to_loop(None))
            while delta := await inbox.get():
                num_sent_chars = len(so_far.text) if so_far else 0
                so_far = join_transcriptions(so_far, delta)
                yield replace(delta, text=so_far.text[num_sent_chars:]) if deltas else so_far
            transcribing.result()
        finally:
            transcribing.cancel()
            del transcribing  # Its error's traceback holds this frame.

    async def _stream(self, stream: _Stream, deltas: bool) -> AsyncGenerator[RequestOutput, None]:
        """Process a stream's request, submit it, and yield its outputs. Leaving early aborts it."""
        loop = asyncio.get_running_loop()
        request = stream.request
        ready = stream.ready
        is_final_only = request.params.output_kind is RequestOutputKind.FINAL_ONLY
        waker = self._wakers.setdefault(loop, _Waker())
        wake = partial(waker.wake, loop, ready)

        def on_output(engine_output: EngineOutput) -> None:
            if stream.error is None:
                try:
                    stream.group.memory.add(unread=output_bytes(engine_output))
                except (InvalidRequest, EngineError) as error:
                    # The reader may be stuck behind its client, so it can't be left to stop the engine.
                    stream.error = error.with_traceback(None)
                    self._engine_client.abort(request.request_ids)
            if not ready.is_set():
                wake()

        processing = None
        try:
            self._register(request)
            async with stream.group.turns:
                processing = self._on_input_thread(partial(self._process_and_submit, request, on_output))
                processing.add_done_callback(lambda _: wake())
                while not (processing.done() or stream.aborted):
                    await ready.wait()
                    ready.clear()
            if stream.aborted:
                yield _aborted_early(request)
                return
            output_processor = processing.result()
            stream.request_ids = output_processor.request_ids
            processing = None
            stream.group.on_submitted()
            while stream.request_ids:
                if stream.error is not None:
                    raise type(stream.error)(*stream.error.args)  # Raising the stream's own would make a cycle.
                if not output_processor.inbox:
                    await ready.wait()
                    ready.clear()
                    continue
                output = await _take_output(output_processor, stream.group.memory, deltas and not is_final_only)
                if output.finished:
                    stream.request_ids = ()
                if output.finished or not is_final_only:
                    yield output
        finally:
            if processing is not None:
                processing.cancel()
                request.context.close()
                stream.request_ids = request.request_ids  # It may have been submitted meanwhile.
                del processing  # Its error's traceback holds this frame.
            self._engine_client.abort(stream.request_ids)
            self._streams.pop(request.name, None)


async def _take_output(output_processor: OutputProcessor, memory: ReplyMemory, deltas: bool) -> RequestOutput:
    """Take the next slice of a request's outputs, on a thread if its reply has much that is unread."""
    # The first output is looked at too, since it is in the inbox a moment before it is counted.
    if max(memory.num_unread_bytes, output_bytes(output_processor.inbox[0])) <= MAX_INLINE_BYTES:
        num_bytes = output_processor.absorb(MAX_INLINE_BYTES)
    else:
        num_bytes = await asyncio.wrap_future(output_thread.submit(output_processor.absorb, MAX_SLICE_BYTES))
    memory.add(unread=-num_bytes)
    return output_processor.take_absorbed(deltas=deltas)


def _aborted_early(request: FrontendRequest) -> RequestOutput:
    """Return the only output of a request that was aborted before it reached the engine."""
    assert request.name is not None
    outputs = [
        CompletionOutput(index=index, text="", token_ids=[], finish_reason="abort", logprobs=None)
        for index in range(request.params.n)
    ]
    return RequestOutput(
        request_id=request.name,
        prompt_token_ids=[],
        prompt_logprobs=None,
        num_cached_tokens=0,
        outputs=outputs,
        finished=True,
    )
