"""`LLM` and `MultimodalEncoder` are the blocking API."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from functools import partial, reduce
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from tqdm.auto import tqdm

from inlaid import compat
from inlaid.core.engine_request import MAX_PRIORITY, EngineCoreRequest
from inlaid.core.record import RequestRecord
from inlaid.core.step import EngineOutput
from inlaid.disaggregated_params import DisaggregatedParams
from inlaid.errors import EngineError, ErrorPrefix, InvalidRequest, check_integer
from inlaid.frontend.base import Frontend, checked_copy, with_prompt_flags
from inlaid.frontend.output_processor import OutputProcessor
from inlaid.frontend.pooling import ONE_STEP, as_inputs, with_dimensions
from inlaid.frontend.pooling_outputs import compare
from inlaid.frontend.request import FrontendRequest
from inlaid.frontend.speech_job import SpeechOptions
from inlaid.frontend.transcriber import join_transcriptions
from inlaid.host.budget import Stage
from inlaid.inputs.data import ChatInput, PoolingInput, PoolingOptions, PromptInput, RequestInput
from inlaid.inputs.decoder_pool import NUM_DECODERS
from inlaid.inputs.prompt_parser import as_items
from inlaid.inputs.snapshot import snapshot, wait_for_callers_stream
from inlaid.lora_request import LoRARequest
from inlaid.outputs import Transcription
from inlaid.pooling_params import PoolingParams
from inlaid.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Handoffs = DisaggregatedParams | Sequence[DisaggregatedParams | None] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None
Outcomes = Generator[tuple[int, Any], None, None]  # Each is a prompt's index, and its output or error.

NUM_RECORDINGS_AT_ONCE = 64
# Prompts are submitted this many steps' worth of tokens ahead, since a first token arrives two steps after its step was
# scheduled.
STEPS_AHEAD = 4
MIN_PROMPTS_AHEAD = 16
OUTPUTS_PER_WAKEUP = 16
BUDGET_CHECK_SECONDS = 0.05


class LLM(Frontend):
    """An `LLM` answers lists of prompts. Several threads may call it at once, and they share its batches."""

    @compat.accepts_foreign(compat.CALL_ARGUMENTS)
    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        cache_salt: str | None = None,
        disaggregated_params: Handoffs = None,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        return_exceptions: bool = False,
        use_tqdm: bool = True,
    ) -> list[Any]:
        """Answer a conversation, or a list of them. Returns a `RequestOutput` for each, in order."""
        is_list = isinstance(messages, list | tuple) and any(isinstance(entry, list | tuple) for entry in messages)
        conversations = messages if is_list or messages == [] else [messages]
        handoffs = _handoff_list(disaggregated_params, len(conversations))
        chat_template_kwargs = with_prompt_flags(chat_template_kwargs, add_generation_prompt, continue_final_message)
        inputs = [
            ChatInput(
                messages=conversation,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                cache_salt=cache_salt,
                handoff=handoff,
            )
            for conversation, handoff in zip(conversations, handoffs, strict=True)
        ]
        return self._run(inputs, sampling_params, lora_request, priority, return_exceptions, use_tqdm)

    @compat.accepts_foreign(compat.CALL_ARGUMENTS)
    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        disaggregated_params: Handoffs = None,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        return_exceptions: bool = False,
        use_tqdm: bool = True,
    ) -> list[Any]:
        """Continue a prompt, or a list of them, with no chat template. Returns a `RequestOutput` for each, in order."""
        is_list = (
            isinstance(prompts, Iterable)
            and not isinstance(prompts, str | bytes | Mapping)
            and not hasattr(prompts, "shape")
        )
        if is_list and not isinstance(prompts, Sequence):  # A generator may fill the same buffer each time.
            prompts = map(snapshot, prompts)
        prompt_list = list(prompts) if is_list else [prompts]
        handoffs = _handoff_list(disaggregated_params, len(prompt_list))
        inputs = [PromptInput(prompt, handoff) for prompt, handoff in zip(prompt_list, handoffs, strict=True)]
        return self._run(inputs, sampling_params, lora_request, priority, return_exceptions, use_tqdm)

    @compat.accepts_foreign(compat.POOLING_ARGUMENTS)
    def embed(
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
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        return_exceptions: bool = False,
        use_tqdm: bool = True,
    ) -> list[Any]:
        """Embed a text, an item, a prompt or a conversation, or a list of them.

        Returns an `EmbeddingRequestOutput` for each, in order.
        """
        options = PoolingOptions(
            instruction, mm_processor_kwargs, chat_template_kwargs, cache_salt, prompt_name, add_special_tokens
        )
        inputs = self._pooling.embed_inputs(as_inputs(prompts), with_dimensions(pooling_params, dimensions), options)
        return self._run(inputs, ONE_STEP, lora_request, priority, return_exceptions, use_tqdm)

    @compat.accepts_foreign(compat.POOLING_ARGUMENTS)
    def score(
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
        return_exceptions: bool = False,
        use_tqdm: bool = True,
    ) -> list[Any]:
        """Score documents against one query, or each against its own. Returns a `ScoringRequestOutput` for each."""
        options = PoolingOptions(instruction, mm_processor_kwargs, chat_template_kwargs, cache_salt)
        queries, inputs = self._pooling.score_inputs(as_inputs(query), as_inputs(documents), pooling_params, options)
        with ErrorPrefix("The query"):
            embedded = self._run(queries, ONE_STEP, lora_request, priority, False, use_tqdm) if queries else []
        to_score = partial(compare, embedded)
        return self._run(inputs, ONE_STEP, lora_request, priority, return_exceptions, use_tqdm, to_score)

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
        return_exceptions: bool = False,
        use_tqdm: bool = True,
    ) -> list[Any]:
        """Transcribe a recording of any length, or a list of them. Returns a `Transcription` for each, in order."""
        options = SpeechOptions(language, task, prompt, timestamps, temperature, seed, cache_salt, word_timestamps)
        recordings = as_items("audio", audio) if audio is not None else [None]
        wait_for_callers_stream()
        return _gather(self._transcriptions(recordings, options), len(recordings), return_exceptions, use_tqdm)

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix cache, and return True. While another thread's request is running, return False instead."""
        return self._reset_prefix_cache()

    def _transcriptions(self, recordings: Sequence[Any], options: SpeechOptions) -> Outcomes:
        """Yield each recording's index and outcome as it ends. Closing the generator cancels the rest."""

        def transcribe_whole(recording: Any) -> Transcription | None:
            with closing(self._transcribe(recording, options, RequestRecord())) as deltas:
                return reduce(join_transcriptions, deltas, None)

        queued = iter(enumerate(recordings))
        running: dict[Future[Any], int] = {}
        try:
            while True:
                for index, recording in islice(queued, NUM_RECORDINGS_AT_ONCE - len(running)):
                    self._engine_client.check_running()
                    running[self._on_input_thread(partial(transcribe_whole, recording))] = index
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    is_refused = isinstance(future.exception(), InvalidRequest | EngineError)
                    yield running.pop(future), future.exception() if is_refused else future.result()
        finally:
            for future in running:
                future.cancel()

    def _run(
        self,
        inputs: Sequence[RequestInput | PoolingInput],
        params: Params,
        lora_request: LoRARequests,
        priority: Priorities,
        return_exceptions: bool,
        use_tqdm: bool,
        convert: Callable[[int, Any], Any] | None = None,
    ) -> list[Any]:
        params_list = _one_for_each(params, len(inputs), "SamplingParams")
        priorities = _one_for_each(0 if priority is None else priority, len(inputs), "priorities")
        lora_requests = _one_for_each(lora_request, len(inputs), "LoRARequests")
        wait_for_callers_stream()
        outcomes = self._outcomes(inputs, params_list, priorities, lora_requests)
        if convert:
            outcomes = _converted(outcomes, convert)
        return _gather(outcomes, len(inputs), return_exceptions, use_tqdm)

    def _outcomes(
        self,
        inputs: Sequence[RequestInput | PoolingInput],
        params: Sequence[Any],
        priorities: Sequence[Any],
        lora_requests: Sequence[Any],
    ) -> Outcomes:
        """Yield each prompt's index and outcome as it ends. Closing the generator aborts the rest.

        Each turn of the loop does one of three things: it starts to process an input, on an input thread; it submits
        a processed one to the engine; or it waits for news. Prompts enter in order of priority, and only a little ahead
        of the engine. A long list then doesn't hold all its pixels, and processing it doesn't keep the interpreter lock
        from the engine.
        """
        priorities = [check_integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY) for priority in priorities]
        queued = deque(sorted(range(len(inputs)), key=priorities.__getitem__))
        requests: dict[int, FrontendRequest] = {}  # This has those that haven't been submitted yet.
        # No local may name one of these futures or its result, since that would keep the prompt's pixels alive.
        processing: dict[int, Future[EngineCoreRequest]] = {}
        running: dict[int, OutputProcessor] = {}
        pending_lengths: dict[int, int] = {}  # This has the length of each running prompt with no output yet.
        num_finished: Counter[int] = Counter()  # This counts each prompt's finished answers.
        max_pending_tokens = STEPS_AHEAD * self._capacity.max_num_batched_tokens
        has_had_output = False
        # A wake-up has a prompt's index and whether one of its answers finished, or is None for a processed input.
        wakeups: SimpleQueue[tuple[int, bool] | None] = SimpleQueue()
        start = self._on_input_thread if len(inputs) > 1 else self._on_this_thread
        try:
            while queued or processing or running:
                # At first the device has nothing queued, so the engine can't spare the interpreter lock.
                max_processing = 2 * NUM_DECODERS if has_had_output else NUM_DECODERS - len(pending_lengths)
                can_submit = len(pending_lengths) < MIN_PROMPTS_AHEAD or (
                    len(pending_lengths) < 2 * self._capacity.max_num_seqs
                    and sum(pending_lengths.values()) < max_pending_tokens
                )
                index = self._next_processed(processing) if can_submit else None
                try:
                    if queued and len(processing) < max_processing:
                        index = queued.popleft()
                        request = FrontendRequest(inputs[index], checked_copy(params[index]), priorities[index])
                        request.lora_request = lora_requests[index]
                        self._register(request)
                        requests[index] = request
                        processing[index] = start(partial(self._process, request))
                        processing[index].add_done_callback(lambda _: wakeups.put(None))
                    elif index is not None:
                        on_output = _Wakeups(index, wakeups.put)
                        running[index] = self._submit(requests.pop(index), processing.pop(index).result(), on_output)
                        pending_lengths[index] = len(running[index].prompt_token_ids)
                    elif wakeup := _next_wakeup(wakeups, BUDGET_CHECK_SECONDS if processing else None):
                        index, has_finished = wakeup
                        running[index].absorb_until_error()
                        has_had_output = True
                        pending_lengths.pop(index, None)
                        if has_finished:
                            num_finished[index] += 1
                        if num_finished[index] == len(running[index].request_ids):
                            del num_finished[index]
                            yield index, running.pop(index).take()
                except (InvalidRequest, EngineError) as error:
                    assert index is not None
                    yield index, error.with_traceback(None)  # The traceback would keep this frame alive.
        finally:
            for index in requests:
                if index in processing:
                    processing[index].cancel()
                requests[index].context.close()
            self._engine_client.abort(
                [request_id for output_processor in running.values() for request_id in output_processor.request_ids]
            )

    def _next_processed(self, processing: Mapping[int, Future[EngineCoreRequest]]) -> int | None:
        """Return the index of the processed prompt to submit next, if there is one.

        That is the first. But if anything waits for the memory that later prompts hold, those may go ahead of it.
        """
        for index, future in processing.items():
            if future.done():
                return index
            if not any(self._budget.usage(stage).num_waiting for stage in (Stage.PIXELS, Stage.SEQUENCES)):
                break
        return None


