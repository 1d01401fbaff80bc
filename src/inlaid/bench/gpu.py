"""The GPU workloads: the Qwen2.5-VL-7B shape with random weights, timed from JPEG bytes to the last token."""

import io
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from inlaid.bench.floor import DecoderWork, measure_ceilings, qwen_tower_flops
from inlaid.bench.photos import Photos
from inlaid.bench.report import Figure, Report
from inlaid.bench.shapes import QWEN_IMAGE_SETTINGS, QWEN_SPECIAL_TOKENS, write_qwen2_5_vl_7b
from inlaid.llm import LLM
from inlaid.models.registry import choose_device
from inlaid.sampling_params import SamplingParams

SIDE, SIDE_CELLS, NUM_TEXT_TOKENS = 1024, 37, 64
NUM_PROMPT_TOKENS = SIDE_CELLS**2 + NUM_TEXT_TOKENS
DECODE_TOKENS, PHOTOS_TOKENS = 256, 128
NUM_PHOTOS, PEER_BATCH = 256, 64
START, PLACEHOLDER, END = (QWEN_SPECIAL_TOKENS[f"<|{name}|>"] for name in ("vision_start", "image_pad", "vision_end"))
QUESTION = random.Random(0).sample(range(100_000), NUM_TEXT_TOKENS - 2)

FOLLOW_UP_TOKENS = 32
NO_TOWER = "text-decode, no tower"

Answer = Callable[[Sequence[bytes], int, Sequence[int]], None]  # generates so many tokens for a question on each JPEG


def run(workloads: Sequence[str], num_runs: int, with_peer: bool, options: Mapping[str, Any]) -> Report:
    device = choose_device(options["device"])
    if device.type != "cuda":
        raise ValueError(f"The workload {workloads[0]} needs a CUDA GPU. Without one, try `inlaid bench cpu`.")
    torch.cuda.set_device(device)
    ceilings = measure_ceilings(device)
    with tempfile.TemporaryDirectory() as folder:
        write_qwen2_5_vl_7b(Path(folder))
        config = transformers.AutoConfig.from_pretrained(folder)
        options = {**options, "load_format": "dummy"}
        with LLM(folder, **options) as llm:
            ours = _measure(inlaid_answer(llm), workloads, num_runs, NUM_PHOTOS)
            if "text-decode" in workloads:
                ours["text-decode"] = _text_decode(llm, num_runs)
        if "text-decode" in workloads:
            with LLM(folder, **options | {"architecture": "Qwen2ForCausalLM"}) as llm:
                ours[NO_TOWER] = _text_decode(llm, num_runs)
        theirs = _measure(_peer_answer(folder, device), workloads, num_runs, PEER_BATCH) if with_peer else {}

    work, tower = DecoderWork(config.text_config, 2), qwen_tower_flops(config.vision_config, SIDE_CELLS)
    units_and_floors = {
        "first-token": ("ms", work.request_time(ceilings, tower, NUM_PROMPT_TOKENS, 1)),
        "decode": ("tokens/s", work.lone_token_time(ceilings, NUM_PROMPT_TOKENS, DECODE_TOKENS)),
        "photos": ("requests/s", work.request_time(ceilings, tower, NUM_PROMPT_TOKENS, PHOTOS_TOKENS)),
        "follow-up": ("ms", work.weight_bytes / ceilings.bytes_per_second),
        "text-decode": ("tokens/s", work.lone_token_time(ceilings, len(QUESTION), DECODE_TOKENS)),
    }
    units_and_floors[NO_TOWER] = units_and_floors["text-decode"]
    names = [*workloads, *[NO_TOWER] * (NO_TOWER in ours)]
    figures = [Figure(name, *units_and_floors[name], ours[name], theirs.get(name, [])) for name in names]
    return Report(torch.cuda.get_device_name(device), *ceilings, figures)


def _measure(answer: Answer, workloads: Sequence[str], num_runs: int, batch_size: int) -> dict[str, list[float]]:
    photos = Photos(SIDE)

    def seconds(count: int, max_tokens: int) -> float:
        return _time(partial(answer, photos.take(count), max_tokens, QUESTION))

    seconds(1, DECODE_TOKENS if "decode" in workloads else 2)  # a warm-up, at every length that will be timed
    times = {"first-token": [seconds(1, 1) for _ in range(3 * num_runs)]}  # short, and so noisy
    first = statistics.median(times["first-token"])
    if "decode" in workloads:
        times["decode"] = [(seconds(1, DECODE_TOKENS) - first) / (DECODE_TOKENS - 1) for _ in range(num_runs)]
    if "photos" in workloads:
        seconds(PEER_BATCH, 2)
        times["photos"] = [seconds(batch_size, PHOTOS_TOKENS) / batch_size for _ in range(num_runs)]
    if "follow-up" in workloads:
        times["follow-up"] = []
        for index in range(3 * num_runs):
            answer(seen := photos.take(1), 1, QUESTION)
            question = random.Random(index + 1).sample(range(100_000), FOLLOW_UP_TOKENS)
            times["follow-up"].append(_time(partial(answer, seen, 1, question)))
    return times


def _text_decode(llm: LLM, num_runs: int) -> list[float]:
    def seconds(max_tokens: int) -> float:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        return _time(partial(llm.generate, {"prompt_token_ids": QUESTION}, params, use_tqdm=False))

    seconds(2)
    return [(seconds(DECODE_TOKENS) - seconds(1)) / (DECODE_TOKENS - 1) for _ in range(num_runs)]


def _time(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def inlaid_answer(llm: LLM) -> Answer:
    def answer(jpegs: Sequence[bytes], max_tokens: int, question: Sequence[int]) -> None:
        token_ids = [START, PLACEHOLDER, END, *question]
        prompts = [{"prompt_token_ids": token_ids, "multi_modal_data": {"image": [jpeg]}} for jpeg in jpegs]
        for output in llm.generate(prompts, SamplingParams(max_tokens=max_tokens, ignore_eos=True), use_tqdm=False):
            cached_share = round(output.num_cached_tokens / SIDE_CELLS**2, 1)
            work = len(output.prompt_token_ids) - len(question), cached_share, len(output.outputs[0].token_ids)
            assert work == (SIDE_CELLS**2 + 2, question is not QUESTION, max_tokens), "This isn't the floor's work."

    return answer


def _peer_answer(folder: str, device: torch.device) -> Answer:
    with device:
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    processor = transformers.Qwen2VLImageProcessor(**QWEN_IMAGE_SETTINGS)

    def answer(jpegs: Sequence[bytes], max_tokens: int, question: Sequence[int]) -> None:
        images = processor([Image.open(io.BytesIO(jpeg)) for jpeg in jpegs], return_tensors="pt").to(device)
        token_ids = torch.tensor([[START, *[PLACEHOLDER] * SIDE_CELLS**2, END, *question]] * len(jpegs), device=device)
        model.generate(
            input_ids=token_ids,
            attention_mask=torch.ones_like(token_ids),
            mm_token_type_ids=(token_ids == PLACEHOLDER).int(),
            **images,
            do_sample=False,
            min_new_tokens=max_tokens,
            max_new_tokens=max_tokens,
        ).tolist()

    return answer
