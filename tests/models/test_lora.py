"""Requests with LoRA adapters that PEFT wrote match PEFT's merged models, however they are batched and cached."""

import copy
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from inlaid import InvalidRequest, LoRARequest
from inlaid.layers.quantization.fp8 import fp8_rounding
from inlaid.layers.quantization.registry import ROUNDINGS
from inlaid.models import registry
from inlaid.models.adapter_files import WEIGHTS_FILE, read_config
from tests.support.adapters import (
    CONVOLUTIONS,
    WITH_LORA,
    assert_each_matches,
    edited,
    generate_together,
    linear_layers,
    make_adapter,
    three_adapters,
)
from tests.support.harness import (
    LIKE_REFERENCE,
    count_encodings,
    error_against_reference,
    every_logprob,
    shared,
    small_llm,
    table,
    wait_until_idle,
)
from tests.support.tiny import FAMILIES, picture, reference_logprobs


@pytest.mark.slow_except("qwen2_5_vl|mllama|qwen3_5|gemma4_edge")
@pytest.mark.parametrize("name", FAMILIES)
def test_three_adapters_and_none_in_one_batch_match_peft_cold_and_cached(families, name, tmp_path):
    family = families(name)
    adapters = three_adapters(family, tmp_path)
    references = [family, *(adapter.merged for adapter in adapters)]
    requests = [None, *(adapter.request for adapter in adapters)]
    prompt = family.prompt("Look: ", picture(0, 140, 84), " What is it, and why is it there?")
    with small_llm(family, **WITH_LORA) as llm:
        runner = llm._engine_client.engine.runner
        launch = runner.launch
        num_kinds = []
        runner.launch = lambda step: num_kinds.append(len({c.prompt.adapter_key for c in step.chunks})) or launch(step)
        cold = generate_together(llm, [prompt] * 4, every_logprob(12), lora_request=requests)
        cached = llm.generate([prompt] * 4, every_logprob(3), lora_request=requests)
        wait_until_idle(llm)
    assert max(num_kinds) == 4
    assert [output.num_cached_tokens for output in cold] == [0] * 4
    assert all(output.num_cached_tokens for output in cached)
    assert_each_matches(references, cold, prompt)
    assert_each_matches(references, cached, prompt)
    for output in cold[1:]:
        assert error_against_reference(family, output, prompt) > 50 * LIKE_REFERENCE


@pytest.fixture(scope="module")
def served(families, tmp_path_factory):
    """Gives Qwen2.5-VL, its three adapters and an engine that has room for only two of them at once."""
    family = families("qwen2_5_vl")
    adapters = three_adapters(family, tmp_path_factory.mktemp("adapters"))
    with small_llm(family, **WITH_LORA | {"max_loras": 2}, max_num_batched_tokens=24) as llm:
        yield family, adapters, llm


def test_more_adapters_than_slots_take_turns(served):
    family, adapters, llm = served
    prompt = family.prompt("Turns ", picture(1), "and chunks")
    chosen = [*adapters, None, *adapters]
    requests = [adapter and adapter.request for adapter in chosen]
    outputs = generate_together(llm, [prompt] * len(chosen), every_logprob(), lora_request=requests)
    assert_each_matches([adapter.merged if adapter else family for adapter in chosen], outputs, prompt)


def test_only_an_adapter_that_changes_the_tower_encodes_an_image_again(served, tmp_path):
    family, (everything, decoder, _), llm = served

    def zero_tower(tensors):
        return {name: tensor * ("visual" not in name or "lora_A" in name) for name, tensor in tensors.items()}

    trained_on_text = edited(everything, tmp_path / "text", zero_tower)
    calls = count_encodings(llm._engine_client.engine.runner.model)
    prompt = family.prompt(picture(2), "Shared?")
    for request, num_calls in [(None, 1), (decoder.request, 1), (trained_on_text, 1), (everything.request, 2)]:
        [output] = llm.generate(prompt, every_logprob(1), lora_request=request)
        assert (len(calls), output.num_cached_tokens) == (num_calls, 0)


