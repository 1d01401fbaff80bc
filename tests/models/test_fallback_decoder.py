"""A decoder that no family has runs natively if the self-check allows, in transformers if it can, or not at all."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from inlaid.config import EngineConfig
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.fallback.decoder import TransformersDecoder
from inlaid.models.fallback.decoder_choice import choose_decoder
from inlaid.models.fallback.skeleton import Skeleton
from inlaid.models.llama.model import Llama
from inlaid.models.mistral.model import Mistral
from inlaid.models.registry import DECODERS, find_family
from tests.support import architectures, text_models, tiny
from tests.support.adapters import linear_layers, make_adapter
from tests.support.harness import (
    LIKE_REFERENCE,
    assert_same,
    error_against_reference,
    every_logprob,
    shared,
    small_llm,
    table,
)
from tests.support.splits import decoded, prefilled, workers

GEMMA2 = {"sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}
GEMMA2["query_pre_attn_scalar"] = 7
EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
SECOND_LEVEL = {
    "gemma2": GEMMA2,  # a window on every other layer, soft caps and a scale
    "deepseek_v3": EXPERTS | LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "gpt2": {},  # learned positions
    "mixtral": {"sliding_window": 9, "num_local_experts": 4},  # experts that transformers joins as it loads them
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.5,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 16}
MINISTRAL3 = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}}


def largest_error(family, **options):
    """Return the error of two prompts that are chunked in one batch, and then of one that hits their cache."""
    rng = np.random.default_rng(0)
    first, second = rng.integers(256, size=(2, 43)).tolist()
    with small_llm(family, max_num_batched_tokens=13, **options) as llm:
        outputs = llm.generate([{"prompt_token_ids": first}, {"prompt_token_ids": second[:27]}], every_logprob(4))
        outputs += llm.generate({"prompt_token_ids": first[:30] + second[:5]}, every_logprob(4))
    assert outputs[-1].num_cached_tokens == 28
    errors = []
    for output in outputs:
        token_ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]])
        with torch.no_grad():
            expected = family.model(token_ids).logits[0, -4:].log_softmax(-1).numpy()
        errors.append(np.abs(table(output) - expected).max())
    return max(errors)


def implementation(folder, **options):
    return find_family(Checkpoint(folder), EngineConfig(**options)).implementation


def decoder_for(folder, candidates=DECODERS):
    """Choose a decoder from a folder that needs nothing but its config.json."""
    checkpoint = Checkpoint(folder)
    model_class = getattr(transformers, checkpoint.raw_config["architectures"][0])
    return choose_decoder(checkpoint, Skeleton(checkpoint, model_class), candidates)


@pytest.fixture(scope="module")
def gemma2(tmp_path_factory):
    return text_models.make("gemma2", tmp_path_factory.mktemp("gemma2"), **GEMMA2)


@pytest.mark.slow_except("gemma2|deepseek_v3")
@pytest.mark.parametrize("model_type", SECOND_LEVEL)
def test_the_second_level_matches_transformers(model_type, tmp_path):
    family = text_models.make(model_type, tmp_path, **SECOND_LEVEL[model_type])
    assert implementation(tmp_path) == "transformers decoder"
    assert largest_error(family) < LIKE_REFERENCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": True, "device": "cpu"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
    ],
)
def test_the_second_level_works_with_other_options(gemma2, options):
    assert largest_error(gemma2, **options) < LIKE_REFERENCE


@pytest.mark.slow
def test_the_second_level_runs_on_the_triton_kernels(gemma2, interpreted):
    assert largest_error(gemma2) < LIKE_REFERENCE


@pytest.mark.slow
def test_the_second_level_passes_its_check_in_16_bits(gemma2):
    assert LIKE_REFERENCE < largest_error(gemma2, dtype="bfloat16") < 0.5


@pytest.mark.slow
def test_the_second_level_rounds_to_an_fp8_cache_as_a_native_decoder_does(llama):
    outputs = []
    for model_impl in ("native", "transformers"):
        with small_llm(llama, kv_cache_dtype="fp8", model_impl=model_impl) as llm:
            outputs += llm.generate("Some text to read.", every_logprob())
    assert_same(*outputs)


@pytest.mark.slow
def test_the_second_level_takes_random_weights(gemma2):
    assert largest_error(gemma2, load_format="dummy") > 50 * LIKE_REFERENCE


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "decoder"), [("glm_ocr", "transformers"), ("paddleocr_vl", "native")])
def test_a_decoder_behind_a_tower_has_positions_on_three_axes(model_type, decoder, tmp_path):
    checkpoint = architectures.build(model_type, tmp_path)
    assert implementation(tmp_path) == f"transformers tower, {decoder} decoder"
    with checkpoint.start() as llm:
        assert checkpoint.largest_error(llm, "image") < LIKE_REFERENCE


@pytest.mark.slow
def test_the_second_level_takes_deepstack_features(families, monkeypatch):
    monkeypatch.setattr("inlaid.models.registry.DECODERS", ())
    family = families("qwen3_vl")
    prompt = family.prompt("Look:", tiny.picture(0, 140, 112), "Some text to read.")
    assert implementation(family.folder, model_impl="transformers") == "transformers tower, transformers decoder"
    with small_llm(family, model_impl="transformers", max_num_batched_tokens=13) as llm:
        [output] = llm.generate(prompt, every_logprob())
    assert error_against_reference(family, output, prompt) < LIKE_REFERENCE


@pytest.mark.parametrize(
    ("name", "expected"),
    [("qwen2_5_vl", "Qwen2"), ("qwen3_vl_moe", "Qwen3Moe"), ("qwen3_5", "Qwen35"), ("gemma3", "Gemma3Text")],
)
def test_the_self_check_finds_the_native_decoder_that_fits(families, name, expected, caplog):
    with caplog.at_level(logging.INFO, "inlaid"):
        assert decoder_for(families(name).folder).__name__ == expected, caplog.text


@pytest.mark.parametrize(("model_type", "settings"), [("granite", GRANITE), ("ministral3", MINISTRAL3)])
def test_a_native_decoder_matches_where_llama_would_not(model_type, settings, tmp_path):
    family = text_models.make(model_type, tmp_path, rms_norm_eps=0.1, **settings)
    assert implementation(tmp_path) == "native"
    assert largest_error(family) < LIKE_REFERENCE
    assert largest_error(family, architecture="LlamaForCausalLM") > 50 * LIKE_REFERENCE


def test_the_self_check_catches_what_a_native_decoder_would_ignore(tmp_path, caplog):
    """SmolLM3 has exactly Llama's tensors, but leaves RoPE out of some layers."""
    family = text_models.make("smollm3", tmp_path, no_rope_layers=[1, 0])
    assert largest_error(family, architecture="LlamaForCausalLM") > 50 * LIKE_REFERENCE
    with caplog.at_level(logging.INFO, "inlaid"):
        assert largest_error(family) < LIKE_REFERENCE
    assert "it has Llama's tensors, but its decoder's logits for text differ" in caplog.text
    assert "runs on the fallback (transformers decoder)" in caplog.text

    tiny.edit_json(tmp_path / "config.json", no_rope_layers=[1, 1])
    assert implementation(tmp_path) == "native decoder"


