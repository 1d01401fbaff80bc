"""Adapters work with the engine's other features: CUDA graphs, deterministic mode, tensor parallelism and splits."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from inlaid import InvalidRequest, SamplingParams
from inlaid.core.adapter import Adapter
from inlaid.core.request import make_requests
from inlaid.engine.adapter_mirror import ReceivedAdapters, SentAdapters
from inlaid.layers import lora
from inlaid.layers.lora_slots import AdapterSlots
from inlaid.runner import cuda_graphs
from inlaid.tools.bench import adapters as adapters_bench
from tests.support import splits
from tests.support.adapters import WITH_LORA, assert_each_matches, generate_together, three_adapters
from tests.support.harness import DEVICE, SMALL, Rig, every_logprob, small_llm, table
from tests.support.tiny import SPECIAL, picture


def with_and_without(family, folder):
    """Return the references and the requests for the base model and for three adapters."""
    adapters = three_adapters(family, folder)
    return [family, *(adapter.merged for adapter in adapters)], [None, *(adapter.request for adapter in adapters)]


class _SelectionKeepingPool:
    """An eager call stands in for a replay. Like a graph, it keeps the selection's form from its capture."""

    def __init__(self, model):
        self._selection = model.adapter_slots._selection
        self.num_adapter_replays = 0

    def capture(self, work):
        captured = dict(vars(self._selection))

        def replay():
            vars(self._selection).update(captured)
            self.num_adapter_replays += captured["is_in_graph"]
            return work()

        return replay


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the next test replays real graphs")
def test_batches_that_were_captured_before_any_adapter_was_loaded_match_peft(llama, tmp_path, interpreted, monkeypatch):
    references, requests = with_and_without(llama, tmp_path)
    prompt = llama.prompt("In a graph")
    with small_llm(llama, **WITH_LORA, enforce_eager=True, max_num_batched_tokens=32) as llm:
        runner = llm._engine_client.engine.runner
        pool = _SelectionKeepingPool(runner.model)
        monkeypatch.setattr(cuda_graphs, "GraphPool", lambda: pool)
        with torch.inference_mode():
            runner.graphs = cuda_graphs.CudaGraphRunner(runner.model, runner.batch_builder, runner.kv_cache)
        outputs = generate_together(llm, [prompt] * 3, every_logprob(2), lora_request=requests[:3])
        num_replays = pool.num_adapter_replays
        outputs += llm.generate(prompt, every_logprob(2))
        assert pool.num_adapter_replays == num_replays > 0
    assert_each_matches([*references[:3], llama], outputs, prompt)


@pytest.mark.gpu
def test_adapters_match_peft_under_cuda_graphs(qwen_vl, tmp_path):
    references, requests = with_and_without(qwen_vl, tmp_path)
    prompt = qwen_vl.prompt("Look: ", picture(0, 140, 84), " What is it?")
    with small_llm(qwen_vl, **WITH_LORA | {"max_loras": 2}) as llm:
        assert llm._engine_client.engine.runner.graphs._adapter_replays
        for _ in range(2):
            assert_each_matches(
                references, llm.generate([prompt] * 4, every_logprob(12), lora_request=requests), prompt
            )


@pytest.mark.slow_except("native")
@pytest.mark.parametrize("kernels", ["native", "triton"])
def test_deterministic_mode_gives_the_same_bits_in_any_slot_and_batch(llama, tmp_path, request, kernels, monkeypatch):
    references, requests = with_and_without(llama, tmp_path)
    if kernels == "triton":
        request.getfixturevalue("interpreted")
        pytest.importorskip("tests.support.interpreter").multiply_alike_in_every_row(monkeypatch)
    prompt = llama.prompt("Bits")
    options = {"deterministic": True, "enable_prefix_caching": False, "enforce_eager": DEVICE == "cpu"}
    with small_llm(llama, **WITH_LORA | {"max_loras": 2}, **options) as llm:
        alone = [llm.generate(prompt, every_logprob(2), lora_request=request)[0] for request in requests]
        together = generate_together(llm, [prompt] * 4, every_logprob(2), lora_request=requests)
    assert_each_matches(references, alone, prompt)
    for output, expected in zip(together, alone, strict=True):
        np.testing.assert_array_equal(table(output), table(expected))


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5"])
def test_two_ranks_share_each_adapter(families, name, tmp_path):
    family = families(name)
    references, requests = with_and_without(family, tmp_path)
    prompt = family.prompt("Look: ", picture(0), " What is it?")
    with small_llm(family, **WITH_LORA | {"max_loras": 2}, tensor_parallel_size=2) as llm:
        assert_each_matches(
            references, generate_together(llm, [prompt] * 4, every_logprob(), lora_request=requests), prompt
        )


