"""The grammar pool keeps each request's `GrammarMatcher` up to date, from processes that run beside the engine."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from inlaid.core.prompt import Prompt
from inlaid.core.sampling import Reasoning
from inlaid.core.structured_output import GrammarMatcher
from inlaid.engine.grammar_process import GrammarProcess, GrammarResult, GrammarTemplate
from inlaid.engine.grammar_worker import MaskReply, MaskRequest, TemplateSettings
from inlaid.errors import InvalidRequest
from inlaid.host.machine import memory_limit

MASK_WAIT_SECONDS = 0.02  # a step waits this long for its masks, and then goes on without the requests that are late
MAX_GRAMMAR_BYTES = 2**31
GRAMMAR_MEMORY_SHARE = 1 / 16
MAX_IDLE_GRAMMARS = 16

GrammarKey = tuple[bytes, str]  # a prompt's root key, so that tenants with different salts share no process


@dataclass
class _Grammar:
    """A compiled grammar is shared by the requests that use it."""

    process: GrammarProcess
    matchers: dict[int, GrammarMatcher] = field(default_factory=dict)  # by request id
    finished_ids: list[int] = field(default_factory=list)  # that the process has yet to hear of
    num_unanswered: int = 0  # mask requests


class GrammarPool:
    """Only the engine's thread may call it. `wake` is called, on any thread, when there is something to `collect`."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Sequence[int], wake: Callable[[], None]) -> None:
        backend = tokenizer.backend_tokenizer
        max_bytes = min(MAX_GRAMMAR_BYTES, int(memory_limit() * GRAMMAR_MEMORY_SHARE))

        size = max(vocab_size, backend.get_vocab_size())

        def describe() -> TemplateSettings:
            return TemplateSettings(backend.to_str(), size, list(eos_ids), max_bytes)

        self.mask_wait_seconds = MASK_WAIT_SECONDS
        self._template = GrammarTemplate(describe, max_bytes)
        self._reasoning_mask = _mask_without(eos_ids, size)
        self._wake = wake
        self._grammars: dict[GrammarKey, _Grammar] = {}  # least recently used first
        self._key_by_process: dict[GrammarProcess, GrammarKey] = {}
        self._key_by_request: dict[int, GrammarKey] = {}
        self._unsent: dict[int, list[int]] = {}  # by request id: tokens that its process has yet to hear of
        self._unsent_drafts: dict[int, list[int]] = {}  # by request id: the drafts that follow those tokens
        self._results: SimpleQueue[GrammarResult] = SimpleQueue()

    @property
    def has_work(self) -> bool:
        return bool(self._unsent) or not self._results.empty()

    @property
    def has_requests(self) -> bool:
        return bool(self._key_by_request)

    def add(
        self, request_id: int, grammar_text: str, prompt: Prompt, reasoning: Reasoning | None = None
    ) -> GrammarMatcher:
        """Start compiling the grammar unless it is compiled already. The matcher is ready when it has a mask."""
        key = prompt.root_key, grammar_text
        grammar = self._grammars.pop(key, None)
        if grammar is None:
            grammar = _Grammar(GrammarProcess(grammar_text, self._template, self._receive))
            self._key_by_process[grammar.process] = key
        self._grammars[key] = grammar
        matcher = GrammarMatcher(reasoning_mask=self._reasoning_mask)
        if reasoning and reasoning.is_open:
            matcher.starts_after = reasoning.closing_id
        elif reasoning and reasoning.is_expected:
            matcher.may_open = reasoning
        grammar.matchers[request_id] = matcher
        self._key_by_request[request_id] = key
        self._ask(request_id, matcher)
        return matcher

    def accept(self, request_id: int, matcher: GrammarMatcher, token_id: int) -> None:
        """Advance a matcher by a token that its request has generated."""
        matcher.forced_ids = matcher.forced_ids[1:] if matcher.forced_ids[:1] == [token_id] else []
        if matcher.starts_after is None:
            self._ask(request_id, matcher).append(token_id)
            if matcher.may_open and token_id == matcher.may_open.opening_id:
                matcher.starts_after = matcher.may_open.closing_id
            matcher.may_open = None
        elif token_id == matcher.starts_after:
            matcher.starts_after = None

    def ask_for_draft_masks(self, request_id: int, matcher: GrammarMatcher, draft_ids: Sequence[int]) -> None:
        """Have `matcher.draft_masks` hold the masks after these drafts, once the matcher is up to date."""
        if matcher.starts_after is None:
            self._ask(request_id, matcher)
            self._unsent_drafts[request_id] = list(draft_ids)
        else:  # The grammar begins where the reasoning ends, so drafts stop there.
            reasoning_ids = takewhile(lambda draft_id: draft_id != matcher.starts_after, draft_ids)
            matcher.draft_masks = [self._reasoning_mask for _ in reasoning_ids]

    def remove(self, request_id: int) -> None:
        self._unsent_drafts.pop(request_id, None)
        self._unsent.pop(request_id, None)
        key = self._key_by_request.pop(request_id, None)
        if key is None:
            return
        grammar = self._grammars[key]
        matcher = grammar.matchers.pop(request_id)
        grammar.finished_ids.append(request_id)
        if grammar.matchers:
            return
        is_large = grammar.process.num_bytes > self._template.max_bytes / (2 * MAX_IDLE_GRAMMARS)
        if is_large or (matcher.is_slow and grammar.num_unanswered):  # nobody wants what it is working on
            self._drop(key)
        idle_keys = [key for key, grammar in self._grammars.items() if not grammar.matchers]
        for key in idle_keys[:-MAX_IDLE_GRAMMARS]:
            self._drop(key)

    def flush(self) -> None:
        """Ask for the masks that follow the tokens accepted so far, in one message for each grammar."""
        by_grammar: dict[GrammarKey, dict[int, list[int]]] = {}
        for request_id, token_ids in self._unsent.items():
            by_grammar.setdefault(self._key_by_request[request_id], {})[request_id] = token_ids
        self._unsent.clear()
        for key, new_tokens in by_grammar.items():
            grammar = self._grammars[key]
            drafts = {
                request_id: self._unsent_drafts.pop(request_id, [])
                for request_id in new_tokens
                if grammar.matchers[request_id].wants_forced_ids
            }
            mask_request = MaskRequest(new_tokens, grammar.finished_ids, drafts)
            grammar.process.send(mask_request, is_idle=grammar.num_unanswered == 0)
            grammar.finished_ids = []
            grammar.num_unanswered += 1

    def collect(self, wanted: Sequence[GrammarMatcher] = ()) -> list[int]:
        """Apply the results that have come, waiting briefly for those of `wanted`. Return the requests that changed."""
        self.flush()
        request_ids: list[int] = []
        deadline = time.monotonic() + self.mask_wait_seconds
        while True:
            is_waiting = any(matcher.num_unanswered for matcher in wanted)
            try:
                result = self._results.get(is_waiting, max(0.0, deadline - time.monotonic()))
            except Empty:
                return request_ids
            request_ids += self._apply(result)

    def wait_for_results(self) -> None:
        """Block until every process has answered or failed, and leave the results for `collect`."""
        self.flush()
        results: list[GrammarResult] = []
        unanswered = Counter({grammar.process: grammar.num_unanswered for grammar in self._grammars.values()})
        while +unanswered:
            results.append(result := self._results.get())
            unanswered[result.process] = unanswered[result.process] - 1 if isinstance(result.outcome, MaskReply) else 0
        for result in results:
            self._results.put(result)

    def close(self) -> None:
        for key in list(self._grammars):
            self._drop(key)
        self._template.close()
        self._wake = lambda: None

    def _ask(self, request_id: int, matcher: GrammarMatcher) -> list[int]:
        if request_id not in self._unsent:
            matcher.num_unanswered += 1
        return self._unsent.setdefault(request_id, [])

    def _receive(self, result: GrammarResult) -> None:
        self._results.put(result)
        self._wake()

    def _apply(self, result: GrammarResult) -> list[int]:
        key = self._key_by_process.get(result.process)
        if key is None:  # it has been dropped
            return []
        grammar = self._grammars[key]
        reply = result.outcome
        if not isinstance(reply, MaskReply):
            for request_id, failed in grammar.matchers.items():
                failed.error = reply
                failed.num_unanswered = 0
                del self._key_by_request[request_id]
                self._unsent.pop(request_id, None)
            self._drop(key)
            return list(grammar.matchers)

        grammar.num_unanswered -= 1
        masks = [np.frombuffer(mask, np.int32) for mask in reply.masks]
        for index, request_id in enumerate(result.matcher_ids):
            if matcher := grammar.matchers.get(request_id):
                matcher.num_unanswered -= 1
                matcher.mask = masks[reply.mask_indices[index]]
                matcher.is_complete = reply.is_complete[index]
                matcher.is_slow = result.seconds > self.mask_wait_seconds
                if request_id in reply.forced_ids and not matcher.num_unanswered and matcher.starts_after is None:
                    matcher.forced_ids = reply.forced_ids[request_id]
                    matcher.draft_masks = [np.frombuffer(mask, np.int32) for mask in reply.draft_masks[request_id]]
                if reply.errors[index]:
                    matcher.error = InvalidRequest(f"The structured output couldn't be enforced: {reply.errors[index]}")
        return result.matcher_ids

    def _drop(self, key: GrammarKey) -> None:
        process = self._grammars.pop(key).process
        del self._key_by_process[process]
        process.kill("it is no longer wanted")


def _mask_without(token_ids: Sequence[int], vocab_size: int) -> np.ndarray:
    """Return a mask in llguidance's form that allows every other token."""
    is_allowed = np.ones(-(-vocab_size // 32) * 32, bool)
    is_allowed[list(token_ids)] = False
    return np.packbits(is_allowed, bitorder="little").view(np.int32)
