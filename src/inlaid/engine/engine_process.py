"""The engine's process runs this module as its `__main__`. The messages to it and from it are defined here."""

import contextlib
import faulthandler
import gc
import logging
import os
import threading
import time
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import torch

from inlaid.config import EngineConfig
from inlaid.core.capacity import Capacity
from inlaid.core.engine_request import EngineCoreRequest
from inlaid.core.step import EngineOutput, EngineStats
from inlaid.engine.adapter_mirror import ReceivedAdapters
from inlaid.engine.client import EngineClient
from inlaid.engine.inproc_client import InprocClient, build_engine
from inlaid.engine.media_mirror import MediaMirror
from inlaid.errors import EngineError
from inlaid.host.memory import gc_paused, trim_when_idle
from inlaid.ipc.channel import Channel
from inlaid.ipc.processes import socket_to_parent
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.registry import choose_device, find_family

logger = logging.getLogger("inlaid")

HEARTBEAT_SECONDS = 1.0
CPU_SERVER_BATCHED_TOKENS = 512  # Each token of a chat waits for a whole step, which on a CPU may take seconds.
MAX_EXIT_SECONDS = 5.0  # An engine that is stuck in a step doesn't keep its process, or its GPU, for longer.


class _Message(msgspec.Struct, tag=True):
    """A message's class name says what kind it is."""


class Start(_Message):
    """The front end's first command names the model to load."""

    model: str
    options: dict[str, Any]


class AddRequest(_Message):
    """The request's prompt has no data for the items of `known_keys`, which the engine's mirror has."""

    request: EngineCoreRequest
    known_keys: list[bytes]
    dropped_adapter_keys: list[bytes] = []  # The front end no longer has these adapters.


class AbortRequests(_Message):
    """The engine ignores an id that it doesn't know."""

    request_ids: list[int]


class Ready(_Message):
    """The engine has started."""

    capacity: Capacity
    dtype: str
    device_name: str


class Refused(_Message):
    """The engine can't start with this model or these options."""

    reason: str


class Outputs(_Message):
    """One step or command has given these outputs."""

    outputs: list[EngineOutput]
    stats: EngineStats


class Heartbeat(_Message):
    """The process is alive. If its engine has been in one step for too long, `stall_reason` says so."""

    stall_reason: str | None


class Stopped(_Message):
    """The engine has failed, and this is the last message."""

    reason: str


Command = Start | AddRequest | AbortRequests
Report = Ready | Refused | Outputs | Heartbeat | Stopped


class _EngineProcess:
    """The engine's process passes its parent's commands to an `InprocClient`, and sends back the outputs."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._reported_stats = EngineStats()
        self._adapters = ReceivedAdapters()
        self._unsent_outputs: list[EngineOutput] = []

    def run(self) -> None:
        """Start the engine, tell the parent whether that worked, and serve until the engine or the parent has gone."""
        start = self._channel.receive()
        try:
            with gc_paused():
                config = EngineConfig(**start.options)
                checkpoint = Checkpoint(start.model, config)
                if config.max_num_batched_tokens is None and choose_device(config.device).type == "cpu":
                    config = replace(config, max_num_batched_tokens=CPU_SERVER_BATCHED_TOKENS)
                mm_processors = find_family(checkpoint, config).mm_processors(checkpoint)
                client = InprocClient(partial(build_engine, checkpoint, mm_processors, config), self._report)
        except (ValueError, torch.OutOfMemoryError) as error:
            self._channel.send(Refused(str(error)))
            return
        self._client = client
        self._mirror = MediaMirror(config.mm_processor_cache_bytes, keeps_data=True)
        self._channel.send(Ready(client.capacity, str(client.dtype).removeprefix("torch."), client.device_name))
        trim_when_idle()
        gc.freeze()  # Otherwise each full collection would stall every stream for a tenth of a second.
        try:
            self._serve()
        finally:
            timer = threading.Timer(MAX_EXIT_SECONDS, os._exit, [1])
            timer.daemon = True
            timer.start()
            client.close()

    def _serve(self) -> None:
        next_heartbeat = 0.0
        was_stalled = False
        while self._client.stop_reason is None:
            # A local for the command would keep the last request's media alive.
            self._handle(self._channel.receive(HEARTBEAT_SECONDS))
            if time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                stall_reason = self._client.health_error
                if stall_reason and not was_stalled and self._client.stop_reason is None:
                    logger.error("The engine's thread is stuck here:\n%s", self._client.describe_stack())
                was_stalled = bool(stall_reason)
                self._channel.send(Heartbeat(stall_reason))
        self._channel.send(Stopped(self._client.stop_reason))

    def _handle(self, command: AddRequest | AbortRequests | None) -> None:
        if isinstance(command, AbortRequests):
            self._client.abort(command.request_ids)
        elif isinstance(command, AddRequest):
            command.request.prompt = self._mirror.restore(command.request.prompt, command.known_keys)
            command.request.adapter = self._adapters.restore(command.request.adapter, command.dropped_adapter_keys)
            with contextlib.suppress(EngineError):  # The engine has just stopped, which the parent is about to hear.
                self._client.submit(command.request, self._unsent_outputs.append)

    def _report(self, client: EngineClient) -> None:
        """Send the parent whatever is new. The engine's thread calls this after each step or command."""
        if client.stop_reason is not None:
            self._channel.send(Stopped(client.stop_reason))
        elif self._unsent_outputs or client.stats != self._reported_stats:
            self._channel.send(Outputs(self._unsent_outputs, client.stats))
            self._unsent_outputs.clear()
            self._reported_stats = client.stats


if __name__ == "__main__":
    faulthandler.enable()  # A crash in native code then leaves a traceback too.
    with contextlib.suppress(EOFError):
        _EngineProcess(Channel(socket_to_parent(), Command)).run()
