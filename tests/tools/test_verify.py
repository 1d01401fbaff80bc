"""`inlaid verify` passes on a correct engine, and names each planted fault."""

import asyncio
import re
import shutil
from dataclasses import replace

import pytest
import torch
from aiohttp import test_utils, web
from typer.testing import CliRunner

from inlaid.cli import app
from inlaid.config import DEFAULT_MODEL, DEFAULT_VIDEO_MODEL, EngineConfig
from inlaid.core import block_hashes, prompt_builder
from inlaid.core.prompt import Media
from inlaid.disagg.schema import PackedPrompt
from inlaid.engine import encoder_core
from inlaid.models.decoder import Decoder
from inlaid.models.qwen_vl.model import Qwen25VL
from inlaid.models.qwen_vl.vision import QwenTower
from inlaid.scheduler.groups.manager import KVCacheManager
from inlaid.scheduler.scheduler import Scheduler
from inlaid.tools.verify import cases, remote, split
from inlaid.tools.verify.checks import verify
from inlaid.tools.verify.stepper import Stepper
from tests.support.harness import SMALL, skip_unless_on_hub
from tests.support.tiny import EXPERTS, edit_json

pytest.importorskip("av")


def run(family, *, with_reference=True, with_split=True, **options):
    config = EngineConfig(**SMALL | options)
    return verify(str(family.folder), config, with_reference=with_reference, with_split=with_split, announce=print)


def with_every_expert_chosen(family, folder):
    """Return a copy of the family that routes each token to every expert.

    Rounding can tip a near tie between experts, and with so few of them, one tip outweighs all other error.
    """
    config = shutil.copytree(family.folder, folder / "model") / "config.json"
    top_k = r'("num_experts_per_tok"|"top_k_experts"): \d+'
    config.write_text(re.sub(top_k, rf"\1: {EXPERTS['num_experts']}", config.read_text()))
    return replace(family, folder=config.parent)


def failures(family, with_split=False, **options):
    checks = run(family, with_split=with_split, **options)
    return {(check.modality, check.name): check.detail for check in checks if check.passed is False}


@pytest.mark.slow_except("(llama|mllama|smolvlm2|qwen2_5_vl)-float32|qwen3_omni-bfloat16")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_engine_passes(family, dtype, tmp_path):
    if dtype == "bfloat16":
        family = with_every_expert_chosen(family, tmp_path)
    if family.name == "mistral":  # With its tiny window on every layer, the answer couldn't depend on the item.
        family = replace(family, folder=shutil.copytree(family.folder, tmp_path / "wider"))
        edit_json(family.folder / "config.json", sliding_window=48)
    checks = run(family, dtype=dtype)
    assert [check for check in checks if not check.passed] == []
    modalities = [
        "text",
        "embeddings",
        *["image"] * bool(family.images),
        *["video"] * bool(family.markers["video"]),
        *["audio"] * bool(family.markers["audio"]),
    ]
    assert sorted(check.modality for check in checks) == sorted(modalities * 8)


def test_an_ignored_image(qwen_vl, monkeypatch):
    encode = Qwen25VL.encode
    monkeypatch.setattr(Qwen25VL, "encode", lambda self, items: 0 * encode(self, items))
    failed = failures(qwen_vl)
    assert set(failed) == {
        (kind, name) for kind in ("image", "video") for name in ("matches transformers", "depends on its input")
    }
    assert failed["image", "matches transformers"].startswith("begins at encoder rows")


def test_swapped_colours(qwen_vl, monkeypatch):
    patches = QwenTower.patches
    monkeypatch.setattr(QwenTower, "patches", lambda self, items: patches(self, items).flip(1))
    assert failures(qwen_vl)["video", "matches transformers"].startswith("begins at pixels")


def test_a_position_off_by_one(qwen_vl, monkeypatch):
    right = prompt_builder._positions
    monkeypatch.setattr(
        prompt_builder,
        "_positions",
        lambda length, shifts: right(length, [(span, own + 1, step) for span, own, step in shifts]),
    )
    failed = failures(qwen_vl)
    assert set(failed) == {("image", "matches transformers"), ("video", "matches transformers")}
    assert all(detail.startswith("begins at positions") for detail in failed.values())


def test_a_faulty_decoder(llama, monkeypatch):
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: 1.01 * self.head(hidden))
    assert failures(llama)["text", "matches transformers"].startswith("begins at logits")


def test_a_stale_encoder_cache(qwen_vl, monkeypatch):
    make = Media.from_input
    monkeypatch.setattr(
        Media,
        "from_input",
        lambda root, *rest: replace(make(root, *rest), key=root) if rest[1].ndim == 3 else make(root, *rest),
    )
    assert set(failures(qwen_vl)) == {("image", "same when cached")}


@pytest.mark.parametrize("block_size", [4, 32, 256])
def test_a_stale_prefix_cache(qwen_vl, monkeypatch, block_size):
    def by_ids_alone(keys, prompt, token_ids, block_size):
        block_hashes.extend_block_hashes(keys, replace(prompt, spans=()), token_ids, block_size)

    monkeypatch.setattr("inlaid.inputs.request_factory.extend_block_hashes", by_ids_alone)
    failed = failures(qwen_vl, block_size=block_size, kv_cache_tokens=8192, with_reference=False)
    assert set(failed) == {(kind, "same when cached") for kind in ("embeddings", "image", "video")}
    assert all(detail.startswith("error") for detail in failed.values())


