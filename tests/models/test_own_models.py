"""Encoders and models from outside the package run in the engine."""

import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from inlaid import Embeds, EngineError, Image, InvalidRequest, Model, get_model_class, register_model
from inlaid.config import EngineConfig
from inlaid.models import registry
from inlaid.tools.verify.checks import verify
from tests.support.harness import (
    LIKE_REFERENCE,
    ROOT,
    SMALL,
    Rig,
    assert_same,
    error_against_reference,
    every_logprob,
    skip_unless_on_hub,
    small_llm,
    table,
)
from tests.support.tiny import DECODER, Family, edit_json, picture, randomise, reference_logprobs

EXAMPLES = ROOT / "examples"
WITH_SIGNALS = {"architecture": "LlamaWithSignals"}


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    return runpy.run_path(str(EXAMPLES / "signal_encoder.py"))


def signal(seed, length=100):
    return np.random.default_rng(seed).normal(size=length)


def about(*signals, text="Reading: {}?"):
    return {"prompt": text.format(" ".join(["<signal>"] * len(signals))), "multi_modal_data": {"signal": list(signals)}}


def test_the_example_matches_transformers_given_its_rows(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    layers = torch.nn.Linear(16, 128), torch.nn.GELU(), torch.nn.Linear(128, 128), torch.nn.LayerNorm(128)
    trained = torch.nn.Sequential(torch.nn.Sequential(*layers), torch.nn.Linear(128, 96)).requires_grad_(False)
    save_file(trained.state_dict(), folder / "signal_encoder.safetensors")
    with small_llm(folder, **WITH_SIGNALS, max_num_batched_tokens=4) as llm:
        [output] = llm.generate(about(signal(0, 96)), every_logprob())
    rows = trained(torch.tensor(signal(0, 96)).float().view(6, 16))
    inputs = {"input_ids": torch.tensor([llama.tokenizer.encode("Reading: ------?")]), "rows": {9: rows}}
    assert (
        np.abs(table(output) - reference_logprobs(llama.model, inputs, output.outputs[0].token_ids)).max()
        < LIKE_REFERENCE
    )


def test_its_calls_are_batched_and_its_rows_cached(llama):
    rig, plain, calls = Rig(llama, **WITH_SIGNALS), Rig(llama, **WITH_SIGNALS, enable_prefix_caching=False), []
    encoder = rig.model.attached["signal"]
    encode, encoder.encode = encoder.encode, lambda inputs: calls.append(len(inputs)) or encode(inputs)
    prompts = [about(signal(0)), about(signal(1), signal(2, 33)), about(signal(0), text="Again {}"), about()]
    requests = [rig.add(prompt, every_logprob()) for prompt in prompts]
    rig.finish()
    for request, prompt in zip(requests, prompts, strict=True):
        assert_same(rig.output(request), plain.run(prompt, every_logprob()))
    assert rig.run(about(signal(1), text="Reading: {}!"), every_logprob()).num_cached_tokens == 16
    assert calls == [3]


def test_its_items_go_in_a_chat_and_its_placeholder_stays_text_there(llama):
    rig, content = Rig(llama, **WITH_SIGNALS), ["<signal> is ", {"type": "signal", "signal": signal(0)}]
    prompt = rig.input_processor.from_chat([{"role": "user", "content": content}])
    [span] = prompt.spans
    assert llama.tokenizer.decode(prompt.token_ids[: span.start]).endswith("user\n<signal> is ")


def test_its_mistakes_fail_one_request(llama):
    rig = Rig(llama, **WITH_SIGNALS)
    for item, cause in [([[1.0]], "Signal 1: a signal has one axis, not 2"), ([np.nan], "finite"), ({}, "TypeError")]:
        with pytest.raises(InvalidRequest, match=cause):
            rig.add(about(item), every_logprob())
    encoder = rig.model.attached["signal"]
    encode, encoder.encode = encoder.encode, lambda inputs: [rows[:5] for rows in encode(inputs)]
    cut, whole = (rig.add(about(signal(0, length)), every_logprob()) for length in (96, 80))
    rig.finish()
    with pytest.raises(EngineError, match=r"signal at position 9 .* \[\(5, 96\)\], not \[\(6, 96\)\]"):
        rig.output(cut)
    assert_same(rig.output(whole), Rig(llama, **WITH_SIGNALS).run(about(signal(0, 80)), every_logprob()))


def test_rows_that_are_not_finite_are_an_error_not_an_answer(llama):
    rig = Rig(llama, **WITH_SIGNALS)
    rig.model.attached["signal"].encode = lambda inputs: [each.repeat(1, 6) / each.std() for each in inputs]
    with pytest.raises(EngineError, match="aren't finite"):
        rig.run(about(np.zeros(16)), every_logprob())


def test_verify_catches_an_encoder_that_mixes_its_items(llama, example, monkeypatch):
    def leaky(self, inputs):
        return [(each - torch.cat(inputs).mean()).repeat(1, 6) + len(inputs) for each in inputs]

    monkeypatch.setattr(example["SignalEncoder"], "encode", leaky)
    checks = verify(str(llama.folder), EngineConfig(**SMALL, **WITH_SIGNALS), with_reference=False, announce=print)
    assert [(check.modality, check.name) for check in checks if check.passed is False] == [
        ("signal", "same when batched")
    ]


def test_a_model_sees_whose_rows_each_span_has(families, example):
    seen, family = [], families("qwen3_vl")

    class Encoder(example["SignalEncoder"]):
        def __init__(self, checkpoint):
            super().__init__(checkpoint)
            checkpoint.config.hidden_size = 96

    @register_model("Watching")
    class Watching(get_model_class("Qwen3VLForConditionalGeneration")):
        encoders = {"signal": Encoder}

        def forward(self, batch):
            seen.extend((span, batch.inputs[span.rows, :96].cpu().clone()) for span in batch.spans)
            return super().forward(batch)

    rows = torch.randn(11, 96)
    prompts = [{"parts": ["abc", Embeds(rows), Image(picture(0))]}, about(signal(0))]
    with small_llm(family, architecture="Watching", max_num_batched_tokens=5) as llm:
        first, second = (output.request_id for output in llm.generate(prompts, every_logprob(2)))
    counts = {}
    for span, inputs in seen:
        assert span.first_row == counts.get((span.request_id, span.modality), 0)
        counts[span.request_id, span.modality] = span.first_row + len(inputs)
        if span.modality == "embedding":
            assert span.start == 3 + span.first_row and torch.equal(inputs, rows[span.first_row :][: len(inputs)])
    assert counts == {(first, "embedding"): 11, (first, "image"): 6, (second, "signal"): 7}


class PlainDecoder(Model):
    """This is a whole model in plain PyTorch. It is Llama, so that transformers can check it."""

    def __init__(self, checkpoint, weights):
        super().__init__(checkpoint, weights)
        config = transformers.LlamaConfig(**DECODER)
        self.body = weights.load(transformers.LlamaModel(config), "model")
        self.head = weights.take("lm_head.weight", self.vocab_size, self.hidden_size)

    def embed(self, token_ids):
        return self.body.embed_tokens(token_ids)

    def forward(self, batch):
        x, angles = batch.inputs, (batch.positions[:, :1] * self.body.rotary_emb.inv_freq).repeat(1, 2)[:, None]
        for index, layer in enumerate(self.body.layers):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (project(normed).view(len(x), -1, 16) for project in (own.q_proj, own.k_proj, own.v_proj))
            q, k = (
                each * angles.cos() + torch.cat((-each[..., 8:], each[..., :8]), 2) * angles.sin() for each in (q, k)
            )
            x = x + own.o_proj(batch.attend(index, q, k, v))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.body.norm(x)

    def logits(self, hidden):
        return F.linear(hidden, self.head)


def test_a_whole_model_of_a_type_that_transformers_does_not_know(llama, tmp_path):
    folder, model = (
        shutil.copytree(llama.folder, tmp_path / "model", ignore=shutil.ignore_patterns("model*")),
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    )
    randomise(model)
    model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["PlainDecoder"], model_type="plain")
    register_model("PlainDecoder", PlainDecoder)
    family = Family("llama", llama.folder, model.eval(), llama.tokenizer, None)
    prompts = [family.prompt("A prompt of several chunks and pages"), family.prompt("A prompt of few")]
    with small_llm(folder, max_num_batched_tokens=13) as llm:
        for prompt, output in zip(prompts, llm.generate(prompts, every_logprob()), strict=True):
            assert error_against_reference(family, output, prompt) < LIKE_REFERENCE


