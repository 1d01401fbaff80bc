"""These tests check what only a GPU can show. The other tests also run on it, in float32, when there is one."""

import gc
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import permutations

import pytest
import torch
from PIL import Image

from inlaid import LLM, Audio, SamplingParams
from inlaid.layers.cuda_graph import GraphPool
from inlaid.tools.bench.gpu import QUESTION
from inlaid.tools.bench.hybrids import Gemma4, LargeQwen35, Qwen35
from inlaid.tools.bench.photos import Photos
from inlaid.tools.bench.shapes import write_qwen2_5_vl_7b
from inlaid.tools.bench.subjects import QwenVL
from inlaid.tools.verify.reference import follow_meta
from inlaid.tools.verify.samples import melody
from tests.support.full_size import assert_error_is_within_twice_the_references, random_family, rms
from tests.support.harness import Rig, assert_same, every_logprob, plain_rig, small_llm, table
from tests.support.tiny import EXPERTS, MARKERS, clip, picture, reference_logprobs

pytestmark = pytest.mark.gpu

FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}


def skip_without_memory(num_gigabytes):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < num_gigabytes * 1e9:
        pytest.skip(f"needs {num_gigabytes} GB of free GPU memory")


@contextmanager
def capped_at_24_gb():
    torch.cuda.set_per_process_memory_fraction(24e9 / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def mixed_prompts(family, count):
    items = [lambda _: "", lambda index: picture(index, 84 + 28 * index), lambda index: clip(index, 2 + index)]
    return [family.prompt("Text " * (index + 1), items[index % 3](index), "?") for index in range(count)]


@pytest.mark.parametrize("name", MARKERS)
@pytest.mark.parametrize("num_requests", [3, 5, 9])
def test_graphs_with_padding_equal_lone_eager_runs_in_any_order(families, name, num_requests):
    family = families(name)
    rig, plain, replays = Rig(family, max_num_seqs=32, enable_prefix_caching=False), plain_rig(family), []
    replay = rig.engine.runner.graphs.run
    rig.engine.runner.graphs.run = lambda chunks, shape: replays.append(len(chunks)) or replay(chunks, shape)
    jobs = [(prompt, every_logprob(5 + index)) for index, prompt in enumerate(mixed_prompts(family, num_requests))]
    cases = [(job, plain.run(*job)) for job in jobs]
    for order in permutations(cases[:3]):
        requests = [(rig.add(*job), expected) for job, expected in [*order, *cases[3:]]]
        rig.finish()
        for request, expected in requests:
            assert_same(rig.output(request), expected)
    assert set(replays) == set(range(1, num_requests + 1))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4_moe", "gemma4_edge"])
def test_cache_hits_and_preemption_under_graphs_equal_eager_runs(families, name):
    """Short questions replay prefill graphs, which must start from a state's snapshot or from a window's blocks."""
    family = families(name)
    prompts = [family.prompt("Look ", picture(0, 140, 112), "Why? " * count) for count in (1, 2, 5)]
    params = every_logprob(10)
    plain = plain_rig(family)
    rig = Rig(family)
    rig.run(family.prompt("Look ", picture(0, 140, 112), "An earlier question"), params)
    requests = [rig.add(prompt, params) for prompt in prompts]
    for _ in range(5):
        rig.step()
    rig.scheduler.preempt(requests[-1])
    rig.finish()
    for prompt, request in zip(prompts, requests, strict=True):
        assert rig.output(request).num_cached_tokens > 8
        assert_same(rig.output(request), plain.run(prompt, params))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "mllama", "qwen3_omni", "qwen3_5_moe", "gemma4_moe"])
def test_a_small_mixed_batch(families, name):
    """This test is small enough for compute-sanitizer, which CONTRIBUTING.md says how to run."""
    family = families(name)
    prompts = [*mixed_prompts(family, 3), {"prompt_token_ids": [1, 321, 320], "prompt_table": torch.ones(2, 96)}]
    rig = Rig(family, enforce_eager=True, max_num_batched_tokens=23, max_encoder_patches=256, max_num_seqs=4)
    params = every_logprob(3, repetition_penalty=1.2, top_k=9, prompt_logprobs=1)
    requests = [rig.add(prompt, params) for prompt in prompts]
    rig.finish()
    for prompt, request in zip(prompts, requests, strict=True):
        assert_same(rig.output(request), rig.run(prompt, params))


def test_a_capture_survives_garbage_that_holds_an_earlier_graph():
    ones = torch.ones(4, device="cuda")
    earlier_replays = [GraphPool().capture(lambda: ones + 1)]

    def forward():
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier_replays.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(1_000_000)]  # So many new objects start a collection of every generation.
        return ones + 2

    assert GraphPool().capture(forward)().tolist() == [3] * 4


