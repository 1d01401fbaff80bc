"""These kernels spare a large batch from sorting its vocabulary, and must agree with the sort exactly."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopPLogitsWarper

from inlaid.kernels.sampling import logprobs, top_k_top_p
from inlaid.kernels.sampling.bitmask import MIN_SCORE, apply_bitmasks
from inlaid.kernels.sampling.logprobs import MAX_TILE_TOP, top_logprobs
from inlaid.kernels.sampling.sample import sample_tokens
from inlaid.kernels.sampling.top_k_top_p import search_score_thresholds, set_score_thresholds
from tests.support.harness import DEVICE
from tests.support.kernels import random

VOCAB_SIZE = 2500
SETTINGS = [(0.8, 0), (0.97, 0), (1, 0.01), (1e-6, 0), (0.9, 0.3), (0.999999, 0), (0.3, 1)]


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(top_k_top_p, "SEARCH_BLOCK", 1024)
    monkeypatch.setattr(logprobs, "BLOCK", 1024)


def new_cutoffs():
    return torch.tensor([(VOCAB_SIZE, top_p, min_p, -torch.inf) for top_p, min_p in SETTINGS], device=DEVICE)


def test_the_search_keeps_what_transformers_keeps(form):
    scores, cutoffs = 2 * random(len(SETTINGS), VOCAB_SIZE), new_cutoffs()
    search_score_thresholds(scores, torch.tensor([4, 3, 2, 1, 0], device=DEVICE), cutoffs)
    assert cutoffs[5:, 3].isneginf().all()
    for row, least, (top_p, min_p) in zip(scores[:5].split(1), cutoffs[:, 3], SETTINGS, strict=False):
        expected = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, row) if top_p < 1 else row)
        assert torch.equal(row >= min(least, row.max()), expected.isfinite())


@pytest.mark.parametrize("kind", ["plain", "ties", "negative", "masked", "one allowed", "cold"])
def test_the_search_and_the_sort_sample_alike(form, kind):
    scores = 2 * random(len(SETTINGS), VOCAB_SIZE)
    if kind == "ties":
        scores = scores.round().clamp(max=3)  # These have zeros of both signs, and a tie for the best.
    elif kind == "negative":
        scores = scores.bfloat16().float() - 40
    elif kind == "masked":
        scores[:, 20:-3] = -torch.inf
        scores[:, 7] = MIN_SCORE
    elif kind == "one allowed":
        scores[:] = -torch.inf
        scores[:, 7] = MIN_SCORE
    elif kind == "cold":
        scores *= 1e5
    samples = torch.arange(len(scores), device=DEVICE)
    searched, by_sort = new_cutoffs(), new_cutoffs()
    search_score_thresholds(scores, samples, searched)
    set_score_thresholds(scores.sort(descending=True).values, samples, by_sort)
    best = scores.amax(1)
    assert torch.equal(searched[:, 3].minimum(best), by_sort[:, 3].minimum(best))
    assert torch.equal(*(sample_tokens(scores, samples + 1, cutoffs[:, 3]) for cutoffs in (searched, by_sort)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_ends_its_search_and_lists_tokens_that_exist(form):
    scores = random(len(SETTINGS), VOCAB_SIZE)
    scores[0] = torch.nan
    scores[1, ::2] = -torch.nan
    scores[2] = -torch.inf
    scores[4, 9] = torch.inf
    samples = torch.arange(len(scores), device=DEVICE)
    search_score_thresholds(scores, samples, new_cutoffs())
    listed = top_logprobs(scores, samples, 3).token_ids
    assert listed.min() >= 0 and listed.max() < VOCAB_SIZE


@pytest.mark.parametrize("count", [0, 5, MAX_TILE_TOP + 40])
def test_logprobs_ranks_and_ties(dtype, count):
    logits = (4 * random(3, VOCAB_SIZE)).to(dtype)
    logits[1] = logits[1].round().clamp(max=0)  # The best are zeros of both signs, in every tile.
    logits[2, :-3] = -torch.inf  # Fewer are possible than are listed.
    own_ids = torch.tensor([7, 2400, VOCAB_SIZE - 1], dtype=torch.int32, device=DEVICE)
    listed_ids, values, ranks = top_logprobs(logits, own_ids, count)
    expected = logits.double().log_softmax(1)
    order = np.argsort(-expected.cpu().numpy(), kind="stable")[:, :count]
    assert listed_ids.tolist() == np.column_stack((own_ids.cpu(), order)).tolist()
    torch.testing.assert_close(values.double(), expected.gather(1, listed_ids), atol=2e-6, rtol=2e-7)
    assert torch.equal(ranks, (expected > expected.gather(1, own_ids.long()[:, None])).sum(1) + 1)


def test_logprobs_do_not_depend_on_how_many_another_request_lists(form):
    logits, own_ids = 4 * random(2, VOCAB_SIZE), torch.tensor([7, 9], device=DEVICE)
    few = top_logprobs(logits[1:].clone(), own_ids[1:].clone(), 5)
    many = top_logprobs(logits, own_ids, MAX_TILE_TOP + 1)
    assert torch.equal(few.token_ids, many.token_ids[1:, :6]) and torch.equal(few.logprobs, many.logprobs[1:, :6])


def test_bitmasks_forbid_tokens_in_their_own_rows(form):
    scores = random(4, VOCAB_SIZE)
    scores[:, :64] = -torch.inf
    is_allowed = np.random.default_rng(0).random((2, VOCAB_SIZE + 28)) < 0.5
    bitmasks = torch.from_numpy(np.packbits(is_allowed, 1, bitorder="little").view(np.int32)).to(DEVICE)
    expected = scores.clone()
    allowed = torch.from_numpy(is_allowed[:, :VOCAB_SIZE]).to(DEVICE)
    expected[[2, 0, 3]] = torch.where(allowed[[1, 0, 1]], scores[[2, 0, 3]].clamp(min=MIN_SCORE), -torch.inf)
    apply_bitmasks(scores, torch.tensor([[2, 1], [0, 0], [3, 1]], device=DEVICE), bitmasks)
    assert torch.equal(scores, expected)