def test_rows_that_restart_at_a_chunks_edge(qwen_vl, rows_restart_at_zero):
    assert {(kind, "same when chunked") for kind in ("embeddings", "image", "video")} <= set(failures(qwen_vl))


def test_a_preemption_that_loses_the_positions_delta(qwen_vl, monkeypatch):
    preempt = Scheduler.preempt

    def forgetful(self, request):
        request.prompt = replace(request.prompt, position_delta=0)
        preempt(self, request)

    monkeypatch.setattr(Scheduler, "preempt", forgetful)
    assert set(failures(qwen_vl)) == {("image", "same when preempted"), ("video", "same when preempted")}


def test_a_hand_off_that_loses_the_position_delta(qwen_vl, monkeypatch):
    unpack = PackedPrompt.unpack
    monkeypatch.setattr(PackedPrompt, "unpack", lambda *given: replace(unpack(*given), position_delta=0))
    failed = failures(qwen_vl, with_split=True, with_reference=False)
    assert set(failed) == {("image", "same when split"), ("video", "same when split")}


def test_an_encoder_that_hands_off_other_embeddings(qwen_vl, monkeypatch):
    run_towers = encoder_core.run_towers
    monkeypatch.setattr(encoder_core, "run_towers", lambda *given: run_towers(*given).flip(0))
    failed = failures(qwen_vl, with_split=True, with_reference=False)
    assert set(failed) == {("image", "same when split"), ("video", "same when split")}


def add_and_run_alone(stepper, prompt, params, add=Stepper.add):
    """Finish the earlier requests before adding one."""
    if stepper.engine.has_work:
        stepper.finish()
    return add(stepper, prompt, params)


@pytest.mark.parametrize(
    ("way", "owner", "name", "fault", "options"),
    [
        ("cached", cases, "_with_a_block_ending_in_item", lambda build, *_: build(cases.BEFORE), {"block_size": 256}),
        ("cached", KVCacheManager, "longest_hit", lambda *_: 0, {}),
        ("chunked", Stepper, "set_max_num_batched_tokens", lambda *_: None, {}),
        ("preempted", KVCacheManager, "forget", lambda *_: None, {}),
        ("batched", Stepper, "add", add_and_run_alone, {}),
        ("split", split._Worker, "num_blocks_fetched", 0, {}),
    ],
)
def test_a_check_that_exercised_nothing_fails(llama, monkeypatch, way, owner, name, fault, options):
    monkeypatch.setattr(owner, name, fault)
    failed = failures(llama, with_split=way == "split", with_reference=False, **options)
    assert set(failed) == {("text", f"same when {way}"), ("embeddings", f"same when {way}")}
    assert all(detail.startswith("not exercised") for detail in failed.values())


def test_what_the_options_turn_off_is_skipped_and_not_passed(llama):
    checks = run(llama, with_split=False, enable_prefix_caching=False, max_num_seqs=1)
    expected = {(f"same when {way}", None) for way in ("batched", "cached", "split")}
    assert {(check.name, check.passed) for check in checks if not check.passed} == expected


def check_mock_server(reply):
    async def check():
        application = web.Application(client_max_size=2**26)
        application.router.add_post("/v1/chat/completions", reply)
        async with test_utils.TestServer(application, host="127.0.0.1") as server:
            return await remote.verify_server(str(server.make_url("/")), "mock", None)

    return {(check.modality, check.name): check.passed for check in asyncio.run(check())}


@pytest.mark.parametrize(("num_cached", "name", "passed"), [(0, "cached", False), (None, "repeated", True)])
def test_a_server_passes_as_cached_only_if_it_reports_a_hit(num_cached, name, passed):
    async def reply(request):
        await request.read()
        choice = {"logprobs": {"content": [{"top_logprobs": [{"token": "a", "logprob": -1}]}]}}
        return web.json_response(
            {"choices": [choice], "usage": {"prompt_tokens_details": {"cached_tokens": num_cached}}}
        )

    assert check_mock_server(reply)["image", f"same when {name}"] is passed


def test_a_time_out_says_so(monkeypatch):
    monkeypatch.setattr(remote, "MAX_SECONDS", 0.05)
    with pytest.raises(ValueError, match=r"it gave no answer in 0\.05 seconds"):
        check_mock_server(lambda _: asyncio.sleep(1))


def test_the_command_prints_a_table_and_fails_with_its_status(llama, monkeypatch):
    arguments = ["verify", str(llama.folder), "--kv-cache-tokens", "2048"]
    done = CliRunner().invoke(app, [*arguments, "--no-reference"])
    assert done.exit_code == 0 and done.stdout.count("| ok ") == 14 and done.stdout.count("| skipped ") == 2
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: self.head(hidden) * torch.nan)
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 1 and done.stdout.count("| FAILED ") == 16


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("model", [DEFAULT_MODEL, DEFAULT_VIDEO_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_real_models_pass(model):
    skip_unless_on_hub(model)
    done = CliRunner().invoke(app, ["verify", model])
    print(done.stdout)
    assert done.exit_code == 0 and "| ok " in done.stdout and "skipped" not in done.stdout
