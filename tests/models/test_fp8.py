"""FP8 weights, activations and KV cache match `transformers` with the same roundings put in by hooks."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Audio
from inlaid.config import EngineConfig
from inlaid.kernels.fp8 import has_fp8_arithmetic
from inlaid.layers.tensor_parallel import Shard
from inlaid.layers.weights import Weights
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.llama.model import Llama
from inlaid.tools.verify.checks import verify
from inlaid.tools.verify.samples import melody
from inlaid.tools.verify.trace import distance
from tests.support.harness import DEVICE, LIKE_REFERENCE, SMALL, Rig, every_logprob, small_llm, table
from tests.support.tiny import edit_json, picture, reference_logprobs

FP8 = torch.float8_e4m3fn


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return (x / scales).to(FP8).float() * scales


def with_roundings(model, is_quantised):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and is_quantised(name):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def errors(family, output, prompt, *models):
    inputs, token_ids = family.reference_inputs(prompt), output.outputs[0].token_ids
    return [distance(table(output), reference_logprobs(model, inputs, token_ids)) for model in models]


@pytest.mark.skipif(DEVICE == "cuda", reason="Hopper's FP8 sums are short, which changes later roundings")
@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl", "smolvlm", "gemma3"])
def test_every_layer_but_the_last_is_rounded(families, name):
    family = families(name)
    prompt = family.prompt(
        picture(0, 28, 28),
        "Hi",
        **({"mm_processor_kwargs": {"do_image_splitting": False}} if name == "smolvlm" else {}),
    )
    output = Rig(family, quantization="fp8").run(prompt, every_logprob(3))
    alike = with_roundings(family.model, lambda layer: layer != "lm_head")
    only_decoder = with_roundings(family.model, lambda layer: layer != "lm_head" and ".vis" not in layer)
    close, plain, half = errors(family, output, prompt, alike, family.model, only_decoder)
    assert close < plain / 10 and (name == "llama" or close < half / 10)


@pytest.mark.parametrize("options", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}], ids=str)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_omni", "mllama", "gemma3", "qwen3_5"])
def test_the_error_is_within_twice_the_rounded_references(families, name, options):
    family, dtype = families(name), "bfloat16" if DEVICE == "cuda" else "float32"
    prompt, other = (family.prompt(picture(seed, 140, 84), Audio(melody(seed, 1)), "?") for seed in (0, 1))
    output = Rig(family, dtype=dtype, max_num_batched_tokens=20, **options).run(prompt, every_logprob())
    inputs, token_ids = family.reference_inputs(prompt), output.outputs[0].token_ids
    alike = with_roundings(family.model, lambda layer: layer != "lm_head")
    own_error = distance(*(reference_logprobs(model, inputs, token_ids) for model in (alike, family.model)))
    [error], [moved] = errors(family, output, prompt, family.model), errors(family, output, other, family.model)
    assert 1e-3 < error < min(2 * own_error, moved)


def test_fp8_blocks_take_less_room(llama):
    sizes = [
        Rig(llama, dtype="float16", kv_cache_dtype=kind).engine.runner.kv_cache.by_block.nbytes
        for kind in ("auto", "fp8")
    ]
    assert sizes[1] <= 0.75 * sizes[0]


def test_verify_passes(qwen_vl):
    config = EngineConfig(**SMALL, quantization="fp8", kv_cache_dtype="fp8")
    checks = verify(str(qwen_vl.folder), config, with_reference=True, announce=print)
    assert [check for check in checks if not check.passed] == []


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


# Each format has its settings, the ending of a scale's name, and how many rows and columns share one scale.
FORMATS = {
    "rows": (compressed(strategy="channel"), "_scale", (1, None)),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None)),
    "exponents": (compressed(strategy="group", group_size=8), "_scale", (1, 8)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (None, None)),
    "blocks": ({"quant_method": "fp8", "weight_block_size": [20, 20]}, "_scale_inv", (20, 20)),
}


def save_in_fp8(family, folder, kind, endings=("_proj.weight", "_proj")):
    """Quantise the decoder's layers, and save the dequantised result in `folder / "widened"`."""
    settings, ending, block = FORMATS[kind]
    for name in ("stored", "widened"):
        shutil.copytree(family.folder, folder / name)
    edit_json(folder / "stored/config.json", quantization_config=settings)
    for file in family.folder.glob("*.safetensors"):
        stored, widened = load_file(file), load_file(file)
        for name in [name for name in stored if ".layers." in name and name.endswith(endings)]:
            matrix = stored[name]
            height, width = (size or whole for size, whole in zip(block, matrix.shape[-2:], strict=True))
            scales = torch.nn.functional.max_pool2d(matrix.abs()[None], (height, width), ceil_mode=True)[0] / 448
            scales = scales.log2().ceil().exp2() if kind == "exponents" else scales
            spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
            spread = spread[..., : matrix.shape[-2], : matrix.shape[-1]]
            stored[name], stored[name + ending] = (
                (matrix / spread).to(FP8),
                scales.squeeze() if block == (None, None) else scales,
            )
            widened[name] = stored[name].float() * spread
            if kind == "exponents":
                stored[name + ending] = (scales.log2() + 127).round().to(torch.uint8)
            if block == (None, None):
                stored[name.rpartition(".")[0] + ".input_scale"] = torch.tensor(0.1)
        save_file(stored, folder / "stored" / file.name, {"format": "pt"})
        save_file(widened, folder / "widened" / file.name, {"format": "pt"})


