import os
import re
import secrets
from functools import cache

import msgspec
import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so before any is imported

os.environ.setdefault("INLAID_HANDOFF_SECRET", secrets.token_hex())

from inlaid.core.engine_request import EngineCoreRequest
from inlaid.core.prompt import Span
from tests.support import tiny

QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("long", max_examples=5000, **QUIET)
settings.register_profile("usual", max_examples=100, derandomize=True, **QUIET)
settings.load_profile("usual")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if (kept := item.get_closest_marker("slow_except")) and not re.fullmatch(*kept.args, item.callspec.id):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """Gives a family's tiny checkpoint by name, made on first use."""
    made = {}

    def get(name):
        if name not in made:
            made[name] = tiny.make(name, tmp_path_factory.mktemp(name))
        return made[name]

    return get


@pytest.fixture(params=tiny.FAMILIES)
def family(request, families):
    return families(request.param)


@pytest.fixture(params=tiny.VISION_FAMILIES)
def vision_family(request, families):
    return families(request.param)


@pytest.fixture(params=tiny.VIDEO_FAMILIES)
def video_family(request, families):
    return families(request.param)


@pytest.fixture
def qwen_vl(families):
    return families("qwen2_5_vl")


@pytest.fixture
def mllama(families):
    return families("mllama")


@pytest.fixture
def whisper(families):
    return families("whisper")


@pytest.fixture
def ming(families):
    return families("ming")


@pytest.fixture(params=["qwen3_omni", "ming"])
def omni(request, families):
    return families(request.param)


@pytest.fixture
def llama(families):
    return families("llama")


@pytest.fixture
def rows_restart_at_zero(monkeypatch):
    """Plants a fault: each chunk that begins inside an item reads the item's embeddings from their first row."""
    msgspec.msgpack.Decoder(EngineCoreRequest)  # This resolves the annotations that name `Span`, while it is a type.
    monkeypatch.setattr("inlaid.core.prompt.Span", lambda start, length, media, _: Span(start, length, media))


@pytest.fixture
def interpreted(monkeypatch):
    """Sends CPU tensors to the Triton kernels too. With a GPU they run there anyway."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        from inlaid.kernels import backend
        from tests.support.interpreter import skip_idle_work

        skip_idle_work(monkeypatch)
        monkeypatch.setattr(backend, "TRITON_DEVICES", {"cpu"})


@pytest.fixture(scope="session")
def architecture(tmp_path_factory):
    """Return a function that gives the tiny checkpoint of any model type in transformers, and builds it only once."""
    from tests.support.architectures import build

    return cache(lambda model_type: build(model_type, tmp_path_factory.mktemp(model_type)))
