"""A 4-bit checkpoint matches `transformers` on the numbers that its weights stand for."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Audio
from inlaid.config import EngineConfig
from inlaid.kernels.packed import operands
from inlaid.layers.quantization.formats import awq, gptq
from inlaid.layers.quantization.int4 import Int4Matrix, int4_rounding
from inlaid.layers.quantization.registry import stored_format
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.registry import find_family
from inlaid.tools.verify.checks import verify
from inlaid.tools.verify.samples import melody
from tests.support import four_bits
from tests.support.four_bits import GPTQ, SETTINGS, compressed, save_in_4_bits
from tests.support.harness import (
    LIKE_REFERENCE,
    ROOT,
    SMALL,
    Rig,
    assert_same,
    error_against_reference,
    every_logprob,
    shared,
    small_llm,
)
from tests.support.tiny import edit_json, picture


def in_4_bits(family, folder, kind, *arguments):
    """Return the family with a 4-bit checkpoint, and with its wide twin as the reference."""
    save_in_4_bits(family, folder, kind, *arguments)
    return replace(family, folder=folder / "stored", model=type(family.model).from_pretrained(folder / "widened"))


def error_of(family, **options):
    prompt = family.prompt("What is in ", picture(0), " and why?")
    with small_llm(family, **options) as llm:
        [output] = llm.generate(prompt, every_logprob())
    return error_against_reference(family, output, prompt)


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_format(qwen_vl, kind, tmp_path):
    family = in_4_bits(qwen_vl, tmp_path, kind)
    assert error_of(family) < LIKE_REFERENCE


@pytest.mark.slow_except("qwen3_5_moe-awq|gemma4_moe-compressed")
@pytest.mark.parametrize("kind", ["awq", "gptq", "compressed"])
@pytest.mark.parametrize(
    "name", ["qwen3_moe", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4_moe", "gemma4_edge", "smolvlm"]
)
def test_each_family(families, name, kind, tmp_path):
    assert error_of(in_4_bits(families(name), tmp_path, kind), max_num_batched_tokens=20) < LIKE_REFERENCE


@pytest.mark.parametrize(
    "is_quantised",
    [
        lambda name: four_bits.is_decoder_matrix(name) and "k_proj" not in name and "up_proj" not in name,
        lambda name: name.endswith(".weight"),
    ],
    ids=["wide neighbours", "the tower, the embedding and the head too"],
)
def test_the_checkpoint_chooses_its_wide_layers(qwen_vl, is_quantised, tmp_path):
    assert error_of(in_4_bits(qwen_vl, tmp_path, "compressed", is_quantised)) < LIKE_REFERENCE


def test_rows_that_a_family_reorders_stay_in_4_bits(ming, tmp_path):
    save_in_4_bits(ming, tmp_path, "compressed", lambda name: name.endswith("query_key_value.weight"))
    prompt = ming.prompt(picture(0), Audio(melody(0, 1)), "?")
    rigs = [Rig(replace(ming, folder=tmp_path / name)) for name in ("stored", "widened")]
    assert_same(*(rig.run(prompt, every_logprob(logprobs=256)) for rig in rigs))
    loaders = type(rigs[0].model).tensor_loaders(replace(ming, folder=tmp_path / "stored").checkpoint)
    [keys] = [load for name, load in loaders.items() if name.startswith("model.") and ".0.self_attn.k_proj.w" in name]
    assert isinstance(keys.matrix(torch.device("cpu")), Int4Matrix)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_moe"])
def test_two_ranks(families, name, tmp_path):
    """A rank's 48 inputs of `o_proj` end inside a group."""
    family = in_4_bits(families(name), tmp_path, "compressed")
    assert error_of(family, device="cpu", tensor_parallel_size=2) < LIKE_REFERENCE


@pytest.mark.parametrize("fault", ["order", "zero", "activation order"])
def test_a_misread_format_would_be_noticed(llama, fault, tmp_path, monkeypatch):
    kind = {"order": "awq", "zero": "gptq", "activation order": "gptq_desc_act"}[fault]
    monkeypatch.setattr(awq, "_unpack_outputs", lambda words: operands.unpack_nibbles(words).T)
    if fault == "zero":
        monkeypatch.setitem(gptq.ZERO_OFFSETS, "gptq", 0)
    monkeypatch.setattr(Int4Matrix, "in_activation_order", lambda matrix, _: matrix)
    assert error_of(in_4_bits(llama, tmp_path, kind)) > 50 * LIKE_REFERENCE


