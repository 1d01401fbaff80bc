"""The engine's handles on grammars' processes start them, pass their messages and enforce their limits."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import NamedTuple

import msgspec
import psutil

from inlaid.engine import grammar_worker
from inlaid.engine.grammar_worker import MaskReply, MaskRequest, TemplateSettings
from inlaid.errors import EngineError, InvalidRequest, brief
from inlaid.ipc.forks import POLL_SECONDS, Fork, Template

logger = logging.getLogger("inlaid")

# The limits are of CPU time, so that a busy machine doesn't make a sound grammar fail.
MAX_COMPILE_SECONDS = 10.0
MAX_MASK_SECONDS = 2.0
MAX_EXTRA_MASK_SECONDS = 0.02  # for each matcher, when several are computed at once
IDLE_CHECK_SECONDS = 1.0
MAX_PROCESSES = 256


class GrammarResult(NamedTuple):
    """A process has answered a `MaskRequest`, or has failed for good."""

    process: "GrammarProcess"
    matcher_ids: list[int]
    outcome: MaskReply | InvalidRequest | EngineError
    seconds: float


class _PendingRequest(NamedTuple):
    """A process has yet to answer this request."""

    request: MaskRequest
    is_written: bool  # to the process's socket


class GrammarTemplate(Template):
    """The template forks grammars' processes, and holds the limits that they share. It starts on first use."""

    def __init__(self, describe: Callable[[], TemplateSettings], max_bytes: int) -> None:
        super().__init__(grammar_worker.__name__)
        self.max_bytes = max_bytes  # for all the processes together
        self.process_slots = threading.Semaphore(MAX_PROCESSES)
        self.running: set[GrammarProcess] = set()
        self._describe = describe

    def enforce_memory_limit(self) -> None:
        """Kill the largest process if together they hold too much."""
        processes = self.running.copy()
        if sum(process.num_bytes for process in processes) > self.max_bytes:
            largest = max(processes, key=lambda process: process.num_bytes)
            largest.kill(f"it needs too much memory (all grammars share {self.max_bytes >> 20} MiB)")

    def _set_up(self, sock: socket.socket) -> None:
        with Connection(os.dup(sock.fileno())) as connection:
            connection.send_bytes(msgspec.msgpack.encode(self._describe()))
            if reason := connection.recv_bytes().decode():
                self._stop()
                raise InvalidRequest(f"This model's tokenizer doesn't allow structured output: {reason}")


class GrammarProcess:
    """One grammar has a process, and a thread here that waits for it. `on_result` is called on that thread."""

    def __init__(self, grammar: str, template: GrammarTemplate, on_result: Callable[[GrammarResult], None]) -> None:
        self.num_bytes = 0  # beyond what it shares with the template
        self._template = template
        self._on_result = on_result
        self._requests: SimpleQueue[_PendingRequest | None] = SimpleQueue()
        # This is set while the compiled grammar is served. The lock keeps it from being closed under another thread.
        self._connection: Connection | None = None
        self._connection_lock = threading.Lock()
        self._fork: Fork | None = None
        self._kill_reason: str | None = None
        self._measured_at = 0.0
        threading.Thread(target=self._run, args=(grammar,), name="inlaid-grammar", daemon=True).start()

    def send(self, request: MaskRequest, *, is_idle: bool) -> None:
        """Have the process answer a request. `is_idle` says that it has answered all the earlier ones.

        An idle process is written to at once, since the thread here might wait for the interpreter lock until the
        caller has nothing left to do. A busy one isn't reading, so a write to it could block.
        """
        is_written = False
        with self._connection_lock:
            if is_idle and self._connection is not None:
                is_written = True
                with suppress(OSError):  # The thread will find that the process has ended.
                    self._connection.send_bytes(msgspec.msgpack.encode(request))
            self._requests.put(_PendingRequest(request, is_written))

    def kill(self, reason: str) -> None:
        """End the process, whatever it is doing. Any thread may call this."""
        self._kill_reason = self._kill_reason or reason
        self.num_bytes = 0
        self._requests.put(None)
        if self._fork is not None:
            self._fork.kill()

    def _run(self, grammar: str) -> None:
        failure: InvalidRequest | EngineError
        try:
            with self._template.process_slots, self._template.fork() as connection:
                self._serve(connection, grammar)
            failure = InvalidRequest(f"The structured output can't be enforced: {self._kill_reason}.")
        except (InvalidRequest, EngineError) as error:
            failure = type(error)(str(error))
        except Exception as error:
            if self._kill_reason is None:
                logger.exception("A grammar's process couldn't be run.")
            failure = EngineError(f"The grammar's process couldn't be run: {type(error).__name__}: {error}")
        self.kill("it has failed")
        self._template.running.discard(self)
        self._on_result(GrammarResult(self, [], failure, 0.0))

    def _serve(self, connection: Connection, grammar: str) -> None:
        """Compile the grammar and then answer requests, until the process has ended."""
        self._fork = Fork(connection)
        self._template.running.add(self)
        try:
            if self._kill_reason:
                return
            connection.send_bytes(grammar.encode())
            if error := self._receive(connection, MAX_COMPILE_SECONDS, "compiling it"):
                raise InvalidRequest(f"The structured output can't be enforced: {brief(error.decode())}")
            self._connection = connection
            while (pending := self._next_request(connection)) is not None:
                request = pending.request
                started = time.monotonic()
                if not pending.is_written:
                    connection.send_bytes(msgspec.msgpack.encode(request))
                num_masks = len(request.new_tokens) + sum(map(len, request.drafts.values()))
                max_seconds = MAX_MASK_SECONDS + MAX_EXTRA_MASK_SECONDS * num_masks
                content = self._receive(connection, max_seconds, "one token's mask")
                reply = msgspec.msgpack.decode(content, type=MaskReply)
                self._on_result(GrammarResult(self, list(request.new_tokens), reply, time.monotonic() - started))
        except (EOFError, OSError, psutil.NoSuchProcess):
            self.kill("it needs too much memory, or is nested too deeply")  # unless the reason is known already
        finally:
            with self._connection_lock:
                self._connection = None

    def _next_request(self, connection: Connection) -> _PendingRequest | None:
        """Wait for a request, or for the end. An idle process that dies is noticed before a request needs it."""
        while True:
            try:
                return self._requests.get(timeout=IDLE_CHECK_SECONDS)
            except Empty:
                with self._connection_lock:  # A request that has just been written may have its reply already.
                    if self._requests.empty() and connection.poll():
                        raise EOFError from None

    def _receive(self, connection: Connection, max_seconds: float, subject: str) -> bytes:
        """Return the process's next reply, killing the process if it passes a limit meanwhile."""
        assert self._fork is not None
        if not self._fork.wait(max_seconds, lambda _: self._measure_memory()):
            self.kill(f"{subject} takes more than {max_seconds:.2g} seconds")
        reply = connection.recv_bytes()
        if time.monotonic() - self._measured_at > POLL_SECONDS:
            self._measure_memory()
        return reply

    def _measure_memory(self) -> None:
        assert self._fork is not None
        self._measured_at = time.monotonic()
        if self._kill_reason is None:
            self.num_bytes = self._fork.measure_bytes()
            self._template.enforce_memory_limit()