@pytest.mark.parametrize(
    ("model_type", "settings", "candidate", "cause"),
    [
        ("mistral", {"sliding_window": 1000}, Llama, "its sliding windows differ"),
        (
            "ministral3",
            {
                "rope_parameters": MINISTRAL3["rope_parameters"]
                | {"original_max_position_embeddings": 512, "factor": 2.0}
            },
            Mistral,
            "late in a long prompt differ",
        ),
        ("granite", {"attention_multiplier": 0.25, "logits_scaling": 1.01}, Llama, "logits for text differ"),
    ],
)
def test_the_self_check_catches_what_a_short_prompt_barely_shows(
    model_type, settings, candidate, cause, tmp_path, caplog
):
    text_models.make(model_type, tmp_path, **settings)
    with caplog.at_level(logging.INFO, "inlaid"):
        assert decoder_for(tmp_path, [candidate]) is TransformersDecoder
    assert cause in caplog.text


def test_the_self_check_catches_a_clip_on_large_activations(llama, monkeypatch):
    def clipped(mlp, states):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(states).clamp(max=7)) * mlp.up_proj(states))

    assert issubclass(decoder_for(llama.folder), Llama)
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", clipped)
    assert decoder_for(llama.folder, [Llama]) is TransformersDecoder


def test_tokens_that_meet_outside_attention_are_refused(gemma2, monkeypatch):
    mlp_class = type(gemma2.model.model.layers[0].mlp)
    forward = mlp_class.forward
    monkeypatch.setattr(mlp_class, "forward", lambda mlp, states: forward(mlp, states.cumsum(1)))
    with pytest.raises(ValueError, match="logits for text differ from those of transformers' own forward pass"):
        small_llm(gemma2)


