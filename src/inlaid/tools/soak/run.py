"""A soak starts a server, warms it up, keeps it under load, and then checks its memory and its answers."""

import asyncio
import json
import random
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil
import torch

from inlaid.config import EngineConfig
from inlaid.engine.grammar_pool import MAX_IDLE_GRAMMARS
from inlaid.host.memory import IDLE_CHECK_SECONDS
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.registry import choose_device, choose_dtype, find_family
from inlaid.tools.bench.server_process import model_or_dummy_7b, running_server
from inlaid.tools.report import markdown_table
from inlaid.tools.soak.calls import VALID
from inlaid.tools.soak.client import Answers, Client, Fault, compare_answers
from inlaid.tools.soak.traffic import Traffic

WARM_UP_SHARE = 0.25  # of both the requests and the time
MAX_GROWTH = 0.05  # of memory, after the warm-up
MAX_SAMPLES = 200  # of requests to run again alone
MAX_FAULTS = 20
IDLE_TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.25
# These tolerances bound the largest error in a log-probability, not the RMS error.
FLOAT32_TOLERANCE = 1e-4
HALF_TOLERANCE = 0.25
FP8_TOLERANCE = 2.0
# An idle server has all of these at zero.
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "num_leases")


class Bounds(NamedTuple):
    """The bounds limit a soak's load. It ends at `num_requests` or `seconds`, whichever comes first."""

    num_requests: int
    seconds: float
    concurrency: int


@dataclass
class Findings:
    """The findings hold a soak's figures, and a sentence for each fault."""

    figures: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def as_table(self) -> str:
        return markdown_table([["Figure", "Result"], *self.figures.items()])


def soak(model: str | None, bounds: Bounds, image_side: int, seed: int, options: Mapping[str, Any]) -> Findings:
    """Start a server for `model`, or else for the dummy 7B, and soak it."""
    device = choose_device(EngineConfig.of(options).device)
    if model is None and device.type != "cuda":
        raise ValueError("Name a MODEL. The default, a 7B shape, needs a GPU.")
    with model_or_dummy_7b(model, options) as (model, options):
        config = EngineConfig.of(options)
        checkpoint = Checkpoint(model, config)
        mm_processors = find_family(checkpoint, config).mm_processors(checkpoint)
        if config.role or not checkpoint.chat_template:
            raise ValueError("A soak sends chats to a whole engine, so it needs a chat template and no role.")
        limits = config.limit_mm_per_prompt or {}
        modalities = {name: each.option_names for name, each in mm_processors.items() if limits.get(name) != 0}
        traffic = Traffic(modalities, checkpoint.config.get_text_config().hidden_size, image_side, seed)
        # A line for each request would bury the report.
        with running_server(model, options, "--log-level", "error") as (port, process_id):
            memory = _MemoryProbe(process_id, is_on_gpu=device.type == "cuda")
            tolerance = _tolerance(checkpoint, config, device)
            return asyncio.run(_Soak(traffic, bounds, memory, tolerance).run(port))


def _tolerance(checkpoint: Checkpoint, config: EngineConfig, device: torch.device) -> float:
    """Return how far a request's log-probabilities under load may be from those that it gets alone."""
    if config.deterministic:
        return 0
    if config.quantization or config.kv_cache_dtype == "fp8" or checkpoint.stored_format:
        return FP8_TOLERANCE
    if choose_dtype(config.dtype, checkpoint, device) == torch.float32:
        return FLOAT32_TOLERANCE
    return HALF_TOLERANCE


def _unshared_bytes(process: psutil.Process) -> int:
    """Return the memory that only this process has. Grammars' processes are forks, which share most of theirs."""
    try:
        return process.memory_full_info().uss
    except psutil.AccessDenied:
        return process.memory_info().rss
    except psutil.NoSuchProcess:  # A grammar's process may end at any time.
        return 0


