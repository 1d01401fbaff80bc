"""This module times the chat workloads in Inlaid and in LMDeploy, on one checkpoint, beside their floors."""

import gc
import importlib.util
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from inlaid.kernels.fp8 import has_fp8_arithmetic
from inlaid.layers.weights import random_std
from inlaid.tools.bench import shapes
from inlaid.tools.bench.chat_engines import Chat, describe_lmdeploy, inlaid_chat, lmdeploy_chat
from inlaid.tools.bench.chat_workloads import PEER_WORKLOADS, WORKLOADS, ChatWorkloads, Scale, Timing
from inlaid.tools.bench.clips import FRAME_RATE
from inlaid.tools.bench.compilations import describe_compilations, record_compilations
from inlaid.tools.bench.floor import WRONG_WORK, Ceilings, measure_ceilings, measure_sustained_flops, select_gpu
from inlaid.tools.bench.gpu import SUBJECTS
from inlaid.tools.bench.subjects import QwenVL
from inlaid.tools.bench.work import DecoderWork
from inlaid.tools.report import Figure, Report, rounded

SCALE = Scale()
MAX_BURST_SECONDS = 0.25  # Work that may take longer is judged at the GPU's sustained rate.
UNITS = {"first token": "ms", "follow-up": "ms", "step": "ms", "batch": "requests/s"}

OpenChat = Callable[[Path, Mapping[str, Any]], AbstractContextManager[Chat]]


def run(shape: str, workloads: Sequence[str], num_runs: int, with_peer: bool, options: Mapping[str, Any]) -> Report:
    """Time the workloads on the subject named `shape`. With `with_peer`, LMDeploy runs too if it is installed."""
    subject_class = SUBJECTS[shape]
    if not issubclass(subject_class, QwenVL):
        raise ValueError(f"The workload {workloads[0]} needs a Qwen-VL or Qwen3.5 shape.")
    device = select_gpu(workloads[0], options)
    burst = measure_ceilings(device)
    sustained = burst._replace(flops_per_second=measure_sustained_flops(device))
    notes = [f"The GPU sustains {rounded(sustained.flops_per_second / 1e12)} TFLOP/s."]
    workloads = [name for name in WORKLOADS if name in workloads]  # The peer's come first, so their requests are equal.
    peer_workloads = [name for name in workloads if with_peer and name in PEER_WORKLOADS]
    if peer_workloads and importlib.util.find_spec("lmdeploy") is None:
        peer_workloads = []
        notes.append("LMDeploy isn't installed, so there is no peer.")

    peer_timings = {}
    with tempfile.TemporaryDirectory() as folder:
        subject = subject_class(Path(folder))
        if peer_workloads:
            _save_random_weights(subject, device)
        (subject.folder / "chat_template.jinja").write_text(shapes.CHATML_TEMPLATE)
        if peer_workloads:
            # Only a process's end is sure to free all that the peer has taken of the GPU.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measured = process.submit(_measure, lmdeploy_chat, subject.folder, {}, peer_workloads, num_runs, SCALE)
                peer_timings = {timing.name: timing for timing in measured.result()[0]}
            notes.append(describe_lmdeploy())
        else:
            options = {**options, "load_format": "dummy"}
        timings, compiled = _measure(inlaid_chat, subject.folder, options, workloads, num_runs, SCALE)
        work = subject.work()[0].quantized(options, multiplies_fp8=has_fp8_arithmetic(device))
        floors = [_floor(timing, subject, work, burst, sustained) for timing in timings]

    figures = []
    for timing, floor in zip(timings, floors, strict=True):
        peer_timing = peer_timings.get(timing.name)
        assert peer_timing is None or peer_timing.num_prompt_tokens == timing.num_prompt_tokens, WRONG_WORK
        peer_seconds = peer_timing.seconds if peer_timing else []
        figures.append(Figure(timing.name, UNITS[timing.kind], floor, timing.seconds, [], peer_seconds))
    notes += [describe_compilations(compiled), *_describe_sampling(timings)]
    return Report(torch.cuda.get_device_name(device), *burst, figures, notes)


def _save_random_weights(subject: QwenVL, device: torch.device) -> None:
    with device:
        model = subject.load_reference()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, random_std(name))
    model.save_pretrained(subject.folder)
    subject.write(subject.folder)  # The settings stay in their published form.
    del model, parameter
    gc.collect()
    torch.cuda.empty_cache()


def _measure(
    open_chat: OpenChat, folder: Path, options: Mapping[str, Any], workloads: Sequence[str], num_runs: int, scale: Scale
) -> tuple[list[Timing], list[str]]:
    """Start an engine, and return its timings and the kernels that its requests compiled."""
    with open_chat(folder, options) as chat, record_compilations() as compiled:
        chat_workloads = ChatWorkloads(chat, num_runs, scale)
        return [timing for name in workloads for timing in WORKLOADS[name](chat_workloads)], compiled


def _floor(timing: Timing, subject: QwenVL, work: DecoderWork, burst: Ceilings, sustained: Ceilings) -> float:
    lengths = timing.num_prompt_tokens, timing.num_output_tokens
    if timing.kind == "follow-up":
        return work.follow_up_time(burst)
    if timing.kind == "step":
        return work.step_time(sustained, *lengths, timing.batch_size)
    tower_flops = 0.0
    if timing.image_size:
        tower_flops = subject.image_work(*timing.image_size).tower_flops
    if timing.has_clip:
        tower_flops = subject.clip_tower_flops(*SCALE.clip_size, SCALE.clip_seconds, FRAME_RATE)
    floor = work.roofline_time(burst, tower_flops, *lengths, batch_size=timing.batch_size)
    if floor * timing.batch_size > MAX_BURST_SECONDS:
        return work.roofline_time(sustained, tower_flops, *lengths, batch_size=timing.batch_size)
    return floor


def _describe_sampling(timings: Sequence[Timing]) -> list[str]:
    """Return a note that compares each sampled step with the first, which is the plain one."""
    medians = {timing.name: statistics.median(timing.seconds) for timing in timings if "sampled" in timing.name}
    plain = next(iter(medians.values()), 0)
    return [f"{name}: {seconds / plain:.2f} times the plain one." for name, seconds in medians.items()][1:]