@pytest.mark.slow_except("(?!.*modelopt).*|qwen2_5_vl-modelopt")
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_moe", "gemma3"])
def test_a_checkpoint_stored_in_fp8(families, name, kind, tmp_path):
    family = families(name)
    save_in_fp8(family, tmp_path, kind)
    prompt, other = (family.prompt(picture(seed), "AB"[seed] * 3, "?") for seed in (0, 1))
    with small_llm(tmp_path / "stored") as llm:
        [output] = llm.generate(prompt, every_logprob())
    reference = type(family.model).from_pretrained(tmp_path / "widened")
    [error], [moved] = errors(family, output, prompt, reference), errors(family, output, other, reference)
    assert_like_stored(error, moved)


def assert_like_stored(error, moved):
    """The weights are exact. A GPU with FP8 arithmetic rounds the activations too."""
    assert error < (moved / 2 if has_fp8_arithmetic(torch.device(DEVICE)) else LIKE_REFERENCE) < moved


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", FORMATS)
def test_stored_values_are_used_as_they_are(llama, kind, size, tmp_path):
    save_in_fp8(llama, tmp_path, kind)
    layer_weights = []
    for folder in ("stored", "widened"):
        shard = Shard(size - 1, size)
        weights = Weights(Llama.tensor_loaders(Checkpoint(tmp_path / folder)), torch.device("cpu"), torch.float32)
        layer_weights.append((weights / "model.layers.1.self_attn").partitioned(shard.partitions(2)))
    for name, shape in (("q_proj.weight", (96 // size, 96)), ("o_proj.weight", (96, 96 // size))):
        kept = layer_weights[0].matrix(name, *shape)
        assert kept.arrays[0].dtype == torch.uint8
        np.testing.assert_array_equal(kept.dequantize(), layer_weights[1].borrow(name, *shape))


def with_unit_gains(gemma, folder):
    """Return a tiny Gemma whose decoder's norms multiply by about 1, as the other families' do.

    They add 1 to their weights, and at a gain of 2, FP8 activations move the output as much as another image does.
    """
    shutil.copytree(gemma.folder, folder)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if "language_model" in name and name.endswith("norm.weight"):
                tensor -= 1
            if name.endswith("patch_embedding.weight"):
                tensor *= 4  # This gives the pixels more weight beside the tower's biases.
        save_file(tensors, file, {"format": "pt"})
    return replace(gemma, folder=folder, model=None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["blocks", "modelopt"])
@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_omni", "gemma3", "smolvlm"])
def test_verify_has_a_reference_for_stored_fp8(families, name, kind, tmp_path):
    family = with_unit_gains(families(name), tmp_path / "wide") if name == "gemma3" else families(name)
    save_in_fp8(family, tmp_path, kind)
    checks = verify(
        str(tmp_path / "stored"), EngineConfig(**SMALL), with_reference=True, with_split=False, announce=print
    )
    assert [check for check in checks if check.passed is False] == []
    assert all(check.passed for check in checks if check.name == "matches transformers")


def test_fp8_tensors_that_the_config_doesnt_explain_are_refused(llama, tmp_path):
    save_in_fp8(llama, tmp_path, "rows")
    shutil.copy(tmp_path / "widened/config.json", tmp_path / "stored")
    with pytest.raises(ValueError, match="is FP8, but has no scales"):
        small_llm(tmp_path / "stored", role="prefill")
