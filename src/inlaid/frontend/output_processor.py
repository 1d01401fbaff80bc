"""Output processing turns the engine's outputs into what a caller gets back."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from inlaid.core.engine_request import EngineCoreRequest
from inlaid.core.step import EngineOutput, TokenLogprobs
from inlaid.disagg.messages import HandoffBuilder
from inlaid.errors import EngineError, InvalidRequest, LeaseEnded
from inlaid.frontend.reply_memory import output_bytes
from inlaid.outputs import CompletionOutput, Logprob, RequestOutput


class OutputProcessor:
    """An output processor gathers one prompt's engine outputs, and makes its `RequestOutput` on the caller's thread."""

    def __init__(
        self,
        core_request: EngineCoreRequest,
        spell: Callable[[int], str],
        handoff_builder: HandoffBuilder | None = None,
        warnings: Sequence[str] = (),
        prompt_text: str | None = None,
    ) -> None:
        """Start on a request's `n` answers. `spell` returns a token's text."""
        prompt = core_request.prompt
        sampling = core_request.sampling
        self.inbox: deque[EngineOutput] = deque()  # The engine client's thread appends to this.
        self.request_ids = core_request.request_ids
        self.prompt_token_ids: list[int] = prompt.token_ids.tolist()
        self._name = core_request.name
        self._spell = spell
        self._warnings = warnings
        self._prompt_text = prompt_text
        self._handoff_builder = handoff_builder
        self._answers = {
            request_id: CompletionOutput(
                index=index,
                text="",
                token_ids=[],
                finish_reason=None,
                logprobs=None if sampling.logprobs is None else [],
                cumulative_logprob=None if sampling.logprobs is None else 0.0,
            )
            for index, request_id in enumerate(core_request.request_ids)
        }
        self._num_cached_tokens = 0
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if sampling.prompt_logprobs is not None:
            self._prompt_logprobs = [None]  # Nothing predicts the first token.
            self._is_text = prompt.is_text()

    def absorb(self, max_bytes: int) -> int:
        """Work through about `max_bytes` of the inbox, and return how many bytes that was."""
        num_bytes = 0
        while self.inbox and num_bytes < max_bytes:
            engine_output = self.inbox.popleft()
            num_bytes += output_bytes(engine_output)
            self._update_from_output(engine_output)
        return num_bytes

    def absorb_until_error(self) -> None:
        """Work through the inbox, but leave there an output that raises an error, for `take` to meet again."""
        with suppress(InvalidRequest, EngineError):
            while self.inbox:
                self._update_from_output(self.inbox[0])
                self.inbox.popleft()

    def take(self, *, deltas: bool = False) -> RequestOutput:
        """Return all the output so far or, with `deltas`, what is new since the last call.

        Raises the request's error if it failed.
        """
        while self.inbox:
            self._update_from_output(self.inbox.popleft())
        return self.take_absorbed(deltas=deltas)

    def take_absorbed(self, *, deltas: bool) -> RequestOutput:
        """Return the output as `take` does, but without what is still in the inbox."""
        outputs = []
        for answer in self._answers.values():
            logprobs = None if answer.logprobs is None else answer.logprobs.copy()
            outputs.append(replace(answer, token_ids=answer.token_ids.copy(), logprobs=logprobs))
            if deltas:
                answer.text = ""
                answer.token_ids = []
                answer.logprobs = None if logprobs is None else []
        finished = all(output.finish_reason for output in outputs)
        return RequestOutput(
            request_id=self._name,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            num_cached_tokens=self._num_cached_tokens,
            outputs=outputs,
            finished=finished,
            disaggregated_params=self._handoff_builder.build() if finished and self._handoff_builder else None,
            warnings=list(self._warnings),
            prompt=self._prompt_text,
        )

    def _update_from_output(self, engine_output: EngineOutput) -> None:
        if engine_output.error is not None:
            if engine_output.finish_reason == "invalid":
                raise InvalidRequest(engine_output.error)
            if engine_output.error == LeaseEnded.MESSAGE:
                raise LeaseEnded(engine_output.error)
            raise EngineError(engine_output.error)
        if self._handoff_builder:
            self._handoff_builder.add_output(engine_output)
        answer = self._answers[engine_output.request_id]
        answer.text += engine_output.text
        answer.token_ids += engine_output.token_ids
        answer.num_accepted_tokens += engine_output.num_accepted_drafts
        answer.num_rejected_tokens += engine_output.num_drafts - engine_output.num_accepted_drafts
        answer.finish_reason = engine_output.finish_reason
        answer.stop_reason = engine_output.stop_reason
        if answer.logprobs is not None:
            answer.logprobs += map(self._logprobs_by_token, engine_output.scores)
        if answer.cumulative_logprob is not None:
            answer.cumulative_logprob += sum(scores.logprobs[0] for scores in engine_output.scores)
        if answer.index == 0:
            self._num_cached_tokens = engine_output.num_cached_tokens
        if self._prompt_logprobs is not None:
            for scores in engine_output.prompt_scores:
                is_text = self._is_text[len(self._prompt_logprobs)]
                self._prompt_logprobs.append(self._logprobs_by_token(scores) if is_text else None)

    def _logprobs_by_token(self, scores: TokenLogprobs) -> dict[int, Logprob]:
        # The chosen token comes first, and the likeliest tokens follow in order.
        ranks = [scores.rank, *range(1, len(scores.token_ids))]
        return {
            token_id: Logprob(logprob, rank, self._spell(token_id))
            for token_id, logprob, rank in zip(scores.token_ids, scores.logprobs, ranks, strict=True)
        }
