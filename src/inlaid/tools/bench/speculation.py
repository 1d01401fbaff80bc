"""The `speculation` workload times one long answer with drafts that are right, useless or a draft head's."""

import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from inlaid.core.speculation import StepCosts
from inlaid.engine.core import EngineCore
from inlaid.engine.inproc_client import InprocClient
from inlaid.llm import LLM
from inlaid.outputs import CompletionOutput
from inlaid.sampling_params import SamplingParams
from inlaid.tools.bench.floor import measure_ceilings, select_gpu
from inlaid.tools.bench.gpu import DECODE_OUTPUT_LEN, QUESTION, SUBJECTS
from inlaid.tools.bench.subjects import Subject
from inlaid.tools.report import Figure, Report

PLAIN = "plain"
HEAD_STEPS = "steps with three drafts from the head"


def run(shape: str, num_runs: int, options: Mapping[str, Any]) -> Report:
    """Time decoding on the subject named `shape`, and compare each kind of draft with none."""
    device = select_gpu("speculation", options)
    ceilings = measure_ceilings(device)
    with tempfile.TemporaryDirectory() as folder:
        times = measure(SUBJECTS[shape](Path(folder)), QUESTION, DECODE_OUTPUT_LEN, num_runs, options)
    units = {HEAD_STEPS: "steps/s"}
    figures = [Figure(name, units.get(name, "tokens/s"), None, seconds, []) for name, seconds in times.items()]
    baseline = statistics.median(times.pop(PLAIN))
    ratios = {name: statistics.median(seconds) / baseline for name, seconds in times.items()}
    notes = [f"{name}: {ratio:.2f} times a plain step's time." for name, ratio in ratios.items()]
    return Report(torch.cuda.get_device_name(device), *ceilings, figures, notes)


def measure(
    subject: Subject, question: Sequence[int], max_tokens: int, num_runs: int, options: Mapping[str, Any]
) -> dict[str, list[float]]:
    """Return each run's seconds for one token, or for one step of the head, by the name of its figure."""
    # At this temperature the noise decides, so a step's last bits don't change the answer and spoil the prediction.
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=1000, top_k=0, top_p=1, seed=0)
    prompt = {"prompt_token_ids": [*subject.opening, *question], "multi_modal_data": subject.take(1)[0]}

    def answer(llm: LLM, params: SamplingParams) -> CompletionOutput:
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]

    def time_runs(llm: LLM, params: SamplingParams, *, counts_steps: bool = False) -> list[float]:
        answer(llm, params)  # This warm-up leaves the prompt in the prefix cache.
        times = []
        for _ in range(num_runs):
            start = time.perf_counter()
            num_accepted = answer(llm, params).num_accepted_tokens
            times.append((time.perf_counter() - start) / (max_tokens - num_accepted if counts_steps else max_tokens))
        return times

    options = {**options, "load_format": "dummy", "speculative_config": None}
    with LLM(subject.folder, **options) as llm:
        times = {PLAIN: time_runs(llm, params)}
        for name, seed in {"a right prediction": 0, "a useless prediction": 1}.items():
            prediction = answer(llm, replace(params, seed=seed)).text
            times[name] = time_runs(llm, replace(params, prediction=prediction))
    if subject.has_draft_head:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 3}
        with LLM(subject.folder, **options) as llm:
            assert isinstance(llm._engine_client, InprocClient) and isinstance(llm._engine_client.engine, EngineCore)
            speculator = llm._engine_client.engine.speculator
            # With drafts that seem free, every step has them, however well the head guesses.
            speculator.speculation = speculator.speculation._replace(costs=StepCosts(0, 0, 0), max_drafts=0)
            times[HEAD_STEPS] = time_runs(llm, params, counts_steps=True)
    return times
