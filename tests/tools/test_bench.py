"""These tests check the benchmark's arithmetic and inputs. Nothing here is timed."""

import copy
import importlib.util
import json
import re

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from inlaid.models.checkpoint import Checkpoint
from inlaid.tools.bench import chat_workloads, chats, gpu
from inlaid.tools.bench.chat_engines import inlaid_chat
from inlaid.tools.bench.compilations import describe_compilations, record_compilations
from inlaid.tools.bench.floor import (
    Ceilings,
    gemma4_tower_flops,
    qwen3_tower_flops,
    qwen_tower_flops,
    smolvlm_tile_flops,
)
from inlaid.tools.bench.hybrids import Gemma4, LargeQwen35, Qwen35, Qwen35Moe
from inlaid.tools.bench.omni import QwenOmni
from inlaid.tools.bench.photos import Photos
from inlaid.tools.bench.subjects import LlamaVision, Qwen3VL, QwenVL
from inlaid.tools.bench.work import DecoderWork, LayerWork, llama_work, qwen3_5_work
from inlaid.tools.report import Figure, Report
from tests.support.full_size import assert_error_is_within_twice_the_references, random_family, shrunken
from tests.support.harness import shared
from tests.support.tiny import picture


def count_flops(work):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_tower_floors_count_what_torch_counts(families):
    qwen, smolvlm = families("qwen2_5_vl"), families("smolvlm")
    pixels = qwen.images([picture(0, 140, 168)], return_tensors="pt")
    counted = count_flops(lambda: qwen.model.model.get_image_features(**pixels))
    assert qwen_tower_flops(qwen.model.config.vision_config, 5, 6) == pytest.approx(counted, rel=1e-3)
    counted = count_flops(lambda: smolvlm.model.model.get_image_features(torch.ones(1, 1, 3, 32, 32)))
    assert smolvlm_tile_flops(smolvlm.model.config) == pytest.approx(counted, rel=1e-3)


def test_the_decoders_floor_counts_what_torch_counts(llama):
    def token_by_token():
        prompt = torch.ones(1, 9, dtype=torch.long)
        llama.model.generate(prompt, min_new_tokens=4, max_new_tokens=4, prefill_chunk_size=1)

    unused_logits = 8 * 2 * llama.model.lm_head.weight.numel()  # after each of the prompt's tokens but the last
    counted = count_flops(token_by_token) - unused_logits
    assert llama_work(llama.model.config, 4).flops(9, 4) == pytest.approx(counted, rel=1e-3)


def test_the_7b_floors(tmp_path):
    (work, tower), h200 = QwenVL(tmp_path).work(), Ceilings(780e12, 4.14e12)
    assert work.roofline_time(h200, tower, 1433, 1) == pytest.approx(0.0344, rel=0.01)
    assert 1 / work.decode_token_time(h200, 1433, 256) == pytest.approx(291, rel=0.01)
    assert 1 / work.roofline_time(h200, tower, 1433, 128, batch_size=256) == pytest.approx(27.2, rel=0.01)
    assert work.step_time(h200, 1433, 256, 1) == work.decode_token_time(h200, 1433, 256)
    kv_bytes = 28 * 2 * 512 * 2 * 1434
    assert work.step_time(h200, 1433, 2, 256) == pytest.approx((work.weight_bytes() + 256 * kv_bytes) / 4.14e12)
    flops = work.weight_bytes() + 28 * 4 * 3584 * 1434  # A weight has two bytes, and takes two operations.
    assert work.step_time(Ceilings(1, 1e9), 1433, 2, 256) == pytest.approx(256 * flops)


def test_the_11b_floor_reads_each_weight_that_decoding_uses_and_the_images_keys(tmp_path):
    subject = LlamaVision(tmp_path)
    with torch.device("meta"):
        matrices = {name: each.numel() for name, each in subject.load_reference().named_parameters() if each.ndim == 2}
    unread = "vision_model|projector|embed_tokens|cross_attn.[kv]_proj"
    expected = 2 * sum(count for name, count in matrices.items() if not re.search(unread, name))
    expected += 2 * 2048 * (8 * 6404 + 32 * (64 + 128))
    assert subject.work()[0].decode_token_time(Ceilings(1, 1), 64, 256) == pytest.approx(expected)


def test_the_30b_floor_counts_active_experts_and_what_torch_counts_in_the_towers(tmp_path, families):
    work, _ = QwenOmni(tmp_path).work()
    assert work.weight_bytes() / 2 == pytest.approx(3.04e9, rel=0.005)
    qwen = families("qwen3_vl")
    pixels = qwen.images([picture(0, 140, 168)], return_tensors="pt")
    counted = count_flops(lambda: qwen.model.model.get_image_features(**pixels))
    assert qwen3_tower_flops(qwen.model.config.vision_config, 5, 6) == pytest.approx(counted, rel=1e-3)


