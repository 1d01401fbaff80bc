"""Qwen3.5's draft head computes what a plain PyTorch one does, whatever is chunked or cached, and changes no answer."""

from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

from inlaid import InvalidRequest, SamplingParams
from inlaid.config import EngineConfig
from inlaid.core.speculation import CPU_COSTS, StepCosts
from inlaid.layers import attention
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.qwen3_5 import draft_head
from inlaid.runner import cuda_graphs
from inlaid.scheduler.drafts.speculator import DraftCounters
from inlaid.tools.bench import speculation as speculation_bench
from inlaid.tools.bench.shapes import write_tokenizer
from tests.engine.test_speculation import SCHEMA, cases_for
from tests.models.test_qwen3_5 import copy_with
from tests.support import search
from tests.support.adapters import WITH_LORA, generate_together, linear_layers, make_adapter
from tests.support.draft_head import ReferenceHead
from tests.support.harness import (
    DEVICE,
    LIKE_REFERENCE,
    SMALL,
    Rig,
    assert_same,
    error_against_reference,
    every_logprob,
    plain_rig,
    small_llm,
    table,
)
from tests.support.splits import decoded, prefilled
from tests.support.tiny import VOCAB_SIZE, picture, reference_logprobs

MTP = {"method": "mtp", "num_speculative_tokens": 3}


def with_head(family, model, head, folder):
    copy_with(family, folder, model.state_dict() | head.tensors())
    return SimpleNamespace(folder=folder, checkpoint=Checkpoint(str(folder)), head=head, base=family)


@pytest.fixture(scope="module")
def headed(families, tmp_path_factory):
    """Return a function that gives a tiny family a random head."""

    @cache
    def build(name):
        family = families(name)
        head = ReferenceHead(family.model.get_decoder())
        torch.manual_seed(0)
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3)
        return with_head(family, family.model, head, tmp_path_factory.mktemp(name))

    return build


def head_rig(model, costs=StepCosts(0, 0, 0), **options):  # noqa: B008
    """Return a rig in which only the head drafts. By default drafts cost nothing, so every step has them."""
    rig = Rig(model, speculative_config=MTP, **options)
    speculator = rig.engine.speculator
    speculator.speculation = speculator.speculation._replace(costs=costs)
    speculator.propose = lambda _: []
    return rig


def record_head_passes(rig):
    """Return a list that gains, for each pass of a lone request's head, its token's index and its logits."""
    passes = []
    head_logits = rig.engine.runner._head_logits

    def recording(chunks):
        logits = head_logits(chunks)
        passes.append((chunks[0].start, logits[0].float().cpu().clone()))
        return logits

    rig.engine.runner._head_logits = recording
    return passes


@torch.no_grad()
def reference_passes(model, prompt, first_token_id):
    """Return the logits of the three greedy drafts that follow a prompt and its first token."""
    family = model.base
    decoder = family.model.get_decoder()
    seen = {}

    def capture(_module, _args, kwargs, output):
        seen.update(kwargs, hidden_states=output.last_hidden_state)

    with decoder.register_forward_hook(capture, with_kwargs=True):
        reference_logprobs(family.model, family.reference_inputs(prompt), [first_token_id])
    hidden_states = seen["hidden_states"]
    positions = seen["position_ids"][-3:]
    next_embeds = seen["inputs_embeds"][:, 1:]
    token_id = first_token_id
    all_logits = []
    for _ in range(3):
        next_embeds = torch.cat((next_embeds, decoder.embed_tokens(torch.tensor([[token_id]]))), 1)
        guess = model.head(hidden_states, next_embeds, positions)[:, -1:]
        all_logits.append(family.model.lm_head(guess)[0, 0])
        token_id = int(all_logits[-1].argmax())
        hidden_states = torch.cat((hidden_states, guess), 1)
        positions = torch.cat((positions, torch.full((3, 1, 1), int(positions.max()) + 1)), 2)
    return torch.stack(all_logits)


