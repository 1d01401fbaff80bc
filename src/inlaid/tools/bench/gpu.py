"""The GPU workloads time a published architecture with random weights, from the files' bytes to the last token."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from inlaid.config import EngineConfig
from inlaid.engine.inproc_client import InprocClient
from inlaid.kernels.fp8 import has_fp8_arithmetic
from inlaid.llm import LLM
from inlaid.sampling_params import SamplingParams
from inlaid.tools.bench.compilations import describe_compilations, record_compilations
from inlaid.tools.bench.floor import WRONG_WORK, measure_ceilings, measure_sustained_flops, select_gpu
from inlaid.tools.bench.hybrids import Gemma4, LargeQwen35, Qwen35, Qwen35Moe
from inlaid.tools.bench.loads import time_mixed
from inlaid.tools.bench.omni import QwenOmni, ShortMing
from inlaid.tools.bench.spread import ExpertSpread, count_experts
from inlaid.tools.bench.subjects import Files, LlamaVision, Qwen3VL, QwenVL, SmallQwenVL, Subject
from inlaid.tools.report import Figure, Report, rounded

SUBJECTS: dict[str, type[Subject]] = {
    "qwen2.5-vl-7b": QwenVL,
    "qwen3-vl-2b": SmallQwenVL,
    "qwen3-vl-8b": Qwen3VL,
    "llama-3.2-11b-vision": LlamaVision,
    "qwen3-omni-30b-a3b": QwenOmni,
    "ming-8-layers": ShortMing,
    "qwen3.5-9b": Qwen35,
    "qwen3.5-27b": LargeQwen35,
    "qwen3.5-35b-a3b": Qwen35Moe,
    "gemma-4-26b-a4b": Gemma4,
}
QUESTION = random.Random(0).sample(range(100_000), 62)
FOLLOW_UP_QUESTION_LEN = 32
DECODE_OUTPUT_LEN = 256
PHOTOS_OUTPUT_LEN = 128
SPREAD_OUTPUT_LEN = 32
WARM_UP_REQUESTS = 16
NO_TOWER = "text-decode, no tower"

# `answer(files, max_tokens, question)` asks the question about each request's files, all in one batch.
Answer = Callable[[Sequence[Files], int, Sequence[int]], None]


def run(shape: str, workloads: Sequence[str], num_runs: int, options: Mapping[str, Any]) -> Report:
    """Time the workloads on the subject named `shape`."""
    if "mixed" in workloads and not issubclass(SUBJECTS[shape], QwenVL):
        raise ValueError("The workload mixed needs a Qwen-VL shape.")
    device = select_gpu(workloads[0], options)
    ceilings = measure_ceilings(device)
    notes = []
    sustained = ceilings
    if "photos" in workloads or "mixed" in workloads:  # Measuring it takes seconds, and only their floors need it.
        sustained = ceilings._replace(flops_per_second=measure_sustained_flops(device))
        notes.append(f"The GPU sustains {rounded(sustained.flops_per_second / 1e12)} TFLOP/s.")
    options = {**options, "load_format": "dummy"}
    mixed_figures = []
    with tempfile.TemporaryDirectory() as folder:
        subject = SUBJECTS[shape](Path(folder))
        work, tower_flops = subject.work()
        work = work.quantized(options, multiplies_fp8=has_fp8_arithmetic(device))
        with LLM(folder, **options) as llm:
            answer = _inlaid_answer(subject, llm)
            with record_compilations() as compiled:
                inlaid_times = _measure(subject, answer, workloads, num_runs)
            spreads = _expert_spreads(subject, llm, workloads)
            if "mixed" in workloads and isinstance(subject, QwenVL):
                mixed_figures.append(time_mixed(subject, llm, work, sustained, num_runs))
            if "text-decode" in workloads:
                inlaid_times["text-decode"] = _time_text_decode(llm, num_runs)
        if "text-decode" in workloads and subject.text_architecture:
            with LLM(folder, **options | {"architecture": subject.text_architecture}) as llm:
                inlaid_times[NO_TOWER] = _time_text_decode(llm, num_runs)

    prompt_len = subject.num_opening_tokens + len(QUESTION)
    follow_up_experts = spreads["follow-up"].mean() if "follow-up" in spreads else None
    photos_floor = work.roofline_time(
        sustained,
        tower_flops,
        prompt_len,
        PHOTOS_OUTPUT_LEN,
        batch_size=subject.num_requests,
        num_experts_read=spreads["photos"].mean(subject.num_requests) if "photos" in spreads else None,
    )
    units_and_floors = {
        "first-token": ("ms", work.roofline_time(ceilings, tower_flops, prompt_len, 1)),
        "decode": ("tokens/s", work.decode_token_time(ceilings, prompt_len, DECODE_OUTPUT_LEN)),
        "photos": ("requests/s", photos_floor),
        "follow-up": ("ms", work.follow_up_time(ceilings, follow_up_experts)),
        "text-decode": ("tokens/s", work.decode_token_time(ceilings, len(QUESTION), DECODE_OUTPUT_LEN)),
    }
    units_and_floors[NO_TOWER] = units_and_floors["text-decode"]
    names = [name for name in (*workloads, NO_TOWER) if name in inlaid_times]
    figures = [Figure(name, *units_and_floors[name], inlaid_times[name], []) for name in names]
    notes.append(describe_compilations(compiled))
    for spread in spreads.values():
        notes += spread.describe(subject.num_requests)
    return Report(torch.cuda.get_device_name(device), *ceilings, figures + mixed_figures, notes)


def _measure(subject: Subject, answer: Answer, workloads: Sequence[str], num_runs: int) -> dict[str, list[float]]:
    """Return each run's seconds for one unit of work, by workload."""

    def time_batch(num_requests: int, max_tokens: int) -> float:
        return _wall_time(partial(answer, subject.take(num_requests), max_tokens, QUESTION))

    time_batch(1, DECODE_OUTPUT_LEN if "decode" in workloads else 2)  # a warm-up, at every length that will be timed
    num_short_runs = 3 * num_runs  # Short runs are noisy.
    times = {"first-token": [time_batch(1, 1) for _ in range(num_short_runs)]}
    first_token_time = statistics.median(times["first-token"])
    if "decode" in workloads:
        request_times = [time_batch(1, DECODE_OUTPUT_LEN) for _ in range(num_runs)]
        times["decode"] = [(seconds - first_token_time) / (DECODE_OUTPUT_LEN - 1) for seconds in request_times]
    if "photos" in workloads:
        batch_size = subject.num_requests
        time_batch(min(batch_size, WARM_UP_REQUESTS), 2)
        times["photos"] = [time_batch(batch_size, PHOTOS_OUTPUT_LEN) / batch_size for _ in range(num_runs)]
    if "follow-up" in workloads:
        times["follow-up"] = []
        for index in range(num_short_runs):
            files = subject.take(1)
            answer(files, 1, QUESTION)
            times["follow-up"].append(_wall_time(partial(answer, files, 1, _follow_up_question(index))))
    return times