class _MemoryProbe(NamedTuple):
    """The memory probe measures a server and its child processes."""

    process_id: int
    is_on_gpu: bool

    def read(self) -> dict[str, float]:
        """Return the MiB in use on the host and, if it can be measured, on the device."""
        server = psutil.Process(self.process_id)
        engines = server.children()
        num_bytes = sum(process.memory_info().rss for process in (server, *engines))
        num_bytes += sum(_unshared_bytes(process) for engine in engines for process in engine.children(recursive=True))
        used = {"Host": num_bytes / 2**20}
        nvidia_smi = shutil.which("nvidia-smi") if self.is_on_gpu else None
        if nvidia_smi:
            # Ask for the GPUs' whole use, since the driver can't name a container's processes.
            query = [nvidia_smi, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            used["Device"] = sum(int(word) for word in subprocess.check_output(query).split() if word.isdigit())
        return {name: size for name, size in used.items() if size}


class _Soak:
    """This class runs one soak against a server that is already listening."""

    def __init__(self, traffic: Traffic, bounds: Bounds, memory: _MemoryProbe, tolerance: float) -> None:
        self._traffic = traffic
        self._bounds = bounds
        self._memory = memory
        self._tolerance = tolerance
        self._findings = Findings()
        self._counts_by_kind = Counter[str]()
        self._samples: list[tuple[int, Answers]] = []  # some valid requests' numbers, with their answers
        self._rng = random.Random(0)
        self._num_started = 0
        self._peak_kv_usage = 0.0

    async def run(self, port: int) -> Findings:
        self._client = Client(port)
        async with self._client.session:
            try:
                await self._soak()
            except Fault as fault:
                self._findings.faults.append(str(fault))
        return self._findings

    async def _soak(self) -> None:
        start = time.monotonic()
        await self._fill_grammar_pool()
        memory_readings = []
        for share in (WARM_UP_SHARE, 1):
            await self._send_until(share * self._bounds.num_requests, start + share * self._bounds.seconds)
            metrics = await self._wait_until_idle()
            await asyncio.sleep(3 * IDLE_CHECK_SECONDS)  # Let the server notice that it is idle, and trim its heap.
            memory_readings.append(self._memory.read())
        warm_memory, final_memory = memory_readings

        figures = self._findings.figures
        kinds = ", ".join(f"{count} {kind}" for kind, count in self._counts_by_kind.most_common())
        figures["Requests"] = f"{self._num_started} in {time.monotonic() - start:.0f} s: {kinds}"
        outcomes = self._client.outcomes
        num_served = sum(count for (_, status), count in outcomes.items() if status == 200)
        figures["Extreme and hostile"] = (
            f"{num_served} served and {outcomes.total() - num_served} refused, hand-offs included"
        )
        num_preemptions = metrics["num_preemptions_total"]
        figures["KV cache"] = f"{self._peak_kv_usage:.0%} at its fullest; {num_preemptions:.0f} preemptions"
        for name, warm in warm_memory.items():
            final = final_memory[name]
            growth = final / warm - 1
            figures[f"{name} memory"] = f"{warm:.0f} MiB when warm, {final:.0f} at the end: {growth:+.1%}"
            if growth > MAX_GROWTH:
                self._findings.faults.append(f"{name} memory grew by more than {MAX_GROWTH:.0%}.")
        if self._memory.is_on_gpu:
            figures.setdefault("Device memory", "not measured: nvidia-smi doesn't give it")
        await self._rerun_samples_alone()

    async def _fill_grammar_pool(self) -> None:
        """Start as many grammars' processes as the engine keeps idle.

        The traffic has too few grammars to do so in the warm-up, and processes that start later would look like a leak.
        """
        for number in range(MAX_IDLE_GRAMMARS):
            try:
                await self._client.send(self._traffic.call_with_new_grammar(number))
            except Fault as fault:
                self._findings.faults.append(f"The warm-up's request with grammar {number}: {fault}.")

    async def _send_until(self, num_requests: float, deadline: float) -> None:
        """Send requests until the soak has started `num_requests` or the deadline passes, and watch the KV cache."""

        async def caller() -> None:
            while self._num_started < num_requests and time.monotonic() < deadline:
                if len(self._findings.faults) >= MAX_FAULTS:
                    return
                number = self._num_started
                self._num_started += 1
                await self._send_one(number)

        callers = asyncio.gather(*(caller() for _ in range(self._bounds.concurrency)))
        try:
            while True:
                done, _ = await asyncio.wait([callers], timeout=POLL_SECONDS)
                if done:
                    break
                metrics = await self._client.metrics()
                self._peak_kv_usage = max(self._peak_kv_usage, metrics["kv_cache_usage_perc"])
            await callers
        finally:
            callers.cancel()
            await asyncio.gather(callers, return_exceptions=True)

    async def _send_one(self, number: int) -> None:
        call = await asyncio.to_thread(self._traffic.call, number)
        try:
            answers = await self._client.send(call)
        except Fault as fault:
            summary = f" ({call.summary})" if call.summary else ""
            self._findings.faults.append(f"Request {number}, which is {call.kind}{summary}: {fault}.")
            return
        self._counts_by_kind[call.kind] += 1
        if call.kind != VALID:
            return
        # Reservoir sampling gives each valid request the same chance of being run again.
        if len(self._samples) < min(MAX_SAMPLES, self._bounds.num_requests / 4):
            self._samples.append((number, answers))
        else:
            index = self._rng.randrange(self._counts_by_kind[VALID])
            if index < len(self._samples):
                self._samples[index] = (number, answers)

    async def _wait_until_idle(self) -> dict[str, float]:
        """Wait until the server holds nothing, and return its metrics."""
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
            metrics = await self._client.metrics()
            busy = {name: metrics[name] for name in GAUGES if metrics[name]}
            if not busy:
                return metrics
        raise Fault(f"With no client left, the server still has {busy}.")

    async def _rerun_samples_alone(self) -> None:
        """Run each sampled request again, alone and with cold caches, and compare its answers."""
        max_error = 0.0
        num_same = 0
        needs_same_tokens = self._tolerance <= FLOAT32_TOLERANCE  # In fewer bits, rounding may change a sampled token.
        for number, answers in self._samples:
            call = self._traffic.call(number)
            salted_body = json.dumps(json.loads(call.body) | {"cache_salt": f"alone {number}"}).encode()
            answers_alone = await self._client.send(call._replace(body=salted_body))
            error, same_tokens = compare_answers(answers, answers_alone)
            max_error = max(max_error, error)
            if same_tokens:
                num_same += 1
            if error > self._tolerance or (needs_same_tokens and not same_tokens):
                what = f"log-probabilities that differ by {error:.2g}" if same_tokens else "other tokens"
                self._findings.faults.append(f"Request {number} gets {what} when it is alone.")
        self._findings.figures["Run again alone"] = (
            f"{num_same} of {len(self._samples)} have the same tokens; "
            f"log-probabilities differ by at most {max_error:.2g}, limit {self._tolerance:g}"
        )