@pytest.mark.slow_except("asymmetric")
@pytest.mark.parametrize("scheme", ["asymmetric", "symmetric", "rows", "fp8 blocks"])
def test_a_checkpoint_that_compressed_tensors_wrote(qwen_vl, scheme, tmp_path):
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = {
        "asymmetric": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        "symmetric": {"num_bits": 4, "strategy": "group", "group_size": 32},
        "rows": {"num_bits": 4, "strategy": "channel"},
        "fp8 blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
    }[scheme]
    model = copy.deepcopy(qwen_vl.model)
    widened = copy.deepcopy(model)
    groups = {"group_0": {"targets": [r"re:.*language_model.*self_attn\.._proj"], "weights": arguments}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for name, layer in model.named_modules():
        if weight_scheme := getattr(getattr(layer, "quantization_scheme", None), "weights", None):
            num_rows, num_columns = layer.weight_scale.shape
            blocks = layer.weight.data.unflatten(1, (num_columns, -1)).unflatten(0, (num_rows, -1))
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weight_scheme)
            layer.weight_scale.data = scales
            layer.weight_zero_point.data = zeros
            widened.get_submodule(name).weight.data = fake_quantize(layer.weight.data, scales, zeros, weight_scheme)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(qwen_vl.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    family = replace(qwen_vl, folder=tmp_path, model=widened)
    assert error_of(family, device="cpu") < LIKE_REFERENCE < error_of(replace(family, model=qwen_vl.model)) / 10


@pytest.mark.parametrize(
    ("packer", "settings"),
    [
        ("autoawq", SETTINGS["awq"]),
        ("qlinear_torch_zp", SETTINGS["auto_round"]),
        ("qlinear_torch_zp", GPTQ),
        ("qlinear_torch", SETTINGS["auto_round"] | {"packing_format": "auto_round"}),
    ],
)
def test_a_layer_that_the_formats_own_tool_packed(packer, settings):
    """AutoAWQ 0.2.9's `WQLinear_GEMM` and AutoRound 0.16.1's two `QuantLinear` classes packed one random weight."""
    tensors = load_file(ROOT / "tests/support/packed_by_tools.safetensors")
    loaders = stored_format(packer, settings).join(
        {name: tensors[name].clone for name in tensors if f"{packer}." in name}
    )
    assert list(loaders) == [f"{packer}.weight"]
    assert torch.equal(loaders[f"{packer}.weight"](), tensors["weight"])


def test_settings_in_a_file_of_their_own_and_filler_biases(qwen_vl, tmp_path):
    """AutoGPTQ wrote quantize_config.json without a method, and gave every layer a bias."""
    family = in_4_bits(qwen_vl, tmp_path, "gptq")
    shutil.copy(qwen_vl.folder / "config.json", family.folder)
    (family.folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))
    file = family.folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    bias_name = next(name for name in tensors if "o_proj.qweight" in name).replace("qweight", "bias")
    save_file(tensors | {bias_name: torch.zeros(96)}, file)
    assert error_of(family) < LIKE_REFERENCE
    save_file(tensors | {bias_name: torch.ones(96)}, file)
    with pytest.raises(ValueError, match=r"doesn't use: .*o_proj\.bias"):
        small_llm(family)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("Qwen2-VL-2B-Instruct-AWQ", "int4 in groups of 128"),
        ("MiniCPM-V-4.6-AWQ", "int4 in groups of 128"),
        ("LocateAnything-AutoRound", "int4 in groups of 128"),
        ("Qwen3.5-122B-A10B-FP8", "fp8 in groups of 128"),
        ("Devstral-Small-2-24B", "fp8"),
    ],
)
def test_published_configs(name, method):
    assert Checkpoint(shared(f"configs/{name}")).stored_format.rounding.method == method