def test_rows_made_on_another_stream_are_waited_for(llama):
    rows, busy = torch.zeros(5, 96, device="cuda"), torch.ones(8192, 8192, device="cuda")
    with small_llm(llama) as llm, torch.cuda.stream(torch.cuda.Stream()):
        rows += (busy @ busy @ busy @ busy)[0, 0].sign()
        [output] = llm.generate({"prompt_embeds": rows}, every_logprob())
    assert_same(output, plain_rig(llama).run({"prompt_embeds": torch.ones(5, 96)}, every_logprob()))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, {}) for name in MARKERS),
        *((name, FP8) for name in ("mllama", "qwen3_5_moe", "gemma4_moe")),
    ],
    ids=str,
)
def test_a_launch_neither_waits_for_the_device_nor_compiles(families, name, mode, monkeypatch):
    import triton

    family = families(name)
    rig, compiled = Rig(family, max_num_batched_tokens=50, **mode), []
    launch = rig.engine.runner.launch

    def strict_launch(step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    rig.engine.runner.launch = strict_launch
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    options = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.2, "frequency_penalty": 1, "min_tokens": 3, "logit_bias": {5: 1}},
        {"prompt_logprobs": 2},
    ]
    sound = Audio(melody(0, 2.3))
    prompts = [family.prompt("Look ", picture(index, 60 + 31 * index), clip(index), sound) for index in range(3)]
    prompts.append({"prompt_token_ids": [1, 321, 320], "prompt_table": torch.ones(2, 96)})
    requests = [rig.add(prompt, every_logprob(**each)) for prompt, each in zip(prompts, options, strict=True)]
    rig.finish()
    assert [rig.output(request).outputs[0].finish_reason for request in requests] == ["length"] * len(options)
    assert compiled == []


def with_every_expert(family, folder):
    """Return the family with routers that choose all their experts.

    At a near tie, rounding makes either engine choose another expert by chance. In a tiny model, one such token
    outweighs all the other error. The tests in float32 and at full size check the choice itself.
    """
    config = (family.folder / "config.json").read_text()
    config, count = re.subn(r'("num_experts_per_tok"|"top_k_experts"): \d+', rf"\1: {EXPERTS['num_experts']}", config)
    if not count:
        return family
    shutil.copytree(family.folder, folder)
    (folder / "config.json").write_text(config)
    return replace(family, folder=folder, model=type(family.model).from_pretrained(folder, use_kernels=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_error_is_within_twice_the_references(family, dtype, tmp_path):
    if family.name.startswith("gemma") and dtype == torch.float16:
        pytest.skip("Gemma refuses float16")
    family = with_every_expert(family, tmp_path / "every")
    prompt = family.prompt("Look: ", picture(0, 140, 84), " What is it?")
    with small_llm(family, dtype=dtype) as llm:
        [output] = llm.generate(prompt, every_logprob(24))
    rounded = type(family.model).from_pretrained(family.folder, dtype=dtype, use_kernels=False).cuda()
    if family.name == "mllama":
        follow_meta(rounded, [2, 3])  # Otherwise it is another model than the float32 one, and its error is large.
    inputs, token_ids = family.reference_inputs(prompt), output.outputs[0].token_ids
    exact = reference_logprobs(family.model, inputs, token_ids)
    assert rms(table(output) - exact) <= 2 * rms(reference_logprobs(rounded, inputs, token_ids) - exact)


@pytest.mark.parametrize(
    ("name", "subject_class", "num_gigabytes"),
    [("qwen2_5_vl", QwenVL, 45), ("qwen3_5", Qwen35, 50), ("gemma4_moe", Gemma4, 120)],
    ids=["qwen2.5-vl-7b", "qwen3.5-9b", "gemma-4-26b-a4b"],
)
def test_full_size_bf16_error_is_within_twice_the_references(name, subject_class, num_gigabytes, tmp_path, monkeypatch):
    skip_without_memory(num_gigabytes)
    assert_error_is_within_twice_the_references(random_family(name, subject_class, tmp_path), monkeypatch)


def test_full_size_serves_in_24_gb(tmp_path):
    skip_without_memory(60)
    write_qwen2_5_vl_7b(tmp_path)
    pictures = [*Photos(1024).take(40), Image.new("RGB", (3584, 3584), "teal"), picture(0, 2000, 900)]
    token_ids = [*QwenVL.opening, *QUESTION]
    prompts = [{"prompt_token_ids": token_ids, "multi_modal_data": {"image": [each]}} for each in pictures]
    params = SamplingParams(max_tokens=64, ignore_eos=True, temperature=1, top_p=0.9, logprobs=5)
    with capped_at_24_gb(), LLM(tmp_path, load_format="dummy") as llm:
        torch.cuda.reset_peak_memory_stats()
        outputs = llm.generate(prompts, params)
        print(llm._capacity, f"peak {torch.cuda.max_memory_reserved() / 1e9:.2f} GB")
        assert torch.cuda.max_memory_reserved() <= 0.9 * 24e9  # gpu_memory_utilization
    assert [len(output.outputs[0].token_ids) for output in outputs] == [64] * len(prompts)
    assert len(outputs[40].prompt_token_ids) > 16384  # the largest image that the model allows


def test_full_size_27b_serves_in_24_gb_with_4_bits(tmp_path):
    """These are the options that docs/precision.md gives for such a card."""
    skip_without_memory(30)
    subject = LargeQwen35(tmp_path)
    options = {"gpu_memory_utilization": 0.98, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
    options |= {"max_model_len": 8192, "mm_processor_kwargs": {"max_pixels": 2048 * 2048}}
    images = [*subject.take(16), {"image": Photos(3000).take(1)}]
    prompts = [{"prompt_token_ids": [*subject.opening, *QUESTION], "multi_modal_data": image} for image in images]
    with capped_at_24_gb(), LLM(tmp_path, load_format="dummy", quantization="int4", **options) as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=32, ignore_eos=True, logprobs=1))
        print(f"peak {torch.cuda.max_memory_reserved() / 1e9:.2f} GB")
    assert [len(output.outputs[0].token_ids) for output in outputs] == [32] * len(prompts)
    assert all(output.outputs[0].cumulative_logprob < 0 for output in outputs)  # None is NaN.
    assert len(outputs[-1].prompt_token_ids) > 4096