def test_other_weights_under_the_same_name_never_hit_and_the_same_under_another_do(served, tmp_path):
    family, (first, _, second), llm = served
    prompt = family.prompt("Same name ", picture(3), "other weights")
    request = LoRARequest("mine", 1, tmp_path)
    for adapter in (first, second):
        shutil.copytree(adapter.folder, tmp_path, dirs_exist_ok=True)
        [output] = llm.generate(prompt, every_logprob(), lora_request=request)
        assert output.num_cached_tokens == 0
        assert_each_matches([adapter.merged], [output], prompt)
    assert llm.generate(prompt, every_logprob(), lora_request=first.request)[0].num_cached_tokens > 0


def test_the_layout_that_older_transformers_gave_is_the_same_adapter(served, tmp_path):
    _, (everything, _, _), llm = served

    def old_names(tensors):
        renamed = {
            name.replace("model.language_model.", "model.").replace("model.model.visual.", "model.visual."): tensor
            for name, tensor in tensors.items()
        }
        assert not renamed.keys() & tensors.keys()
        return renamed

    old = edited(everything, tmp_path / "old", old_names)
    assert llm._adapter_loader.get(old).key == llm._adapter_loader.get(everything.request).key


def test_an_adapter_that_overflows_harms_no_other_request(served, tmp_path):
    family, (_, decoder, _), llm = served
    huge = edited(
        decoder, tmp_path / "huge", lambda tensors: {n: t.sign() * 1e38 for n, t in tensors.items()}, lora_alpha=1
    )
    prompt = family.prompt("Beside an overflow")
    requests = [huge, None, decoder.request]
    outputs = generate_together(llm, [prompt] * 3, every_logprob(3), lora_request=requests, return_exceptions=True)
    assert_each_matches([family, decoder.merged], outputs[1:], prompt)


def with_tensor(name, tensor):
    return lambda tensors: tensors | {f"base_model.model.{name}": tensor}


def with_pair(module, a_shape, b_shape, value=1.0):
    pair = {"A": torch.ones(a_shape), "B": torch.full(b_shape, value)}
    return lambda tensors: tensors | {f"base_model.model.{module}.lora_{side}.weight": pair[side] for side in pair}


