"""OpenAI's API with no transport: bodies in, replies out. The server and `inlaid batch` both call it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from inlaid.async_llm import AsyncLLM
from inlaid.config import Access, EngineConfig
from inlaid.disaggregated_params import CONTEXT_ONLY, DisaggregatedParams
from inlaid.engine_host import EngineHost
from inlaid.engine_process import EngineProcess
from inlaid.errors import EngineError, InvalidRequest, LeaseEnded, Naming, brief, without_frames
from inlaid.grammar import THINKING_TAGS
from inlaid.inputs.payloads import read_tensor
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.readers import Reader
from inlaid.outputs import RequestOutput, Transcription
from inlaid.prompt import Prompt
from inlaid.sampling_params import SamplingParams
from inlaid.server import schema, speech
from inlaid.server.backend import CHAT, TOKENIZE, Chunks
from inlaid.server.markup import END_CALL, MarkupParser, call_grammar
from inlaid.server.metrics import Metrics
from inlaid.server.replies import ChatReply, CompletionReply, Json, Reply


class UnknownModel(InvalidRequest):
    pass


class Job(NamedTuple):
    body: schema.Generation
    builders: list[Callable[[], Prompt]]  # emptied when it starts, since they hold the request's media
    params: SamplingParams
    reply: Reply


class Service(AsyncLLM):
    def __init__(self, model: str, name: str, access: Access, options: Mapping[str, Any]) -> None:
        self.name, self._access = name, access
        super().__init__(model, **options)
        # Few, since parsing holds the interpreter lock, and each thread that wants it delays the event loop.
        self._parsers = ThreadPoolExecutor(2, thread_name_prefix="inlaid-parser")
        self.metrics = Metrics(name, lambda: self._host.stats)
        self.max_model_len = self._capacity.max_model_len
        self._may_think = THINKING_TAGS[0] in self._vocabulary.added_spellings

    def _start_engine(self, checkpoint: Checkpoint, readers: Mapping[str, Reader], config: EngineConfig) -> EngineHost:
        return EngineProcess(checkpoint.name, config)

    @property
    def stop_reason(self) -> str | None:
        return self._host.stop_reason

    async def card(self) -> Json:
        return {"id": self.name, "max_model_len": self.max_model_len, "transcribes": self._transcriber is not None}

    def render_metrics(self) -> bytes:
        return self.metrics.render()

    async def reply(self, route: str, body: Any, content_type: bytes, arrival: float) -> Json | str | Chunks:
        bodies = [body]  # so that this frame doesn't hold its media while it is answered
        del body
        if route == TOKENIZE:
            return await self.tokenize(bodies.pop())
        if task := speech.TASK_OF_ROUTE.get(route):
            return await self.hear(task, content_type, bodies.pop(), arrival)
        is_light = route == CHAT and _is_light(bodies[0])
        job = self._plan_chat(bodies.pop()) if is_light else await self.plan(route, bodies.pop())
        return self.chunks(job, arrival) if job.body.stream else await self.whole(job, arrival)

    async def plan(self, route: str, body: Any) -> Job:
        return await self._off_loop(partial(self._plan_chat if route == CHAT else self._plan_completion, body))

    async def tokenize(self, raw: Any) -> Json:
        build = await self._off_loop(partial(self._plan_tokenize, raw))
        prompt = await asyncio.wrap_future(self._on_worker(build))
        token_ids = prompt.token_ids.tolist()
        return {"count": len(prompt), "max_model_len": self.max_model_len, "tokens": token_ids, "spans": _spans(prompt)}

    async def hear(self, task: str, content_type: bytes, body: bytes, arrival: float) -> Json | str | Chunks:
        """A form's reply, or its stream of events."""
        form = await self._off_loop(partial(speech.parse_form, content_type, body))
        del body
        self._check_model(form.model)
        stream = self._measured(self.transcribe(form.file, task=task, **form.options()), arrival)
        if form.stream:
            return speech.events(stream)
        async with aclosing(stream):
            async for so_far in stream:
                heard = so_far
        return speech.whole_reply(form, task, heard)

    async def whole(self, job: Job, arrival: float) -> Json:
        async with aclosing(self._choices(job, arrival)) as stream:
            return job.reply.whole([choice async for choices in stream for choice in choices])

    async def chunks(self, job: Job, arrival: float) -> AsyncGenerator[list[Json], None]:
        """Each chunk has one choice, as OpenAI's do."""
        options = job.body.stream_options
        async with aclosing(self._choices(job, arrival)) as stream:
            async for choices in stream:
                yield [job.reply.chunk([choice], with_usage=bool(options.continuous_usage_stats)) for choice in choices]
        if options.include_usage:
            yield [job.reply.chunk([], with_usage=True)]

    async def _off_loop(self, work: Callable[[], Any]) -> Any:
        self._host.check_running()
        try:
            return await asyncio.wrap_future(self._parsers.submit(without_frames, work))
        finally:
            del work  # it holds the body, and an error's traceback holds this frame

    async def _measured(
        self, stream: AsyncGenerator[Transcription, None], arrival: float
    ) -> AsyncGenerator[Transcription, None]:
        num_counted = 0
        async with aclosing(stream):
            async for heard in stream:
                self.metrics.generation_tokens.inc(sum(len(each.token_ids) for each in heard.segments[num_counted:]))
                num_counted = len(heard.segments)
                yield heard
        self.metrics.whole_request.observe(time.perf_counter() - arrival)

    async def _choices(self, job: Job, arrival: float) -> AsyncGenerator[list[Json], None]:
        names = [job.reply.id + f"-{index}" * bool(index) for index in range(len(job.builders))]
        streams = [self._open(job.builders.pop(0), job.params, name, deltas=True) for name in names]
        last_times: dict[int, float] = {}
        async with aclosing(_merged(streams)) as outputs:
            async for index, output in outputs:
                if counts := [len(answer.token_ids) for answer in output.outputs if answer.token_ids]:
                    now = time.perf_counter()
                    self.metrics.generation_tokens.inc(sum(counts))
                    if index in last_times:
                        self.metrics.between_tokens.observe((now - last_times[index]) / max(counts))
                    else:
                        self.metrics.first_token.observe(now - arrival)
                        self.metrics.prompt_tokens.inc(len(output.prompt_token_ids))
                    last_times[index] = now
                if choices := job.reply.choices(index, output):
                    yield choices
        self.metrics.whole_request.observe(time.perf_counter() - arrival)

    def _parse(self, kind: type[schema.Kind], raw: Any) -> schema.Kind:
        body = schema.parse(kind, raw)
        self._check_model(body.model)
        return body

    def _handoff(self, body: schema.Generation, num_prompts: int) -> DisaggregatedParams | None:
        given = body.disaggregated_params
        handoff = None if given is None else DisaggregatedParams.from_dict(given)
        hands_off = self._role == "encoder" or (handoff and handoff.request_type == CONTEXT_ONLY)
        if hands_off and body.stream:
            raise InvalidRequest("A reply that carries a hand-off can't be streamed.")
        if (hands_off or handoff) and num_prompts > 1:
            raise InvalidRequest("A hand-off is for one prompt, and this request has several.")
        return handoff

    def _check_model(self, name: str | None) -> None:
        if name not in (None, "", self.name):
            raise UnknownModel(f"The model {brief(name)} isn't served here. This server has {self.name!r}.")

    def _plan_chat(self, raw: Any) -> Job:
        body = self._parse(schema.Chat, raw)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.")
        functions, structure = _callable_functions(body), _structure(body)
        own: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        if body.max_completion_tokens is not None:
            own["max_tokens"] = body.max_completion_tokens
        if functions and body.tool_choice != "auto":
            structure = {"grammar": call_grammar(functions)}
        elif functions and structure and body.response_format:
            structure = {"grammar": call_grammar(functions, structure.get("json", {"type": "object"}))}
        elif functions and not body.parallel_tool_calls:
            own["stop"] = [*_stops(body), END_CALL]
        reply = ChatReply(
            self.name, body.top_logprobs, self._vocabulary.bytes_of, partial(self._parser, bool(functions))
        )
        build = partial(self._conversation(body), handoff=self._handoff(body, 1))
        builders = [partial(_noting_spans, build, reply, body.return_spans)]
        return Job(body.model_copy(update={"messages": []}), [*builders], _params(body, structure, **own), reply)

    def _parser(self, may_call: bool, output: RequestOutput) -> MarkupParser:
        is_thinking = self._factory.grammars.is_thinking(np.array(output.prompt_token_ids[-8:]))
        return MarkupParser(may_think=self._may_think, is_thinking=is_thinking, may_call=may_call)

    def _conversation(self, body: schema.Conversation) -> Callable[..., Prompt]:
        flags = body.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return partial(
            self._intake.from_chat,
            body.messages,
            mm_processor_kwargs=body.mm_processor_kwargs,
            chat_template_kwargs=(body.chat_template_kwargs or {}) | flags,
            tools=[tool.model_dump(exclude_unset=True) for tool in body.tools or ()],
            cache_salt=body.cache_salt,
        )

    def _plan_completion(self, raw: Any) -> Job:
        body = self._parse(schema.Completion, raw)
        if bool(body.prompt) == bool(body.prompt_embeds):
            raise InvalidRequest("A completion needs exactly one of prompt and prompt_embeds, and not an empty one.")
        given: Any = body.prompt or body.prompt_embeds
        given = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if len(given) * body.n > schema.MAX_ANSWERS:
            raise InvalidRequest(
                f"{len(given)} prompts with n of {body.n} pass the limit of {schema.MAX_ANSWERS} answers."
            )
        if body.prompt_embeds:
            with Naming("prompt_embeds"):
                prompts = [
                    {"prompt_embeds": read_tensor(each, allow_torch=self._access.torch_tensors)} for each in given
                ]
        else:
            prompts = [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in given]
        echoes = [self._text_of(prompt) for prompt in prompts] if body.echo else None
        count = sum(map(len, given)) * body.n * (body.logprobs + 1) if echoes and body.logprobs is not None else 0
        if count > schema.MAX_ECHOED_LOGPROBS:
            raise InvalidRequest(f"echo could give {count} logprobs, and the limit is {schema.MAX_ECHOED_LOGPROBS}.")
        only_echoes = body.echo and body.max_tokens == 0  # the usual way to score a prompt
        reply = CompletionReply(self.name, self._spell, echoes, only_echoes=only_echoes)
        if only_echoes:
            body.max_tokens = 1
        shared = {"cache_salt": body.cache_salt, "mm_processor_kwargs": body.mm_processor_kwargs}
        builders = [
            partial(
                _noting_spans,
                partial(self._intake.from_prompt, prompt | shared, self._handoff(body, len(prompts))),
                reply,
                body.return_spans and not index,
            )
            for index, prompt in enumerate(prompts)
        ]
        params = _params(
            body, _structure(body), logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None
        )
        return Job(body.model_copy(update={"prompt": None, "prompt_embeds": None}), [*builders], params, reply)

    def _text_of(self, prompt: Mapping[str, Any]) -> str:
        if "prompt_embeds" in prompt:
            raise InvalidRequest("echo needs a prompt of text or ids.")
        return prompt.get("prompt") or self._vocabulary.decode(self._intake.from_prompt(prompt).token_ids.tolist())

    def _plan_tokenize(self, raw: Any) -> Callable[[], Prompt]:
        body = self._parse(schema.Tokenize, raw)
        if (body.prompt is None) == (body.messages is None):
            raise InvalidRequest("/tokenize needs exactly one of prompt and messages.")
        return self._conversation(body) if body.prompt is None else partial(self._intake.from_prompt, body.prompt)


