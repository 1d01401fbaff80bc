"""Models come from the hub through its real client, which talks to a mock on loopback."""

import json
import shutil

import huggingface_hub
import pytest

from inlaid import LLM
from inlaid.config import EngineConfig
from inlaid.models import registry
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.hub import fetch_files, format_advice
from tests.support import serving
from tests.support.fine_tune import fine_tune
from tests.support.harness import assert_same, every_logprob, small_llm
from tests.support.mock_hub import TOKEN, MockHub, files_of
from tests.support.splits import Remote

NAME = "team/model"
# openai/whisper-large-v3 has the first seven of these beside its model.safetensors.
SPARE_FILES = [
    "model.fp32-00001-of-00002.safetensors",
    "model.fp32-00002-of-00002.safetensors",
    "model.safetensors.index.fp32.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.fp32.json",
    "flax_model.msgpack",
    "README.md",
    "consolidated.safetensors",
    "trainer_state.json",
    "onnx/preprocessor_config.json",
]
SPARES = {name: name.encode() for name in SPARE_FILES}  # The client fetches equal contents only once.


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub(monkeypatch, tmp_path / "home") as hub:
        yield hub


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def answer(model, **options):
    with small_llm(model, **options) as llm:
        return llm.generate("Hello there", every_logprob(2))[0]


def saved_files(family, folder, shard_size):
    """Return the family's files, with its weights saved again in shards of this size."""
    family.model.save_pretrained(folder, max_shard_size=shard_size)
    return without_weights(family) | files_of(folder)


def without_weights(family):
    return {name: content for name, content in files_of(family.folder).items() if "safetensors" not in name}


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_only_the_needed_files_are_fetched_and_are_enough_offline(hub, llama, tmp_path, monkeypatch, shard_size):
    files = saved_files(llama, tmp_path / "saved", shard_size) | {"quantize_config.json": b"{}"}
    assert ("model.safetensors" in files) == (shard_size == "1GB")
    hub.push(NAME, files | SPARES)
    expected = answer(llama)
    assert_same(answer(NAME), expected)
    assert set(hub.downloads) == set(files)
    go_offline(monkeypatch)
    hub.num_requests = 0
    assert_same(answer(NAME), expected)
    assert hub.num_requests == 0


def test_a_cache_that_the_hubs_own_client_filled_is_enough_offline(hub, llama, tmp_path, monkeypatch):
    files = files_of(llama.folder)
    hub.push(NAME, files | SPARES)
    huggingface_hub.snapshot_download(NAME, allow_patterns=list(files), cache_dir=tmp_path / "filled")
    go_offline(monkeypatch)
    moved = shutil.copytree(tmp_path / "filled", tmp_path / "moved")
    assert Checkpoint(NAME, EngineConfig(download_dir=moved)).tensor_loaders()
    with pytest.raises(ValueError, match=f"the cache {hub.cache} lacks files of its revision main.*download_dir"):
        Checkpoint(NAME)


def test_an_offline_cache_that_lacks_a_needed_file_names_it(hub, llama, monkeypatch):
    hub.push(NAME, files_of(llama.folder))
    folder = Checkpoint(NAME).folder
    go_offline(monkeypatch)
    with pytest.raises(ValueError, match=r"the cache .* lacks .*model.*\.safetensors"):
        Checkpoint(NAME).tensor_loaders()
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ValueError, match=r"the cache .* lacks .*chat_template\.jinja"):
        Checkpoint(NAME)


def test_the_single_file_wins_over_shards_that_were_left_behind(hub, llama, tmp_path):
    hub.push(NAME, saved_files(llama, tmp_path / "old", "100KB") | saved_files(llama, tmp_path / "new", "1GB"))
    assert Checkpoint(NAME).weight_files() == ["model.safetensors"]
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == ["model.safetensors"]


def test_random_weights_fetch_none(hub, llama):
    hub.push(NAME, files_of(llama.folder))
    answer(NAME, load_format="dummy")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_users_class_gets_the_other_small_files_too(hub, llama, monkeypatch):
    monkeypatch.setitem(registry._registered, "Mine", type("Mine", (registry.Llama,), {}))
    hub.push(NAME, files_of(llama.folder) | {"labels.txt": b"cat"})
    checkpoint = Checkpoint(NAME)
    registry.find_family(checkpoint, EngineConfig(architecture="Mine"))
    assert (checkpoint.folder / "labels.txt").read_text() == "cat"


def test_a_revision_is_a_branch_or_a_commit(hub, llama, tmp_path, monkeypatch):
    tuned = shutil.copytree(llama.folder, tmp_path / "tuned")
    fine_tune(tuned)
    first = hub.push(NAME, files_of(llama.folder))
    hub.push(NAME, files_of(tuned), "refs/pr/1")
    hub.push(NAME, {"README.md": b"Withdrawn."})
    assert_same(answer(NAME, revision=first, download_dir=tmp_path / "cache"), answer(llama))
    assert_same(answer(NAME, revision="refs/pr/1", download_dir=tmp_path / "cache"), answer(tuned))
    assert not hub.cache.exists()
    go_offline(monkeypatch)
    for revision in (first, "refs/pr/1"):
        assert Checkpoint(NAME, EngineConfig(revision=revision, download_dir=tmp_path / "cache")).tensor_loaders()


def test_a_revision_of_a_folder_is_warned_of(llama, caplog):
    assert Checkpoint(llama.folder, EngineConfig(revision="v2")).revision is None
    assert "The revision 'v2' has no effect" in caplog.text