@pytest.mark.parametrize(
    ("subject_class", "name"),
    [
        (Qwen3VL, "Qwen3-VL-8B-Instruct"),
        (Qwen35, "Qwen3.5-9B"),
        (LargeQwen35, "Qwen3.5-27B"),
        (Qwen35Moe, "Qwen3.5-35B-A3B"),
        (Gemma4, "gemma-4-26B-A4B"),
    ],
)
def test_a_shape_is_the_published_one(subject_class, name, tmp_path):
    """The settings that a shape leaves out are compared too, since their defaults must be the published values."""
    (tmp_path / "config.json").write_text(json.dumps(subject_class.published_config))
    ours = Checkpoint(tmp_path).config
    published = Checkpoint(shared(f"configs/{name}")).config
    for section in ("text_config", "vision_config"):
        our_settings = getattr(ours, section).to_dict()
        published_settings = getattr(published, section).to_dict()
        for key in our_settings.keys() - {"dtype", "eos_token_id", "rope_parameters"}:
            assert our_settings[key] == published_settings[key], key


@pytest.mark.slow_except("Qwen35Moe")
@pytest.mark.parametrize("subject_class", [Qwen35, Qwen35Moe, Gemma4])
def test_a_decode_floor_reads_each_weight_that_a_token_uses(subject_class, tmp_path):
    subject = subject_class(tmp_path)
    with torch.device("meta"):
        model = subject.load_reference()
    num_params = model.lm_head.weight.numel()
    for name, parameter in model.get_decoder().layers.named_parameters():
        if ".experts." in name:
            num_params += 8 * parameter[0].numel()
        elif parameter.ndim == 2:
            num_params += parameter.numel()
    assert subject.work()[0].weight_bytes() == 2 * num_params


def test_the_9b_floors_count_the_state():
    work = qwen3_5_work(transformers.Qwen3_5TextConfig(**Qwen35.published_config["text_config"]))
    state_bytes = 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    kv_bytes = 8 * 2 * 2 * 1024 * 1001
    assert work.decode_token_time(Ceilings(1, 1), 1000, 2) == work.weight_bytes() + 2 * state_bytes + kv_bytes
    # The sustained floor is the larger of two times, and not their sum.
    batch = {"tower_flops": 5, "prompt_len": 1000, "output_len": 2, "batch_size": 2}
    assert work.roofline_time(Ceilings(1, 1), **batch) == 5 + work.flops(1000, 2)
    assert work.roofline_time(Ceilings(1e9, 1), **batch) == work.weight_bytes() + 2 * state_bytes + kv_bytes


@pytest.mark.parametrize(("start", "end"), [(0, 3), (0, 9), (2, 5), (4, 9), (7, 9)])
def test_a_window_bounds_the_keys_that_a_floor_counts(start, end):
    assert LayerWork(0, window=5).num_keys(start, end) == sum(min(index + 1, 5) for index in range(start, end))


def test_gemmas_tower_floor_counts_what_torch_counts(families):
    config = copy.deepcopy(families("gemma4_moe").model.config)
    config.vision_config.head_dim = 20  # As in the published tower, the heads are together as wide as the layer.
    model = transformers.Gemma4Model(config)
    positions = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    counted = count_flops(lambda: model.get_image_features(torch.ones(1, 16, 48), positions))
    assert gemma4_tower_flops(config, 4) == pytest.approx(counted, rel=0.01)


def test_a_compilation_is_reported():
    triton = pytest.importorskip("triton")
    with record_compilations() as compiled:
        triton.knobs.runtime.jit_cache_hook(repr="a_kernel[]")
    assert "a_kernel" in describe_compilations(compiled)
    assert triton.knobs.runtime.jit_cache_hook is None


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3.5-9b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b"])
def test_a_shrunken_shape_does_the_work_that_its_floors_count(shape, monkeypatch):
    """The workloads assert their prompts' lengths and their cache hits."""
    monkeypatch.setitem(gpu.SUBJECTS, shape, shrunken(gpu.SUBJECTS[shape]))
    for name in ("DECODE_OUTPUT_LEN", "PHOTOS_OUTPUT_LEN", "SPREAD_OUTPUT_LEN"):
        monkeypatch.setattr(gpu, name, 4)
    monkeypatch.setattr(gpu, "select_gpu", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(gpu, "measure_ceilings", lambda _: Ceilings(1e12, 1e10))
    monkeypatch.setattr(gpu, "measure_sustained_flops", lambda _: 8e11)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    options = {"device": "cpu", "kv_cache_tokens": 32768, "max_num_seqs": 4, "max_encoder_patches": 4096}
    report = gpu.run(shape, ["decode", "photos", "follow-up"], 1, options)
    print(report.as_table())
    assert [figure.name for figure in report.figures] == ["decode", "photos", "follow-up"]
    assert any("of its 16 experts" in note for note in report.notes) == (shape != "qwen3.5-9b")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "subject_class"), [("qwen3_5", Qwen35), ("gemma4_moe", Gemma4)])