def error_of_first_drafts(model, rig, prompt):
    passes = record_head_passes(rig)
    output = rig.run(prompt, SamplingParams(max_tokens=5, temperature=0, ignore_eos=True))
    indices, logits = zip(*passes[:3], strict=True)
    assert list(indices) == [len(output.prompt_token_ids) + offset for offset in range(3)]
    expected = reference_passes(model, prompt, output.outputs[0].token_ids[0])
    return (torch.stack(logits).log_softmax(1) - expected.log_softmax(1)).abs().max().item(), output


@pytest.mark.slow_except("qwen3_5-7")
@pytest.mark.parametrize("max_num_batched_tokens", [7, 256])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_drafts_equal_the_plain_heads_chunked_and_cached(headed, name, max_num_batched_tokens):
    model = headed(name)
    rig = head_rig(model, max_num_batched_tokens=max_num_batched_tokens)
    for index, question in enumerate(["What?", "Why is that?", "And then?"]):
        error, output = error_of_first_drafts(model, rig, model.base.prompt("See", picture(0, 140, 112), question))
        assert error < 1e-3
        assert (output.num_cached_tokens > 20) == (index > 0)


def test_a_next_turns_drafts_rest_on_no_rejected_draft(headed):
    model = headed("qwen3_5")
    rig = head_rig(model)
    first = model.base.prompt("See", picture(0), "What?")
    answer = rig.run(first, every_logprob(12, logit_bias=dict.fromkeys(range(64, 90), 30))).outputs[0]
    assert answer.num_rejected_tokens
    error, output = error_of_first_drafts(model, rig, model.base.prompt("See", picture(0), f"What?{answer.text}So?"))
    assert output.num_cached_tokens >= len(output.prompt_token_ids) - 4
    assert error < 1e-3


@pytest.mark.parametrize(
    ("owner", "name", "faulty"),
    [
        (attention, "without_first_key", lambda metadata: metadata),
        (draft_head, "load_states", lambda x, _: x[0].zero_()),
    ],
    ids=["the empty first slot is seen", "a chunk forgets the last hidden state"],
)
def test_a_fault_would_be_noticed(headed, owner, name, faulty, monkeypatch):
    model = headed("qwen3_5")
    monkeypatch.setattr(owner, name, faulty)
    error, _ = error_of_first_drafts(model, head_rig(model), model.base.prompt("See", picture(0), "What?"))
    assert error > 0.01


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests replay real graphs")
def test_the_triton_kernels_in_captured_batches(headed, request, monkeypatch):
    model = headed("qwen3_5")
    request.getfixturevalue("interpreted")
    monkeypatch.setattr(cuda_graphs, "GraphPool", lambda: SimpleNamespace(capture=lambda work: work))
    rig = head_rig(model, enforce_eager=True, max_num_batched_tokens=16)
    runner = rig.engine.runner
    with torch.inference_mode():
        runner.graphs = cuda_graphs.CudaGraphRunner(rig.model, runner.batch_builder, runner.kv_cache)
    error, _ = error_of_first_drafts(model, rig, model.base.prompt("See", picture(0), "What is it?"))
    assert error < 1e-3


@pytest.mark.slow_except("overlap")
@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": False}, {"kv_cache_dtype": "fp8"}, {"deterministic": True}],
    ids=["overlap", "serial", "fp8", "deterministic"],
)
def test_the_head_changes_no_answer(headed, options):
    model = headed("qwen3_5")
    cases = cases_for(model.base)
    cases.append(("Say", every_logprob(20, ignore_eos=False, structured_outputs={"json": SCHEMA})))
    cases.append(("Say", every_logprob(20, logit_bias={70: 30, 71: 30})))  # Even a random head is often right here.
    plain = Rig(model.base, **options)
    rig = head_rig(model, **options)
    requests = [rig.add(*case) for case in cases]
    for _ in range(8):
        rig.step()
    for request in list(rig.scheduler.running.values())[::2]:
        rig.scheduler.preempt(request)
    rig.finish()
    for request, case in zip(requests, cases, strict=True):
        output = rig.output(request)
        expected = plain.run(*case)
        if "kv_cache_dtype" in options:  # A last bit can round a key another way.
            assert output.outputs[0].token_ids == expected.outputs[0].token_ids
        else:
            assert_same(output, expected)
        if "deterministic" in options:
            np.testing.assert_array_equal(table(output), table(expected))
    assert output.outputs[0].num_accepted_tokens and output.outputs[0].num_rejected_tokens
    assert rig.scheduler.num_preemptions