def test_a_tokenizer_from_another_repository_brings_no_weights(hub, llama):
    files = files_of(llama.folder)
    commit = hub.push(NAME, {name: content for name, content in files.items() if "tokenizer" not in name})
    hub.push("team/base", without_weights(llama) | {"model.safetensors": b"spare"})
    with pytest.raises(ValueError, match=r"has no tokenizer.*Set `tokenizer`"):
        answer(NAME)
    assert_same(answer(NAME, revision=commit, tokenizer="team/base"), answer(llama))
    assert not list(hub.cache.glob("models--team--base/snapshots/*/*.safetensors"))


def test_a_gated_repository_says_how_to_get_in(hub, llama, monkeypatch):
    hub.push(NAME, files_of(llama.folder))
    hub.gated.add(NAME)
    with pytest.raises(ValueError, match=r"team/model is gated\. Ask for access at http.*/team/model.*HF_TOKEN"):
        LLM(NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert Checkpoint(NAME).tensor_loaders()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("team/absent", {}, "no such repository.*spelling.*private.*HF_TOKEN"),
        (NAME, {"tokenizer": "team/absent"}, "'team/absent' is not a folder, and the hub shows no such"),
        (NAME, {"revision": "v9"}, "has no revision 'v9'. Name one of the branches"),
        (NAME, {"revision": "f" * 40}, "has no revision 'fff"),
        (NAME, {"download_dir": f"{__file__}/cache"}, "fetching it from the hub failed.*Not a directory"),
        ("./no/such/folder", {}, "is not a folder, and not a hub name"),
        ("models/tiny-Q4_K_M.gguf", {}, "is in GGUF.*Use the safetensors model"),
        (__file__, {}, "Name the folder that holds this file"),
    ],
    ids=["repository", "tokenizer", "branch", "commit", "download_dir", "path", "gguf", "file"],
)
def test_what_cannot_be_found_says_what_to_do(hub, llama, name, options, message):
    hub.push(NAME, files_of(llama.folder))
    with pytest.raises(ValueError, match=message):
        LLM(name, **options)


@pytest.mark.parametrize(
    ("weights", "has_config", "message"),
    [
        ("pytorch_model.bin", True, "pytorch_model.bin is a PyTorch pickle.*save_pretrained.*revision"),
        ("pytorch_model-00001-of-00002.bin", True, "is a PyTorch pickle"),
        ("tiny-Q4_K_M.gguf", False, "has no config.json. Its tiny-Q4_K_M.gguf is in GGUF.*Use the safetensors"),
        ("tiny-Q4_K_M.gguf", True, "is in GGUF"),
        ("consolidated.safetensors", False, "Mistral's own layout"),
        ("gptq_model-4bit-128g.safetensors", True, "the names that save_pretrained gives"),
    ],
)
def test_weights_in_another_format_say_what_to_do(hub, llama, tmp_path, weights, has_config, message):
    files = {weights: b"weights", "training_args.bin": b""} | (without_weights(llama) if has_config else {})
    hub.push(NAME, files)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for model in (NAME, tmp_path):
        with pytest.raises(ValueError, match=message):
            Checkpoint(model).tensor_loaders()
    assert weights not in hub.downloads


def test_an_adapters_files_can_be_fetched(hub):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    hub.push("team/adapter", files | {"checkpoint-9/adapter_model.safetensors": b"older", "optimizer.pt": b""})
    hub.push("team/adapter", {"adapter_config.json": b"{}", "adapter_model.bin": b"pickle"}, "old")
    assert files_of(fetch_files("team/adapter", list(files))) == files
    assert "adapter_model.bin is a PyTorch pickle" in format_advice("team/adapter", revision="old")


@pytest.mark.slow
def test_child_processes_load_the_commit_that_the_front_end_found(hub, llama, tmp_path):
    class Moving(Remote):
        def _start_engine(self, *arguments):
            hub.push(NAME, {"README.md": b"Withdrawn."}, "v1")
            return super()._start_engine(*arguments)

    hub.push(NAME, files_of(llama.folder), "v1")
    overrides = {"hf_overrides": {"rms_norm_eps": 0.5}}
    options = {"revision": "v1", "download_dir": tmp_path / "cache", "tensor_parallel_size": 2} | overrides
    options["device"] = "cpu"  # A GPU machine may have only one.
    assert_same(answer(NAME, kind=Moving, **options), answer(llama, **overrides))
    assert not hub.cache.exists()


@pytest.mark.slow
def test_a_split_server_takes_every_flag(hub, llama, tmp_path, monkeypatch):
    for name, value in hub.environment.items():
        monkeypatch.setitem(serving.ENVIRONMENT, name, value)
    files = files_of(llama.folder)
    commit = hub.push(NAME, {name: content for name, content in files.items() if "tokenizer" not in name}, "v1")
    hub.push("team/base", without_weights(llama))
    (tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }} A:")
    overrides = {"rms_norm_eps": 0.5}
    flags = ["--revision", "v1", "--tokenizer", "team/base", "--chat-template", tmp_path / "chat.jinja"]
    flags += ["--download-dir", tmp_path / "cache", "--hf-overrides", json.dumps(overrides)]
    with small_llm(llama, hf_overrides=overrides) as llm:
        [expected] = llm.generate("Q: Why? A:", every_logprob(1, temperature=0))
    with serving.Server(NAME, "--split", *flags) as server:
        [entry] = server.chat("Why?", max_tokens=1, temperature=0, logprobs=True).choices[0].logprobs.content
        assert commit in server.errors()
    [token_id] = expected.outputs[0].token_ids
    assert entry.logprob == pytest.approx(expected.outputs[0].logprobs[0][token_id].logprob, abs=1e-4)
    assert not hub.cache.exists()
