"""Pooled outputs don't depend on how their requests are batched, chunked, cached or preempted."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

from inlaid import AsyncLLM, EngineError, Image, InvalidRequest, PoolingParams
from inlaid.core.request import make_requests
from inlaid.frontend.pooling import ONE_STEP
from inlaid.frontend.pooling_outputs import PoolingOutputProcessor, sum_of_maxima
from inlaid.runner.warm_up import _profile_run
from inlaid.tools.bench import embed as embed_bench
from tests.support import search
from tests.support.harness import (
    SAME,
    Rig,
    assert_same,
    count_encodings,
    every_logprob,
    plain_rig,
    small_llm,
    wait_until_idle,
)
from tests.support.tiny import picture


@pytest.fixture(scope="module")
def colqwen(families, tmp_path_factory):
    return search.colqwen2(families("qwen2_5_vl"), tmp_path_factory.mktemp("colqwen"))


def add(rig, prompt, pooling):
    request_id = next(rig._request_ids)
    core_request = rig._factory.make(
        rig.input_processor.from_prompt(prompt), ONE_STEP, [request_id], "", 0, pooling=pooling
    )
    rig.core_requests[request_id] = core_request
    [request] = make_requests(core_request)
    rig.engine.add(request)
    return request


def output_of(rig, request):
    rig.finish()
    processor = PoolingOutputProcessor(rig.core_requests[request.id], PoolingParams(), (), ())
    processor.inbox += rig.outputs[request.id]
    return processor.take()


def run(rig, prompt, pooling):
    return output_of(rig, add(rig, prompt, pooling))


def assert_close(output, expected):
    np.testing.assert_allclose(output.outputs.data, expected.outputs.data, rtol=0, atol=SAME)


@pytest.mark.slow_except("qwen2_5_vl-last|qwen3_5-mean|colqwen-tokens")
@pytest.mark.parametrize(
    ("name", "pooling"),
    [("colqwen", "tokens")]
    + [(name, pooling) for name in ("qwen2_5_vl", "qwen3_5", "gemma3", "mllama") for pooling in ("last", "mean")],
)
def test_every_point_of_preemption_gives_the_same_vectors(families, colqwen, name, pooling):
    family = colqwen if name == "colqwen" else families(name)
    prompt = family.prompt("Look at ", picture(0), " and tell me.")
    expected = run(plain_rig(family), prompt, pooling)
    rig = Rig(family)
    rig.set_max_num_batched_tokens(7)
    for num_steps in range(1, len(expected.prompt_token_ids) // 7 + 2):
        request = add(rig, prompt | {"cache_salt": str(num_steps)}, pooling)
        for _ in range(num_steps):
            rig.step()
        if request.id in rig.scheduler.running:
            rig.scheduler.preempt(request)
            if num_steps % 2:
                rig.uncache(request)
        assert_close(output_of(rig, request), expected)
    assert rig.scheduler.num_preemptions >= 3


def test_a_hit_skips_no_token_whose_vector_is_needed_but_spares_the_tower(colqwen):
    rig = Rig(colqwen)
    encodings = count_encodings(rig.model)
    prompt = colqwen.prompt("Look at ", picture(0), " and tell me.")
    first = run(rig, prompt, "tokens")
    second = run(rig, prompt, "tokens")
    assert_close(second, first)
    assert len(second.outputs.data) == len(second.prompt_token_ids)
    assert second.num_cached_tokens == 0 and len(encodings) == 1
    assert run(rig, prompt, "last").num_cached_tokens > 0


def test_pooling_shares_its_steps_with_sampling_and_scoring_of_prompts(qwen_vl):
    prompts = [qwen_vl.prompt(f"Number {index} ", picture(index), "?" * index) for index in range(6)]
    plain = plain_rig(qwen_vl)
    rig = Rig(qwen_vl)
    rig.set_max_num_batched_tokens(29)
    requests = []
    for prompt, kind in zip(
        prompts,
        [every_logprob(), "last", every_logprob(prompt_logprobs=1), "mean", "last", every_logprob()],
        strict=True,
    ):
        requests.append((add(rig, prompt, kind) if isinstance(kind, str) else rig.add(prompt, kind), prompt, kind))
    rig.finish()
    for request, prompt, kind in requests:
        if isinstance(kind, str):
            assert_close(output_of(rig, request), run(plain, prompt, kind))
        else:
            assert_same(rig.output(request), plain.run(prompt, kind))


@pytest.mark.parametrize("pooling", ["tokens", "mean"])
def test_the_deterministic_mode_gives_the_same_bits(colqwen, pooling):
    rig = Rig(colqwen, deterministic=True)
    prompt = colqwen.prompt("A", picture(0), "B")
    whole = run(rig, prompt, pooling)
    rig.set_max_num_batched_tokens(5)
    add(rig, "Another request.", pooling)
    np.testing.assert_array_equal(run(rig, prompt, pooling).outputs.data, whole.outputs.data)


@pytest.mark.slow
def test_the_head_runs_on_the_triton_kernels(colqwen, request):
    expected = run(plain_rig(colqwen), "A query.", "tokens")
    request.getfixturevalue("interpreted")
    assert_close(run(plain_rig(colqwen), "A query.", "tokens"), expected)


def test_the_profile_run_needs_no_output_layer(colqwen):
    rig = Rig(colqwen, max_num_batched_tokens=64)
    pooled = []
    head = rig.model.pooling_head
    rig.model.pooling_head = lambda hidden_states: pooled.append(len(hidden_states)) or head(hidden_states)
    with torch.inference_mode():
        _profile_run(rig.engine.runner, rig.engine.capacity, [])
    assert pooled == [64]


@pytest.mark.gpu
def test_cuda_graphs_give_the_same_vectors(colqwen):
    prompts = ["A", "A short query.", colqwen.prompt("Look at ", picture(0))]
    plain = plain_rig(colqwen)
    rig = Rig(colqwen)
    assert rig.engine.runner.graphs is not None
    requests = [(add(rig, prompt, pooling), prompt, pooling) for prompt in prompts for pooling in ("last", "tokens")]
    for request, prompt, pooling in requests:
        assert_close(output_of(rig, request), run(plain, prompt, pooling))


@pytest.mark.slow
def test_tensor_parallel_ranks_give_the_same_vectors(colqwen):
    with small_llm(colqwen, device="cpu", tensor_parallel_size=2) as llm:
        [output] = llm.embed(picture(0))
    np.testing.assert_allclose(output.outputs.data, search.token_vectors(colqwen, picture(0))[1], atol=1e-3)


def test_late_interaction_in_slices_equals_the_whole(monkeypatch):
    query, document = np.random.default_rng(0).normal(size=(2, 50, 8))
    monkeypatch.setattr("inlaid.frontend.pooling_outputs.MAX_SIMILARITIES", 150)
    assert sum_of_maxima(query, document) == pytest.approx((query @ document.T).max(axis=1).sum())


def test_the_async_api_matches_and_a_failed_or_cancelled_call_leaves_nothing(colqwen):
    pages = [picture(seed) for seed in range(20)]  # This is more than a call has open at once.
    query = search.token_vectors(colqwen, "Which?")[1]
    expected = [search.token_vectors(colqwen, page)[1] for page in pages]

    async def use(llm):
        scores, [embedded] = await asyncio.gather(llm.score("Which?", pages), llm.embed(pages[3]))
        expected_scores = [(query @ vectors.T).amax(1).sum() for vectors in expected]
        np.testing.assert_allclose([output.outputs.score for output in scores], expected_scores, atol=1e-3)
        np.testing.assert_allclose(embedded.outputs.data, expected[3], atol=1e-3)
        with pytest.raises(InvalidRequest, match=r"^prompts\[5\]: .* it is corrupt"):
            await llm.embed([*pages[:5], Image(b"broken"), *pages])
        task = asyncio.create_task(llm.embed(pages * 5))
        while not llm._engine_client._listeners:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not llm._streams

    with small_llm(colqwen, AsyncLLM, max_num_batched_tokens=40) as llm:
        asyncio.run(use(llm))
        wait_until_idle(llm)


@pytest.mark.slow
def test_the_benchmark_times_both_calls_on_new_photos(qwen_vl):
    seeds = count()
    with small_llm(qwen_vl) as llm:
        times = embed_bench.measure(llm, lambda size: [qwen_vl.prompt(picture(next(seeds))) for _ in range(size)], 4, 2)
    assert [len(runs) for runs in times.values()] == [2, 2] and next(seeds) == 20


def test_a_worker_of_a_split_refuses_by_name(qwen_vl):
    with small_llm(qwen_vl, role="prefill") as llm:
        for call in (partial(llm.embed, "A"), partial(llm.score, "A", "B")):
            with pytest.raises(InvalidRequest, match=r"can't be handed off.*role prefill"):
                call()


def test_a_vector_that_overflows_fails_its_prompt_alone(llama):
    with torch.inference_mode(), small_llm(llama) as llm:
        model = llm._engine_client.engine.runner.model
        model.embedding[llm._checkpoint.tokenizer.encode("~")[-1]] = torch.inf
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(llm.embed, ["One", "~", "Three"], return_exceptions=True)
            try:
                first, second, third = call.result(60)
            finally:
                llm.close()
    assert isinstance(second, EngineError) and "finite" in str(second)
    assert np.isfinite([first.outputs.data, third.outputs.data]).all()