def test_a_shrunken_shape_passes_the_full_size_bf16_check(name, subject_class, tmp_path, monkeypatch):
    assert_error_is_within_twice_the_references(random_family(name, shrunken(subject_class), tmp_path), monkeypatch)


@pytest.mark.slow
def test_the_chat_workloads_do_the_work_that_they_say(monkeypatch):
    """LMDeploy needs a GPU, so a second Inlaid stands in for it, in its own process and on the saved checkpoint."""
    subject_class = shrunken(Qwen3VL)
    subject_class.published_config["vision_config"]["deepstack_visual_indexes"] = [0]
    monkeypatch.setitem(gpu.SUBJECTS, "small", subject_class)
    scale = chat_workloads.Scale(
        files=[((320, 320), "JPEG"), ((384, 256), "PNG")],
        clip_size=(256, 128),
        clip_seconds=3,
        context_tokens=40,
        batch_sizes=[1, 3],
        sampling_batch_size=2,
        untimed_steps=2,
        timed_steps=4,
        prefill_tokens=300,
        batches=[chat_workloads.Batch("photos", (320, 320), 3, 4)],
    )
    monkeypatch.setattr(chats, "SCALE", scale)
    monkeypatch.setattr(chats, "select_gpu", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(chats, "measure_ceilings", lambda _: Ceilings(1e12, 1e10))
    monkeypatch.setattr(chats, "measure_sustained_flops", lambda _: 8e11)
    monkeypatch.setattr(chats, "lmdeploy_chat", inlaid_chat)
    monkeypatch.setattr(chats, "describe_lmdeploy", lambda: "The peer is a stand-in.")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name == "lmdeploy" or find_spec(name, *rest))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    report = chats.run("small", list(chat_workloads.WORKLOADS), 1, True, {"device": "cpu", "kv_cache_tokens": 4096})
    print(report.as_table())
    assert [len(figure.lmdeploy) for figure in report.figures] == [3, 3, 3, 1, 1, 1, 1] + [0] * 7
    assert all(figure.floor > 0 and figure.inlaid for figure in report.figures)
    assert "| LMDeploy " in report.as_table() and sum("times the plain one" in note for note in report.notes) == 4


def test_every_photo_is_different():
    photos = Photos(512)
    assert len({*photos.take(20), *photos.take(20)}) == 40


def test_a_report_gives_medians_shares_and_the_speed_up():
    report = Report("A card", 1e12, 1e9, [Figure("decode", "tokens/s", 0.005, [0.02, 0.01, 0.008], [0.05])])
    cells = [cell.strip() for cell in report.as_table().splitlines()[-1].strip("|").split("|")]
    assert cells == ["decode (tokens/s)", "200", "100 (50 to 125)", "50%", "20 (20 to 20)", "10%", "5.00x"]
    assert json.loads(report.as_json())["figures"][0]["inlaid"] == [0.02, 0.01, 0.008]


def test_a_floor_counts_quantised_layers_and_a_wide_head():
    work = DecoderWork([LayerWork(params=1000)], lm_head_params=100)
    blocks = {"hf_overrides": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}}
    sizes = [work.quantized(options).weight_bytes() for options in ({"quantization": "int4"}, blocks, {})]
    assert sizes == [700, 1200, 2200]


@pytest.mark.parametrize(
    ("options", "multiplies_fp8", "seconds"),
    [
        ({"quantization": "fp8"}, True, 1000 + 200 + 2000),
        ({"hf_overrides": {"quantization_config": {"quant_method": "fp8"}}}, True, 1000 + 200 + 4000),
        ({"quantization": "fp8"}, False, 2000 + 200 + 4000),
        ({"quantization": "int4"}, True, 2000 + 200 + 4000),
    ],
)
def test_a_floor_counts_fp8_gemms_at_twice_the_rate(options, multiplies_fp8, seconds):
    work = DecoderWork([LayerWork(params=1000)], lm_head_params=100).quantized(options, multiplies_fp8=multiplies_fp8)
    assert work.roofline_time(Ceilings(1, 1e9), tower_flops=4000, prompt_len=1, output_len=1) == seconds


def test_a_floor_counts_an_fp8_kv_cache_at_half_the_bytes():
    work = DecoderWork([LayerWork(params=1000, q_size=8, kv_size=8)], lm_head_params=100)
    assert work.quantized({"kv_cache_dtype": "fp8"}).cache_bytes(10, 5) == work.cache_bytes(10, 5) / 2 > 0