def test_a_useless_head_is_seldom_asked(headed):
    rig = head_rig(headed("qwen3_5"), CPU_COSTS)
    answer = rig.run("Say", SamplingParams(max_tokens=150, temperature=0, ignore_eos=True)).outputs[0]
    assert 0 < answer.num_rejected_tokens < 20


def test_the_heads_caches_are_handed_off(headed):
    model = headed("qwen3_5")
    prompt = {"prompt_token_ids": list(range(40, 61))}
    params = every_logprob(30, logit_bias={70: 30, 71: 30})
    with (
        small_llm(model.folder, speculative_config=MTP) as whole,
        small_llm(model.folder, speculative_config=MTP, role="prefill") as prefill,
        small_llm(model.folder, speculative_config=MTP, role="decode") as decode,
        small_llm(model.folder, role="decode") as headless,
    ):
        contexts = prefilled(prefill, [prompt], params)
        with pytest.raises(InvalidRequest, match="'mtp' must be on both"):
            decoded(headless, contexts, params)
        [output] = decoded(decode, contexts, params)
        assert_same(output, whole.generate(prompt, params)[0])
    assert output.outputs[0].num_accepted_tokens


@pytest.mark.slow_except("prediction")
@pytest.mark.parametrize("source", ["prediction", "head"])
def test_drafts_beside_adapters(headed, source, tmp_path):
    model = headed("qwen3_5")
    adapter = make_adapter(model.base, tmp_path, linear_layers(model.base, "decoder"))
    adapters = [adapter.request, None]
    prompts = [model.base.prompt("See", picture(0), "What?")] * 2
    params = every_logprob(40, logit_bias=dict.fromkeys(range(70, 73 if source == "head" else 90), 30))
    with small_llm(model.folder, **WITH_LORA, speculative_config=MTP if source == "head" else None) as llm:
        speculator = llm._engine_client.engine.speculator
        drafting = speculator.speculation._replace(costs=StepCosts(0, 0, 0))
        speculator.speculation = drafting._replace(max_drafts=0, max_head_drafts=0)
        expected = llm.generate(prompts, params, lora_request=adapters)
        speculator.speculation = drafting._replace(max_drafts=0) if source == "head" else drafting
        predicted = [replace(params, prediction=lone.outputs[0].text) for lone in expected]
        outputs = generate_together(llm, prompts, predicted, lora_request=adapters)
    for output, lone, reference in zip(outputs, expected, (adapter.merged, model.base), strict=True):
        assert output.outputs[0].num_accepted_tokens
        assert_same(output, lone)
        assert error_against_reference(reference, output, prompts[0]) < LIKE_REFERENCE


@pytest.mark.slow
def test_the_benchmark_runs_each_kind_of_draft(families, tmp_path, monkeypatch):
    folder = copy_with(families("qwen3_5_moe_text"), tmp_path)
    write_tokenizer(folder, VOCAB_SIZE, {})
    subject = SimpleNamespace(folder=folder, opening=[], take=lambda _: [{}], has_draft_head=True)
    accepted = []
    monkeypatch.setattr(DraftCounters, "add", lambda _, *counts: accepted.append(counts))
    assert len(speculation_bench.measure(subject, [1, 2, 3], 24, 1, SMALL)) == 4
    assert [num_drafts for num_drafts, _ in accepted].count(3) >= 10


def test_what_has_no_head_is_refused_with_what_to_do(families):
    for name in ("qwen3_5", "llama"):
        with pytest.raises(ValueError, match=r"has no draft head.*'ngram' instead"):
            small_llm(families(name), speculative_config={"method": "qwen3_next_mtp"})
    with pytest.raises(ValueError, match="tensor_parallel_size must be 1"):
        EngineConfig(speculative_config=MTP, tensor_parallel_size=2)