def test_published_settings_without_a_config(llama, tmp_path):
    shutil.copy(llama.folder / "config.json", tmp_path)
    shutil.copy(shared("configs/Qwen-7B-Chat-Int4-GPTQ/quantize_config.json"), tmp_path)
    assert Checkpoint(tmp_path).stored_format.zero_offset == 1
    groups = json.loads(shared("configs/Qwen3.6-27B-W4A16-community/config_groups.excerpt.json").read_text())
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert stored_format("it", settings).rounding.method == "int4 in groups of 128"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (compressed(type="float"), r"compressed-tensors \(float4\)"),
        (compressed(num_bits=8), r"compressed-tensors \(int8\)"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "compressed-tensors .with transforms"),
        (compressed() | {"format": "marlin-24"}, "compressed-tensors .int4 in the marlin-24 layout"),
        (GPTQ | {"bits": 8}, r"gptq \(8 bits\)"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, r"gptq \(3 bits\)"),
        (GPTQ | {"checkpoint_format": "marlin"}, "gptq .the marlin layout"),
        (SETTINGS["awq"] | {"version": "gemv"}, "awq .the gemv layout"),
        (SETTINGS["auto_round"] | {"extra_config": {"lm_head": {"bits": 8}}}, r"auto-round \(int, 8 bits\)"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"modelopt \(NVFP4\)"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_with_advice(llama, settings, cause, tmp_path):
    shutil.copy(llama.folder / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=f"quantised with {cause}.* Use a checkpoint in FP8, or in 4 bits"):
        find_family(Checkpoint(tmp_path), EngineConfig())


def test_what_cannot_be_run_is_named(families, llama, tmp_path):
    with pytest.raises(ValueError, match=r"activation order \(desc_act\)"):
        small_llm(in_4_bits(families("qwen3_moe"), tmp_path / "experts", "gptq_desc_act"))
    family = in_4_bits(llama, tmp_path / "dense", "awq")
    with pytest.raises(ValueError, match="quantised already"):
        small_llm(family, quantization="int4")
    edit_json(family.folder / "config.json", quantization_config=GPTQ)
    with pytest.raises(ValueError, match="can't be read as 4-bit weights"):
        small_llm(family)


def test_rounding_at_load_takes_the_nearest_of_16_levels():
    weight = torch.randn(40, 160) * torch.rand(40, 1) + 0.3
    weight[0] = 0
    matrix = int4_rounding().quantize(weight.clone())
    for group, rounded in zip(weight.split(64, 1), matrix.dequantize().split(64, 1), strict=True):
        step = (group.amax(1).clamp(min=0) - group.amin(1).clamp(max=0)) / 15
        assert ((rounded - group).abs().amax(1) <= 0.57 * step).all()  # The scale's own rounding adds to half a step.
    assert sum(array.nbytes for array in matrix.arrays) < 0.3 * weight.bfloat16().nbytes


@pytest.mark.slow_except("qwen2_5_vl")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_rounding_at_load_leaves_the_tower_and_the_head(families, name):
    family = families(name)
    alike = copy.deepcopy(family.model)
    for tensor_name, weight in alike.model.language_model.layers.named_parameters():
        if "_proj" in tensor_name and weight.ndim > 1:
            weight.data = int4_rounding().quantize(weight.data.flatten(0, -2)).dequantize().reshape(weight.shape)
    assert error_of(replace(family, model=alike), quantization="int4") < LIKE_REFERENCE
    assert error_of(family, quantization="int4") > 10 * LIKE_REFERENCE


@pytest.mark.slow_except("qwen2_5_vl-awq")
@pytest.mark.parametrize("kind", ["awq", "gptq_desc_act", "compressed", "at load"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5"])
def test_verify_has_a_reference(families, name, kind, tmp_path):
    family = families(name)
    options = {"quantization": "int4"} if kind == "at load" else {}
    folder = family.folder if options else in_4_bits(family, tmp_path, kind).folder
    checks = verify(str(folder), EngineConfig(**SMALL | options), with_reference=True, with_split=False, announce=print)
    assert [check for check in checks if check.passed is False] == []
    details = [check.detail for check in checks if check.name == "matches transformers"]
    assert details and all(detail.endswith("limit 0.001") for detail in details)


def test_random_weights_take_the_configs_format(llama, tmp_path):
    shutil.copytree(llama.folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", quantization_config=SETTINGS["awq"])
    rig = Rig(replace(llama, folder=tmp_path), load_format="dummy")
    assert "model.layers.0.mlp.down_proj.weight" in rig.model.rounded_tensors
    assert np.isfinite(rig.run("Hi", every_logprob()).outputs[0].logprobs[0][0].logprob)
