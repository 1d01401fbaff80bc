"""A large batch's steps don't set off Python's garbage collector, whose full scans would stall them."""

import gc

import pytest

from inlaid import SamplingParams
from inlaid.host import memory
from tests.support.harness import small_llm


@pytest.fixture
def threshold():
    """Give the test Python 3.11's default, whichever engines earlier tests have left running."""
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize("is_relaxed", [True, False])
def test_steps_start_no_collection(llama, threshold, monkeypatch, is_relaxed):
    if not is_relaxed:
        monkeypatch.setattr(memory, "GC_THRESHOLD", 700)
    generations = []

    def record(phase, details):
        generations.append(details["generation"])

    with small_llm(llama, max_num_seqs=256, kv_cache_tokens=16384) as llm:
        gc.collect()
        gc.callbacks.append(record)
        try:
            llm.generate("Hi", SamplingParams(n=128, max_tokens=40, ignore_eos=True))
        finally:
            gc.callbacks.remove(record)
    assert (1 not in generations) == is_relaxed
    assert gc.get_threshold()[0] == 700


@pytest.mark.parametrize("own_threshold", [0, 50_000])
def test_a_programs_own_threshold_stands(llama, threshold, own_threshold):
    gc.set_threshold(own_threshold)
    with small_llm(llama) as llm:
        llm.generate("Hi", SamplingParams(max_tokens=1))
        assert gc.get_threshold()[0] == own_threshold
    assert gc.get_threshold()[0] == own_threshold