def toy_sequences(count, length):
    """Return sequences in which a fixed table gives each token from the two before it."""
    first_id, num_ids = 70, 8
    rule = torch.randint(num_ids, (num_ids, num_ids), generator=torch.Generator().manual_seed(0))
    columns = list(torch.randint(num_ids, (2, count)))
    while len(columns) < length:
        columns.append(rule[columns[-2], columns[-1]])
    return first_id + torch.stack(columns, 1)


@pytest.mark.slow
def test_a_trained_head_is_accepted(families, tmp_path, monkeypatch):
    unpadded = partial(modeling_qwen3_5.torch_chunk_gated_delta_rule, chunk_size=12)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", unpadded)
    family = families("qwen3_5_text")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(family.model.config)
    head = ReferenceHead(model.model)
    untrained = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 3e-3)
    for _ in range(120):
        token_ids = toy_sequences(24, 12)
        embeds = model.model.embed_tokens(token_ids)
        hidden_states = model.model(inputs_embeds=embeds, use_cache=False).last_hidden_state
        loss = F.cross_entropy(model.lm_head(hidden_states[:, 1:-1]).mT, token_ids[:, 2:])
        for shift in (1, 2):  # The second pass reads the first one's output, as a later draft does.
            positions = torch.arange(12 - shift).expand(3, len(token_ids), -1)
            hidden_states = head(hidden_states[:, :-1], embeds[:, shift:], positions)
            loss = loss + F.cross_entropy(model.lm_head(hidden_states[:, :-1]).mT, token_ids[:, shift + 1 :])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def acceptance(folder):
        tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
        rig = head_rig(with_head(family, SimpleNamespace(state_dict=lambda: tensors), head, folder))
        for token_ids in toy_sequences(16, 12).tolist():
            output = rig.run({"prompt_token_ids": token_ids[:3]}, SamplingParams(max_tokens=9, temperature=0))
            assert output.outputs[0].token_ids == token_ids[3:]
        stats = rig.engine.stats()
        return stats.spec_decode_num_accepted_tokens / stats.spec_decode_num_draft_tokens

    trained = acceptance(tmp_path / "trained")
    head.load_state_dict(untrained)
    baseline = acceptance(tmp_path / "untrained")
    print(f"Accepted: {trained:.0%} of a trained head's drafts, and {baseline:.0%} of an untrained head's.")
    assert trained > 0.9
    assert baseline < trained / 2  # Some sequences end in one token repeated, which any head can guess.


@pytest.mark.slow
def test_a_chat_drafts_from_a_prefix_that_an_embedding_computed(headed):
    model = headed("qwen3_5")
    prompt = model.base.prompt("Look at ", picture(0), " and tell me what it shows.")
    with small_llm(model, speculative_config=MTP) as llm:
        [embedded] = llm.embed(prompt)
        [output] = llm.generate(prompt, every_logprob())
    _, expected = search.last_embedding(model.base, "Look at ", picture(0), " and tell me what it shows.")
    np.testing.assert_allclose(embedded.outputs.data, expected, rtol=0, atol=1e-3)
    assert output.num_cached_tokens > 0
    assert_same(output, plain_rig(model.base).run(prompt, every_logprob()))


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_in_16_bits_drafts_come_from_a_4_bit_copy_of_the_output_layer(families, enforce_eager):
    options = {"load_format": "dummy", "dtype": "bfloat16", "deterministic": True, "enforce_eager": enforce_eager}
    rig = head_rig(families("qwen3_5"), **options)
    hidden_states = torch.randn(5, rig.model.hidden_size, dtype=torch.bfloat16, device="cuda")
    with torch.inference_mode():
        exact = rig.model.logits(hidden_states).float()
        error = (rig.model.draft_head.logits(hidden_states) - exact).norm() / exact.norm()
    assert 0.02 < error < 0.12

    params = every_logprob(12, temperature=50)  # The noise decides, so a random head is nearly always right.
    drafted = rig.run("Say", params).outputs[0]
    speculator = rig.engine.speculator
    speculator.speculation = speculator.speculation._replace(max_head_drafts=0)
    assert drafted.num_accepted_tokens > 0
    assert drafted.token_ids == rig.run("Say", params).outputs[0].token_ids
