"""This module runs the GPU workloads whose requests aren't all one photo: `mixed`, `text` and `gaps`."""

import asyncio
import random
import tempfile
import time
from collections.abc import Mapping
from contextlib import aclosing
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from inlaid.async_llm import AsyncLLM
from inlaid.kernels.fp8 import has_fp8_arithmetic
from inlaid.llm import LLM
from inlaid.models.checkpoint import Checkpoint
from inlaid.sampling_params import SamplingParams
from inlaid.tools.bench import shapes
from inlaid.tools.bench.compilations import describe_compilations, record_compilations
from inlaid.tools.bench.floor import WRONG_WORK, Ceilings, measure_ceilings, measure_sustained_flops, select_gpu
from inlaid.tools.bench.photos import MixedRequest, Photos
from inlaid.tools.bench.subjects import QwenVL
from inlaid.tools.bench.work import DecoderWork, llama_work
from inlaid.tools.report import Figure, Report

NUM_REQUESTS = 256
TEXT_LEN = 1024  # of both the prompt and the output, in `text`
LARGE_IMAGE_SIZE = (2048, 1536)
NUM_LARGE_IMAGES = 24
NUM_SENDERS = 4


def time_mixed(subject: QwenVL, llm: LLM, work: DecoderWork, sustained: Ceilings, num_runs: int) -> Figure:
    """Time `mixed`. Every run has the same image sizes with new pixels, and the warm-up has other sizes."""
    rng = random.Random(0)
    photos = Photos(0)
    warm_up_requests = [MixedRequest.sample(rng) for _ in range(8)]
    timed_requests = [MixedRequest.sample(rng) for _ in range(NUM_REQUESTS)]

    def prompt_len(request: MixedRequest) -> int:
        return request.num_text_tokens + sum(subject.image_work(*size).num_tokens for size in request.image_sizes)

    def time_per_request(requests: list[MixedRequest]) -> float:
        jpegs = iter(photos.make_all([size for request in requests for size in request.image_sizes]))
        prompts = []
        for request in requests:
            num_images = len(request.image_sizes)
            token_ids = [*subject.opening] * num_images + rng.choices(range(100_000), k=request.num_text_tokens)
            images = list(islice(jpegs, num_images))
            prompts.append({"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}})
        params = [SamplingParams(max_tokens=request.max_tokens, ignore_eos=True) for request in requests]
        start = time.perf_counter()
        with record_compilations() as compiled:
            outputs = llm.generate(prompts, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        assert not compiled, describe_compilations(compiled)
        lengths = [(len(output.prompt_token_ids), len(output.outputs[0].token_ids)) for output in outputs]
        assert lengths == [(prompt_len(request), request.max_tokens) for request in requests], WRONG_WORK
        return elapsed / len(requests)

    time_per_request(warm_up_requests)
    # All the requests are sent at once, and the steps are as many as the longest answer's tokens.
    flops = 0.0
    num_bytes = max(request.max_tokens for request in timed_requests) * work.weight_bytes()
    for request in timed_requests:
        flops += work.tower_flop_cost * sum(subject.image_work(*size).tower_flops for size in request.image_sizes)
        flops += work.flops(prompt_len(request), request.max_tokens)
        num_bytes += work.cache_bytes(prompt_len(request), request.max_tokens)
    floor = max(flops / sustained.flops_per_second, num_bytes / sustained.bytes_per_second) / NUM_REQUESTS
    times = [time_per_request(timed_requests) for _ in range(num_runs)]
    return Figure("mixed", "requests/s", floor, times, [])


def run_text(num_runs: int, options: Mapping[str, Any]) -> Report:
    """Time `text`: one large batch of text prompts, on Qwen3-8B's architecture."""
    device = select_gpu("text", options)
    rng = random.Random(0)
    ceilings = measure_ceilings(device)
    sustained = ceilings._replace(flops_per_second=measure_sustained_flops(device))

    def time_batch(llm: LLM) -> float:
        prompts = [{"prompt_token_ids": rng.choices(range(100_000), k=TEXT_LEN)} for _ in range(NUM_REQUESTS)]
        start = time.perf_counter()
        outputs = llm.generate(prompts, SamplingParams(max_tokens=TEXT_LEN, ignore_eos=True), use_tqdm=False)
        assert {len(output.outputs[0].token_ids) for output in outputs} == {TEXT_LEN}, WRONG_WORK
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        shapes.write_qwen3(Path(folder), shapes.QWEN3_8B, {"eos_token_id": 151645, "do_sample": False})
        work = llama_work(Checkpoint(folder).config).quantized(options, multiplies_fp8=has_fp8_arithmetic(device))
        with LLM(folder, **{**options, "load_format": "dummy"}) as llm:
            times = [time_batch(llm) for _ in range(num_runs)]
    floor = NUM_REQUESTS * work.roofline_time(sustained, 0, TEXT_LEN, TEXT_LEN, batch_size=NUM_REQUESTS)
    return Report(torch.cuda.get_device_name(device), *ceilings, [Figure("text", "s", floor, times, [])])


def run_gaps(num_runs: int, options: Mapping[str, Any]) -> Report:
    """Time `gaps`: the inter-token latency of one stream, while other clients keep sending large images."""
    device = select_gpu("gaps", options)
    photos = Photos(0)
    ceilings = measure_ceilings(device)
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_qwen2_5_vl_7b(Path(folder))
        with AsyncLLM(folder, **{**options, "load_format": "dummy"}) as llm:
            for _ in range(num_runs):
                jpegs = photos.make_all([LARGE_IMAGE_SIZE] * NUM_LARGE_IMAGES)
                runs.append(asyncio.run(_measure_gaps(llm, jpegs)))
    figures = [
        Figure(f"gap, {name}", "ms", None, [float(np.percentile(gaps, percentile)) for gaps in runs], [])
        for name, percentile in (("median", 50), ("99th percentile", 99), ("longest", 100))
    ]
    figures.append(Figure("large images", "requests/s", None, [sum(gaps) / NUM_LARGE_IMAGES for gaps in runs], []))
    return Report(torch.cuda.get_device_name(device), *ceilings, figures)


async def _measure_gaps(llm: AsyncLLM, jpegs: list[bytes]) -> list[float]:
    """Return the gaps between one stream's tokens, from the first image's arrival to the last one's answer."""

    async def send_images() -> None:
        while jpegs:
            prompt = {"prompt_token_ids": [*QwenVL.opening, 0], "multi_modal_data": {"image": jpegs.pop()}}
            async for _ in llm.generate(prompt, SamplingParams(max_tokens=1)):
                pass

    endless = SamplingParams(max_tokens=8192, ignore_eos=True)
    async with aclosing(llm.generate({"prompt_token_ids": [0]}, endless, deltas=True)) as stream:
        await anext(stream)
        token_times = [time.perf_counter()]
        senders = asyncio.gather(*(send_images() for _ in range(NUM_SENDERS)))
        while not senders.done():
            await anext(stream)
            token_times.append(time.perf_counter())
    await senders
    return [later - earlier for earlier, later in pairwise(token_times)]