LLAMA4 = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [0, 0], "floor_scale": 256}


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("gpt_oss", {"num_local_experts": 4}, "its attention has sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "its decoder has conv layers"),
        ("llama4_text", LLAMA4 | {"no_rope_layers": [1, 0]}, "its decoder has chunked_attention layers"),
        ("llama4_text", LLAMA4, "its layers count tokens in transformers' own cache"),
        ("bloom", {}, "no way to replace its attention"),
        ("gemma2", {"is_causal": False}, "its attention isn't causal"),
    ],
)
def test_what_we_lack_is_refused_with_the_reason(model_type, settings, cause, tmp_path):
    text_models.make(model_type, tmp_path, **settings)
    with pytest.raises(ValueError, match=cause):
        small_llm(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "fp8"},
        {"enable_lora": True},
        pytest.param({"tensor_parallel_size": 2, "device": "cpu"}, marks=pytest.mark.slow),
        pytest.param({"deterministic": True}, marks=pytest.mark.gpu),
    ],
)
def test_an_option_that_needs_a_native_decoder_is_refused_by_name(gemma2, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        small_llm(gemma2, **options)


def test_longrope_is_served_up_to_the_length_at_which_it_changes(tmp_path, caplog):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    text_models.make("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=64)
    with pytest.raises(ValueError, match="the model has 64 positions"):
        small_llm(tmp_path, max_model_len=65)
    assert "LongRoPE" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Devstral-Small-2-24B", "Ministral3"),
        ("Qwen2.5-VL-7B-Instruct", "Qwen2"),
        ("Qwen3-VL-8B-Instruct", "Qwen3"),
        ("Qwen3-VL-30B-A3B-Instruct", "Qwen3Moe"),
        ("Qwen3.5-9B", "Qwen35"),
        ("Qwen3.5-35B-A3B", "Qwen35"),
        ("gemma-3-4b-it", "Gemma3Text"),
        ("GLM-4.1V-9B", "TransformersDecoder"),
    ],
)
def test_a_published_config_gets_its_decoder_without_any_weights(name, expected, caplog):
    with caplog.at_level(logging.INFO, "inlaid"):
        assert decoder_for(shared(f"configs/{name}")).__name__ == expected, caplog.text


@pytest.mark.slow
def test_mistral_3_loads_as_it_is_published(tmp_path, monkeypatch):
    """Its decoder is FP8, with one scale for each matrix and one for its inputs."""
    text_config = {"model_type": "ministral3", **MINISTRAL3, "max_position_embeddings": 1024}
    monkeypatch.setitem(architectures.FIXES, "mistral3", architectures.Fix(start={"text_config": text_config}))
    checkpoint = architectures.build("mistral3", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    widened = dict(tensors)
    for name in [name for name in tensors if name.startswith("language_model") and name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): torch.tensor(1.0)}
        widened[name] = tensors[name].float() * scale
    assert len(tensors) > len(widened)
    checkpoint.model = type(checkpoint.model).from_pretrained(None, config=checkpoint.model.config, state_dict=widened)
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert decoder_for(tmp_path).__name__ == "Ministral3"
    with checkpoint.start(device="cpu") as llm:
        assert checkpoint.largest_error(llm, "image") < LIKE_REFERENCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("granite", GRANITE), ("ministral3", MINISTRAL3), ("smollm3", {"no_rope_layers": [1, 1]})],
)
def test_a_native_decoder_has_adapters_and_ranks(model_type, settings, tmp_path):
    family = text_models.make(model_type, tmp_path / "model", **settings)
    assert largest_error(family, device="cpu", tensor_parallel_size=2) < LIKE_REFERENCE
    adapter = make_adapter(family, tmp_path / "adapter", linear_layers(family))
    with small_llm(family, enable_lora=True) as llm:
        prompt = family.prompt("This is past the original length.")
        [output] = llm.generate(prompt, every_logprob(), lora_request=adapter.request)
    assert error_against_reference(adapter.merged, output, prompt) < LIKE_REFERENCE


@pytest.mark.slow
def test_the_second_level_merges_an_adapter(gemma2, tmp_path):
    adapter = make_adapter(gemma2, tmp_path, linear_layers(gemma2))
    assert largest_error(replace(adapter.merged, folder=tmp_path)) < LIKE_REFERENCE


@pytest.mark.slow
def test_the_second_level_can_be_split_across_workers(tmp_path):
    checkpoint = architectures.build("glm_ocr", tmp_path)
    prompt = checkpoint.make_prompt("image", 1)
    params = every_logprob(logprobs=architectures.VOCAB_SIZE)
    with checkpoint.start() as llm:
        [expected] = llm.generate(prompt, params)
    with workers(checkpoint, "encoder", "prefill", "decode") as (encoder, prefill, decode):
        contexts = prefilled(prefill, [prompt], params, encoder.generate([prompt], params))
        assert_same(decoded(decode, contexts, params)[0], expected)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", LIKE_REFERENCE), ("bfloat16", 0.5)])
def test_real_weights_in_an_old_layout_match_on_the_second_level(dtype, tolerance):
    with small_llm("distilbert/distilgpt2", dtype=dtype, max_num_batched_tokens=8) as llm:
        [output] = llm.generate("The capital of France is Paris, and that of Spain is", every_logprob(1, logprobs=5))
        model = transformers.AutoModelForCausalLM.from_pretrained(llm._checkpoint.folder)
    expected = model(torch.tensor([output.prompt_token_ids])).logits[0, -1].log_softmax(-1).tolist()
    for token_id, entry in output.outputs[0].logprobs[0].items():
        assert entry.logprob == pytest.approx(expected[token_id], abs=tolerance)