def error_reply(error: Exception, is_running: bool = True) -> tuple[int, Json]:
    """The status and the body."""
    if isinstance(error, InvalidRequest):
        return (
            problem(404, str(error), "model_not_found") if isinstance(error, UnknownModel) else problem(400, str(error))
        )
    if isinstance(error, LeaseEnded):
        return problem(410, str(error))
    if not isinstance(error, EngineError):
        logging.getLogger("inlaid").error("A request failed.", exc_info=error)
    return problem(500 if is_running else 503, str(error) if isinstance(error, EngineError) else "The server failed.")


def problem(status: int, message: str, code: str | None = None) -> tuple[int, Json]:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {
        "error": {"message": message.encode(errors="replace").decode(), "type": kind, "param": None, "code": code}
    }


def _is_light(body: Any) -> bool:
    """Whether a split has decoded it already, and checking it takes less time than waking a parser's thread would."""
    return (
        isinstance(body, dict)
        and all(len(each) <= 32 for each in body.values() if isinstance(each, list | dict))
        and not body.get("tools")
    )


def _callable_functions(body: schema.Chat) -> list[schema.Function]:
    choice, functions = body.tool_choice, [tool.function for tool in body.tools or ()]
    if isinstance(choice, schema.Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if choice not in ("none", "auto") and not functions:
        raise InvalidRequest("tool_choice asks for a function that isn't among the tools.")
    return [] if choice == "none" else functions


def _structure(body: schema.Generation) -> Json | None:
    if (shape := body.response_format) is None or shape.type == "text":
        return body.structured_outputs
    if body.structured_outputs is not None:
        raise InvalidRequest("Only one of response_format and structured_outputs can hold.")
    if shape.type == "json_object":
        return {"json_object": True}
    if shape.json_schema is None:
        raise InvalidRequest("A response_format of the type json_schema needs its json_schema.")
    return {"json": shape.json_schema.schema_}


def _stops(body: schema.Generation) -> list[str]:
    return [] if not body.stop else [body.stop] if isinstance(body.stop, str) else body.stop


def _params(body: schema.Generation, structure: Json | None, **own: Any) -> SamplingParams:
    fields: Json = {name: getattr(body, name) for name in schema.Sampled.model_fields}
    fields["stop"], fields["structured_outputs"] = _stops(body) or None, structure
    return SamplingParams(**fields | own)


def _spans(prompt: Prompt) -> list[Json]:
    return [{"start": span.start, "length": span.length, "modality": span.media.label} for span in prompt.places]


def _noting_spans(build: Callable[[], Prompt], reply: Reply, is_wanted: bool) -> Prompt:
    prompt = build()
    if is_wanted:
        reply.extras["spans"] = _spans(prompt)
    return prompt


async def _merged(
    streams: Sequence[AsyncGenerator[RequestOutput, None]],
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Each output with its stream's index. Nothing is yielded until every stream has proved valid."""
    if len(streams) == 1:
        async with aclosing(streams[0]) as stream:
            async for output in stream:
                yield 0, output
        return
    pending = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
    try:
        await asyncio.gather(*pending)
        while pending:
            for task in (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]:
                index, output = pending.pop(task), task.result()
                if not output.finished:
                    pending[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, output
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