def _follow_up_question(index: int) -> list[int]:
    return random.Random(index + 1).sample(range(100_000), FOLLOW_UP_QUESTION_LEN)


def _expert_spreads(subject: Subject, llm: LLM, workloads: Sequence[str]) -> dict[str, ExpertSpread]:
    """Count the experts that the steps of `photos` and `follow-up` use, by workload. A dense model gets no counts."""
    assert isinstance(llm._engine_client, InprocClient)
    runner = llm._engine_client.engine.runner
    answer = _inlaid_answer(subject, llm)
    spreads = {}
    if "photos" in workloads:
        spreads["photos"] = count_experts(
            runner, lambda: answer(subject.take(subject.num_requests), SPREAD_OUTPUT_LEN, QUESTION)
        )
    if "follow-up" in workloads:
        files = subject.take(1)
        answer(files, 1, QUESTION)
        spreads["follow-up"] = count_experts(runner, partial(answer, files, 1, _follow_up_question(0)))
    return {name: spread for name, spread in spreads.items() if spread is not None}


def _time_text_decode(llm: LLM, num_runs: int) -> list[float]:
    """Return each run's seconds for one decode step of a prompt that has no media."""

    def time_request(max_tokens: int) -> float:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        return _wall_time(partial(llm.generate, {"prompt_token_ids": QUESTION}, params, use_tqdm=False))

    time_request(2)  # a warm-up
    return [(time_request(DECODE_OUTPUT_LEN) - time_request(1)) / (DECODE_OUTPUT_LEN - 1) for _ in range(num_runs)]


def _wall_time(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _inlaid_answer(subject: Subject, llm: LLM) -> Answer:
    """Return an `Answer` that runs in Inlaid, and asserts that the engine did the work that the floor counts."""

    def answer(files: Sequence[Files], max_tokens: int, question: Sequence[int]) -> None:
        is_follow_up = question is not QUESTION
        prompts = [{"prompt_token_ids": [*subject.opening, *question], "multi_modal_data": media} for media in files]
        num_hits_before = llm._engine_client.stats.mm_cache_hits
        for output in llm.generate(prompts, SamplingParams(max_tokens=max_tokens, ignore_eos=True), use_tqdm=False):
            assert len(output.prompt_token_ids) - len(question) == subject.num_opening_tokens, WRONG_WORK
            assert len(output.outputs[0].token_ids) == max_tokens, WRONG_WORK
            if subject.num_opening_tokens >= EngineConfig.block_size:  # Only whole blocks are cached.
                cached_share = round(output.num_cached_tokens / subject.num_opening_tokens, 1)
                assert cached_share == (1 if is_follow_up else 0), WRONG_WORK
        # A follow-up runs no encoder, and every other request runs them all.
        num_hits = llm._engine_client.stats.mm_cache_hits - num_hits_before
        assert num_hits == (subject.num_items if is_follow_up else 0), WRONG_WORK

    return answer