@pytest.mark.slow_except("qwen2_5_vl")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "mllama"])
def test_adapters_survive_a_split_and_a_hand_off_is_refused_with_another(families, name, tmp_path):
    family = families(name)
    references, requests = with_and_without(family, tmp_path)
    prompts = [family.prompt("Look: ", picture(0), " What is it?")] * 4
    params = every_logprob()
    with splits.workers(family, "encoder", "prefill", "decode", **WITH_LORA) as (encoder, prefill, decode):
        encoded = splits.passed_on(encoder.generate(prompts, lora_request=requests), "context_only")
        with pytest.raises(InvalidRequest, match="made with another adapter"):
            prefill.generate(prompts[1], params, disaggregated_params=encoded[1])
        if name == "qwen2_5_vl":  # An adapter that leaves the tower alone can use what the base model encoded.
            encoded[0], encoded[2] = encoded[2], encoded[0]
        contexts = prefill.generate(prompts, params, disaggregated_params=encoded, lora_request=requests)
        for index in range(4):
            with pytest.raises(InvalidRequest, match="made with another adapter"):
                splits.decoded(decode, [contexts[index]], params, lora_request=requests[index - 1])
        outputs = splits.decoded(decode, contexts, params, lora_request=requests)
        splits.wait_for_baseline(encoder, prefill, decode)
    assert_each_matches(references, outputs, prompts[0])


def test_an_engine_process_is_sent_an_adapter_once_and_forgets_it_with_the_front_end():
    sent = SentAdapters()
    received = ReceivedAdapters()

    def send(adapter):
        stripped, dropped_keys = sent.strip(adapter)
        sent.update(stripped, dropped_keys)
        copied = stripped and Adapter(**vars(stripped))
        return bool(stripped and stripped.replacements), received.restore(copied, dropped_keys)

    adapter = Adapter(b"key", b"", {}, {"weight": np.ones(1)})
    was_sent, first = send(adapter)
    assert was_sent and send(adapter) == (False, first)
    del adapter
    send(None)
    assert not received._by_key and first.replacements


class AdapterRig(Rig):
    """This rig's requests have adapters that change nothing, which is enough for the scheduler."""

    def add_for(self, name, max_tokens=4, priority=0):
        adapter = name and Adapter(name.encode(), b"", {}, {})
        prompt = self.input_processor.from_prompt("a")
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        core_request = self._factory.make(
            adapter.apply_to(prompt) if adapter else prompt, params, [next(self._request_ids)], "", 0, priority
        )
        core_request.adapter = adapter
        [request] = make_requests(core_request)
        self.engine.add(request)
        return request

    def runs(self, *requests):
        return [request.id in self.scheduler.running for request in requests]


def test_a_stream_of_requests_for_one_adapter_starves_no_other(llama):
    rig = AdapterRig(llama, enable_lora=True, max_loras=1)
    rig.add_for("busy")
    rig.step()
    waiting = rig.add_for("rare")
    base = rig.add_for(None)
    rig.step()
    assert rig.runs(waiting, base) == [False, True]
    for _ in range(12):
        rig.add_for("busy")
        rig.step()
    assert rig.outputs[waiting.id][-1].finish_reason == "length"
    rig.finish()


def test_an_adapters_queued_requests_run_together_and_an_urgent_one_takes_their_slot(llama):
    rig = AdapterRig(llama, enable_lora=True, max_loras=1)
    requests = [rig.add_for(name, 20) for name in "abab"]
    rig.step()
    assert rig.runs(*requests) == [True, False, True, False]
    assert rig.engine.stats().num_loras_running == 1
    base = rig.add_for(None, 20)
    rig.step()
    urgent = rig.add_for("c", priority=-1)
    rig.step()
    assert rig.runs(*requests, base, urgent) == [False] * 4 + [True, True]
    rig.finish()


@pytest.mark.slow
def test_the_benchmark_runs_eight_adapters_in_one_step(qwen_vl, monkeypatch):
    subject = SimpleNamespace(
        folder=qwen_vl.folder,
        opening=[SPECIAL[f"<|{name}|>"] for name in ("vision_start", "image_pad", "vision_end")],
        take=lambda count: [{"image": picture(index)} for index in range(count)],
        num_requests=8,
    )
    held = []
    hold = AdapterSlots.hold
    monkeypatch.setattr(AdapterSlots, "hold", lambda slots, adapters: held.append(adapters) or hold(slots, adapters))
    times = adapters_bench.measure(subject, [1, 2, 3], 100, 1, SMALL)
    assert len(times) == 4
    full_steps = [adapters for adapters in held if len(adapters) == 8]
    assert {bool(adapters[0].media_key) for adapters in full_steps} == {False, True}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_name", ["gemm", "expand_and_activate"])
def test_an_adapters_kernels_are_compiled_at_load(kernel_name):
    """The profile run has no adapter, and with `enforce_eager` or several ranks no graph is captured."""

    def weight_shapes():
        weights = (call.args[1].weight if kernel_name == "gemm" else call.args[2] for call in kernel.call_args_list)
        return {weight.shape for weight in weights}

    slots = AdapterSlots(lora.SlotOptions(2, 8, torch.device(DEVICE), torch.float32, True), lambda name: False)
    with mock.patch.object(lora, kernel_name, wraps=getattr(lora, kernel_name)) as kernel, torch.inference_mode():
        part = lora.LinearPart("q_proj.weight", (48, 32), None, has_bias=False)
        layer = slots.wrap(lambda x: x.new_zeros(len(x), 48), [part], "", (0, 0))
        at_load = weight_shapes()
        kernel.reset_mock()
        slots.select_for_graph(np.array([0, 1]))
        layer(torch.zeros(2, 32, device=DEVICE))
    assert set() < weight_shapes() <= at_load