def test_what_is_no_model_cannot_be_registered(llama):
    with pytest.raises(TypeError, match=r"subclass of inlaid\.Model"):
        register_model("Wrong", dict)
    with pytest.raises(ValueError, match=r"architecture Absent\. Supported: .*LlamaWithSignals"):
        small_llm(llama, architecture="Absent")


@pytest.mark.slow
def test_another_process_finds_a_model_by_its_entry_point(llama, tmp_path):
    (info := tmp_path / "signals-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: signals\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[inlaid.models]\nSignals = signal_encoder:LlamaWithSignals\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, EXAMPLES, *sys.path)))}
    command = [
        sys.executable,
        "-m",
        "inlaid",
        "verify",
        llama.folder,
        "--architecture",
        "Signals",
        "--kv-cache-tokens",
        "2048",
    ]
    report = subprocess.check_output(command, env=environment, text=True)
    results = [line.split("|")[3].strip() for line in report.splitlines() if line.startswith("| signal")]
    assert results == ["skipped", *["ok"] * 7]


@pytest.mark.hub
def test_the_example_runs_on_real_weights(capsys, monkeypatch):
    skip_unless_on_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr(sys, "argv", ["signal_encoder.py"])
    runpy.run_path(str(EXAMPLES / "signal_encoder.py"), run_name="__main__")
    assert len(set(capsys.readouterr().out.splitlines())) == 2