class _Wakeups:
    """This listener wakes the caller's loop at a prompt's first output, and when each of its answers finishes.

    It also does so now and then in between, so that outputs are processed while the device is busy.
    """

    def __init__(self, index: int, wake: Callable[[tuple[int, bool]], None]) -> None:
        self._index = index
        self._wake = wake
        self._num_outputs = 0

    def __call__(self, engine_output: EngineOutput) -> None:
        self._num_outputs += 1
        # Prompts take turns, since a burst of work would keep the interpreter lock from the engine.
        is_own_turn = (self._index + self._num_outputs) % OUTPUTS_PER_WAKEUP == 0
        if engine_output.finish_reason or self._num_outputs == 1 or is_own_turn:
            self._wake((self._index, bool(engine_output.finish_reason)))


def _next_wakeup(wakeups: SimpleQueue[tuple[int, bool] | None], timeout: float | None) -> tuple[int, bool] | None:
    try:
        return wakeups.get(timeout=timeout)
    except Empty:
        return None


class MultimodalEncoder(LLM):
    """A `MultimodalEncoder` runs only a model's towers.

    Its outputs have no text, but have `disaggregated_params` for the next worker.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options | {"role": "encoder"})


def _handoff_list(handoffs: Handoffs, num_prompts: int) -> Sequence[Any]:
    if isinstance(handoffs, DisaggregatedParams) and handoffs.holds_a_lease and num_prompts > 1:
        raise InvalidRequest(f"A hand-off is for one prompt, so {num_prompts} prompts need a list of them.")
    return _one_for_each(handoffs, num_prompts, "DisaggregatedParams")


def _one_for_each(given: Any, num_prompts: int, plural: str) -> Sequence[Any]:
    """Return a value for each prompt, from a list of them or from one for all."""
    values = given if isinstance(given, Sequence) and not isinstance(given, str | bytes) else [given] * num_prompts
    if len(values) != num_prompts:
        raise InvalidRequest(f"There are {num_prompts} prompts but {len(values)} {plural}.")
    return values


def _converted(outcomes: Outcomes, convert: Callable[[int, Any], Any]) -> Outcomes:
    """Convert each output as it comes, so that a long list's outputs aren't all held at once."""
    with closing(outcomes):
        for index, outcome in outcomes:
            yield index, outcome if isinstance(outcome, Exception) else convert(index, outcome)


def _gather(outcomes: Outcomes, count: int, return_exceptions: bool, use_tqdm: bool) -> list[Any]:
    """Return the outcomes in order. If this raises, it first releases the hand-offs that the caller won't get."""
    outputs: list[Any] = [None] * count
    progress = tqdm(total=count, unit="prompt", delay=2, disable=None if use_tqdm else True, leave=False)
    with ExitStack() as on_failure, progress, closing(outcomes):
        for index, outcome in outcomes:
            if isinstance(outcome, Exception) and not return_exceptions:
                raise type(outcome)(f"Prompt {index}: {outcome}" if count > 1 else str(outcome))
            outputs[index] = outcome
            handoff = getattr(outcome, "disaggregated_params", None)
            if handoff:
                on_failure.callback(Frontend.release, handoff)
            progress.update()
        on_failure.pop_all()
    return outputs