Q_PROJ = "model.language_model.layers.0.self_attn.q_proj"
BAD_ADAPTERS = {
    "prefix": (lambda tensors: {f"llm.{name}": tensors[name] for name in tensors}, {}, r"unused.* llm\.base_model"),
    "layer": (with_pair("model.layers.9.mlp.up_proj", (7, 96), (100, 7), 0.0), {}, r"unused.*layers\.9\.mlp"),
    "head": (with_pair("lm_head", (7, 96), (320, 7)), {}, r"unused.*merge.*lm_head\.lora_B"),
    "embedding": (with_tensor("model.embed_tokens.lora_embedding_A", torch.ones(7, 320)), {}, "lora_embedding_A"),
    "saved norm": (with_tensor("model.language_model.norm.weight", torch.ones(96)), {}, r"unused.*\.norm\.weight"),
    "bias alone": (with_tensor("model.visual.merger.mlp.2.bias", torch.ones(96)), {}, r"only part.*mlp\.2\.bias"),
    "DoRA": (with_tensor(f"{Q_PROJ}.lora_magnitude_vector", torch.ones(96)), {}, "DoRA.*q_proj"),
    "half a pair": (with_tensor("lm_head.lora_A.weight", torch.ones(7, 96)), {}, "lm_head.lora_A.weight lacks"),
    "not a pair": (with_pair(Q_PROJ, (7, 96), (96, 6)), {}, "q_proj aren't a LoRA pair"),
    "shape": (with_pair(Q_PROJ, (7, 96), (95, 7)), {}, r"q_proj.*\(95, 96\).*another model"),
    "NaN": (with_pair(Q_PROJ, (7, 96), (96, 7), float("nan")), {}, "aren't finite.*q_proj"),
    "rank": (with_pair(Q_PROJ, (9, 96), (96, 9)), {"rank_pattern": {r"0\.self_attn\.q_proj": 9}}, "max_lora_rank is 8"),
    "stated rank": (dict, {"r": 8}, "has the rank 7, but adapter_config.json gives it 8"),
    "scale": (dict, {"lora_alpha": 1e300}, "overflow"),
    "empty": (lambda _: {}, {}, "has no tensors"),
    "method": (dict, {"peft_type": "IA3"}, "only LORA"),
    "variant": (dict, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
    "PiSSA": (dict, {"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
    "pattern": (dict, {"alpha_pattern": {"(": 1}}, "regular expression"),
    "type": (dict, {"r": "seven"}, r"can't be read.*\$\.r"),
}


@pytest.mark.parametrize("case", BAD_ADAPTERS)
def test_an_adapter_that_cannot_be_served_whole_is_refused_by_name(served, tmp_path, case):
    _, (_, decoder, _), llm = served
    edit, settings, message = BAD_ADAPTERS[case]
    request = edited(decoder, tmp_path / "bad", edit, **settings)
    refused, answered = llm.generate(["a", "b"], every_logprob(1), lora_request=[request, None], return_exceptions=True)
    assert isinstance(refused, InvalidRequest) and re.search(f"'bad' can't be used: .*{message}", str(refused)), refused
    assert answered.outputs[0].token_ids


def test_bad_requests_and_files_are_refused(served, tmp_path):
    family, (everything, _, _), llm = served

    def refuses(message, lora_request, engine=llm):
        with pytest.raises(InvalidRequest, match=message):
            engine.generate("a", every_logprob(1), lora_request=lora_request)

    refuses("must be a LoRARequest, not int", 1)
    refuses("1 prompts but 2 LoRARequests", [None, None])
    refuses("isn't an adapter", LoRARequest("base", 1, family.folder))
    refuses("not a folder", LoRARequest("absent", 1, tmp_path / "absent"))
    shutil.copy(everything.folder / "adapter_config.json", tmp_path)
    (tmp_path / "adapter_model.bin").touch()
    refuses("pickle", LoRARequest("old", 1, tmp_path))
    (tmp_path / WEIGHTS_FILE).write_bytes((everything.folder / WEIGHTS_FILE).read_bytes()[:-9])
    refuses("adapter_model.safetensors can't be read", LoRARequest("cut", 1, tmp_path))
    with small_llm(family) as plain:
        refuses("started with enable_lora", everything.request, plain)
        assert plain._engine_client.engine.runner.model.adapter_slots is None


def test_a_published_config_is_read():
    config = read_config(shared("configs/PEFT-LoRA-Qwen3-VL"))
    assert (config.base_model_name_or_path, config.scale("q_proj", 16)) == ("Qwen/Qwen3-VL-8B-Instruct", 2)


SAVED_MODULES = {
    "qwen2_5_vl": ["merger", "blocks.1", "patch_embed"],
    "smolvlm": ["connector", "post_layernorm"],
    "mllama": ["multi_modal_projector", "cross_attn.k_norm", "cross_attn.v_proj"],
}


@pytest.mark.slow_except("qwen2_5_vl")
@pytest.mark.parametrize("name", SAVED_MODULES)
def test_whole_modules_of_a_tower_are_served_and_leave_the_base_as_it_was(families, name, tmp_path):
    family = families(name)
    targets = [layer for layer in linear_layers(family, "decoder") if "mlp" in layer]
    adapter = make_adapter(family, tmp_path / "saved", targets, modules_to_save=SAVED_MODULES[name])
    prompt = family.prompt(picture(0), "What?")
    with small_llm(family, **WITH_LORA) as llm:
        outputs = generate_together(llm, [prompt] * 2, every_logprob(), lora_request=[adapter.request, None])
    assert_each_matches([adapter.merged, family], outputs, prompt)


def test_whisper_takes_adapters_in_its_encoder_and_its_cross_attention(whisper, tmp_path):
    everything = make_adapter(whisper, tmp_path / "all", linear_layers(whisper, kinds=(torch.nn.Linear, *CONVOLUTIONS)))
    cross = make_adapter(whisper, tmp_path / "cross", ["encoder_attn.v_proj"])
    sound = np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    token_ids = [257, 258, 261, 269]
    prompt = {"prompt_token_ids": token_ids, "multi_modal_data": {"audio": (sound, 16000)}}
    features = transformers.WhisperFeatureExtractor(chunk_length=3)(sound, sampling_rate=16000, return_tensors="pt")
    inputs = {"input_ids": torch.tensor([token_ids]), "input_features": features.input_features}
    with small_llm(whisper, **WITH_LORA) as llm:
        outputs = generate_together(
            llm, [prompt] * 3, every_logprob(), lora_request=[None, everything.request, cross.request]
        )
    for reference, output in zip([whisper, everything.merged, cross.merged], outputs, strict=True):
        expected = reference_logprobs(reference.model, inputs, output.outputs[0].token_ids)
        assert np.abs(table(output) - expected).max() < LIKE_REFERENCE


def test_an_adapter_loaded_as_the_model_is_merged_with_what_a_request_cannot_have(qwen_vl, tmp_path):
    targets = [*linear_layers(qwen_vl, kinds=(torch.nn.Linear, *CONVOLUTIONS)), "lm_head"]
    adapter = make_adapter(qwen_vl, tmp_path / "all", targets, modules_to_save=["embed_tokens", "input_layernorm"])
    prompt = qwen_vl.prompt(picture(0), "What?")
    with small_llm(adapter.folder) as llm, small_llm(qwen_vl) as base:
        assert_each_matches([adapter.merged], llm.generate(prompt, every_logprob()), prompt)
        assert llm._input_processor.identity().weights_key != base._input_processor.identity().weights_key
    bad = edited(adapter, tmp_path / "bad", with_pair("model.layers.9.mlp.up_proj", (4, 96), (100, 4)))
    with pytest.raises(ValueError, match=r"can't be merged: .*unused.*layers\.9"):
        small_llm(bad.lora_path)
    orphan = edited(adapter, tmp_path / "orphan", dict, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(ValueError, match=r"can't be merged: .*gone' is not a folder"):
        small_llm(orphan.lora_path)


def test_a_merged_adapter_brings_its_tokenizer_and_may_untie_the_head(families, tmp_path):
    family = families("qwen3")
    assert family.model.config.tie_word_embeddings
    adapter = make_adapter(family, tmp_path, ["q_proj"], modules_to_save=["lm_head"])
    family.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Tuned: {{ messages[0].content }}")
    with small_llm(adapter.folder) as llm:
        outputs = llm.chat([{"role": "user", "content": "Hi"}], every_logprob())
    assert_each_matches([adapter.merged], outputs, family.prompt("Tuned: Hi"))


@pytest.mark.slow_except("int4")
@pytest.mark.parametrize("quantization", ["int4", "fp8 weights", pytest.param("fp8", marks=pytest.mark.gpu)])
def test_an_adapter_over_quantised_weights_matches_peft_over_the_weights_they_stand_for(
    llama, tmp_path, monkeypatch, quantization
):
    rounding = ROUNDINGS["int4"] if quantization == "int4" else fp8_rounding(32)
    monkeypatch.setitem(ROUNDINGS, "int4", rounding)
    if quantization == "fp8 weights":  # As on Ampere, the activations stay wide, like the reference's.
        monkeypatch.setattr(registry, "has_fp8_arithmetic", lambda _: False)
    rounded = replace(llama, model=copy.deepcopy(llama.model))
    layers = linear_layers(llama)
    for layer in layers:
        weight = rounded.model.get_submodule(layer).weight
        weight.data = rounding.quantize(weight.data).dequantize()
    adapter = make_adapter(rounded, tmp_path, layers)
    prompt = llama.prompt("Over rounded weights")
    with small_llm(llama, **WITH_LORA, quantization="int4") as llm:
        outputs = generate_together(llm, [prompt] * 2, every_logprob(), lora_request=[adapter.request, None])
    if quantization == "fp8":  # The activations are rounded too, so each answer can only be nearest its own model.
        for output, own, other in zip(outputs, (adapter.merged, rounded), (rounded, adapter.merged), strict=True):
            assert error_against_reference(own, output, prompt) < error_against_reference(other, output, prompt) / 2
    else:
        assert_each_matches([adapter.merged, rounded], outputs, prompt)
    assert error_against_reference(llama, outputs[1], prompt) > 10 * LIKE_REFERENCE
