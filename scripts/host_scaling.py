"""This script prints the host's time and memory at a usual size and at ten times that, without the model's arithmetic.

With the argument `requests`, it prints the time that passes for single requests with ordinary files instead. With
`steps`, it prints the time of a decode step with each sampling option.

Steps are planned as for a GPU. Time is the process's, over all its threads; memory is the peak that Python traces.
"""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch

from inlaid import LLM, AsyncLLM, SamplingParams
from inlaid.kernels.attention import metadata
from inlaid.kernels.sampling.logprobs import TopLogprobs
from inlaid.runner import logprobs, sampler
from inlaid.tools.bench import shapes
from inlaid.tools.bench.chat_engines import chat_of
from inlaid.tools.bench.chat_workloads import ChatWorkloads, Scale
from inlaid.tools.bench.photos import Photos
from inlaid.tools.bench.subjects import QwenVL
from inlaid.tools.report import markdown_table, rounded

# The usual sizes are (requests at once, text tokens in each, images in each). The nth case grows the nth size.
CASES = {"Requests in the queue": (256, 64, 1), "Tokens in a prompt": (8, 4096, 0), "Images in a prompt": (8, 64, 16)}


def hollow_llm(folder, llm_class, **options):
    """Return an engine whose tiny model's layers, encoder and head are stubbed out, so that only host work is left."""
    sizes = {"hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 1}
    shapes.QWEN2_5_VL_7B.update(sizes, num_attention_heads=1, num_key_value_heads=1)
    shapes.QWEN2_5_VL_7B["vision_config"].update(depth=0, hidden_size=32, out_hidden_size=128, num_heads=2)
    shapes.write_qwen2_5_vl_7b(folder)
    (folder / "chat_template.jinja").write_text(shapes.CHATML_TEMPLATE)
    llm = llm_class(folder, load_format="dummy", device="cpu", max_num_batched_tokens=8192, **options)
    model = llm._engine_client.engine.runner.model
    model._run_layers = lambda batch, indices: batch.inputs if indices is None else batch.inputs[indices]
    model.encode = lambda items: model.embedding[:1].float().expand(sum(item.num_embeds for item in items), -1)
    model.logits = lambda hidden: hidden
    metadata.uses_triton = lambda device: True
    sampler.adjust_logits = lambda logits, *_: logits
    return llm


def measure(llm, photos, num_requests, num_tokens, num_images, *, trace_memory):
    """Run the requests at once, and return their CPU seconds or, with `trace_memory`, their peak memory in MB."""
    prompts = [
        {
            "prompt_token_ids": [*QwenVL.opening] * num_images + random.choices(range(100_000), k=num_tokens),
            "multi_modal_data": {"image": photos.take(num_images)},
        }
        for _ in range(num_requests)
    ]

    async def answer(prompt):
        async for _ in llm.generate(prompt, SamplingParams(max_tokens=32, ignore_eos=True), deltas=True):
            pass

    async def answer_all():
        await asyncio.gather(*map(answer, prompts))

    if trace_memory:
        tracemalloc.start()
    start = time.process_time()
    asyncio.run(answer_all())
    figure = tracemalloc.get_traced_memory()[1] / 1e6 if trace_memory else time.process_time() - start
    tracemalloc.stop()
    return figure


class HollowSampling:
    """This replaces the sampling kernels. Each sample is the next word, or the first token that its mask allows."""

    def __init__(self):
        self._word_ids = itertools.cycle(range(1000, 100_000))
        self._word_id = next(self._word_ids)
        self._forced_ids = {}
        sampler.apply_bitmasks = self._apply_bitmasks
        sampler.sample_tokens = self._sample_tokens
        sampler.search_score_thresholds = lambda *_: None
        logprobs.top_logprobs = self._top_logprobs

    def _apply_bitmasks(self, _, pairs, bitmasks):
        for row, mask in enumerate(bitmasks.numpy()):
            if not mask[self._word_id // 32] >> self._word_id % 32 & 1:
                first_id = int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax())
                self._forced_ids |= {index: first_id for index, mask_row in pairs.tolist() if mask_row == row}

    def _sample_tokens(self, scores, *_):
        token_ids = [self._forced_ids.pop(index, self._word_id) for index in range(len(scores))]
        self._word_id = next(self._word_ids)
        return torch.tensor(token_ids, dtype=torch.int32)

    def _top_logprobs(self, _, token_ids, count):
        listed_ids = token_ids[:, None] + torch.arange(1 + count)
        return TopLogprobs(listed_ids, torch.zeros(listed_ids.shape), token_ids)


def time_requests():
    with tempfile.TemporaryDirectory() as folder, hollow_llm(Path(folder), LLM) as llm:
        workloads = ChatWorkloads(chat_of(llm), 3, Scale())
        print_timings("Request", [*workloads.files(), *workloads.video()])


def time_steps():
    HollowSampling()
    torch.set_num_threads(1)  # A GPU's host leaves its other cores to the grammars.
    with tempfile.TemporaryDirectory() as folder, hollow_llm(Path(folder), LLM, kv_cache_tokens=200_000) as llm:
        llm._engine_client.engine.overlap = True
        workloads = ChatWorkloads(chat_of(llm), 9, Scale(timed_steps=512))
        print_timings("Step", list(workloads.sampling()))


def print_timings(subject, timings):
    rows = [[timing.name, rounded(1000 * statistics.median(timing.seconds))] for timing in timings]
    print(markdown_table([[subject, "Time (ms)"], *rows]))


def main():
    rows = [["Grown", "From, to", "Time (s)", "Ratio", "Memory (MB)", "Ratio"]]
    photos = Photos(224)
    with tempfile.TemporaryDirectory() as folder, hollow_llm(Path(folder), AsyncLLM, mm_processor_cache_gb=0) as llm:

        def mean(sizes, num_runs, trace_memory):
            return statistics.mean(measure(llm, photos, *sizes, trace_memory=trace_memory) for _ in range(num_runs))

        measure(llm, photos, 64, 64, 1, trace_memory=False)  # a warm-up
        for grown_index, (name, usual_sizes) in enumerate(CASES.items()):
            large_sizes = list(usual_sizes)
            large_sizes[grown_index] *= 10
            row = [name, f"{usual_sizes[grown_index]}, {large_sizes[grown_index]}"]
            # Times are means over equal amounts of work, so that garbage collections count alike in both.
            for trace_memory, num_usual_runs, num_large_runs in ((False, 20, 2), (True, 1, 1)):
                usual = mean(usual_sizes, num_usual_runs, trace_memory)
                large = mean(large_sizes, num_large_runs, trace_memory)
                row += [f"{usual:.3g}, {large:.3g}", f"{large / usual:.1f}"]
            rows.append(row)
    print(markdown_table(rows))


if __name__ == "__main__":
    if sys.argv[1:] == ["requests"]:
        time_requests()
    elif sys.argv[1:] == ["steps"]:
        time_steps()
    else:
        main()
