"""However a request is chunked, cached, preempted or batched, it equals its cold, lone, unchunked, eager run."""

import contextlib
import random
from itertools import permutations

import pytest
import torch

from inlaid.core import block_hashes
from inlaid.core import prompt as prompt_module
from inlaid.kernels.attention.metadata import FixedTiles
from inlaid.kernels.backend import cdiv
from inlaid.layers.caches.kv_cache import layout_of
from inlaid.scheduler.groups import manager
from tests.support.harness import Rig, assert_same, count_encodings, every_logprob, plain_rig
from tests.support.tiny import clip, picture

PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3}


def two_image_prompt(family, **fields):
    """Return a prompt with two images and, for the Qwen family, a video between them."""
    video = [clip(0)] * ("qwen" in family.name)
    return family.prompt("Compare ", picture(0, 112, 56), " and ", *video, picture(1, 40, 90), " now", **fields)


def check_every_chunk_size(family):
    expected = plain_rig(family).run(two_image_prompt(family), every_logprob(3))
    rig = Rig(family, enable_prefix_caching=False)
    for size in range(1, len(expected.prompt_token_ids) + 1):
        rig.set_max_num_batched_tokens(size)
        assert_same(rig.run(two_image_prompt(family), every_logprob(3)), expected)


@pytest.mark.slow_except("llama|mistral|mllama|smolvlm2|qwen2_5_vl|qwen3_vl|qwen3_5|gemma3|gemma4_.*")
def test_every_chunk_size(family):
    check_every_chunk_size(family)


def test_the_chunk_test_catches_rows_that_restart_at_zero(vision_family, rows_restart_at_zero):
    with pytest.raises(AssertionError):
        check_every_chunk_size(vision_family)


@pytest.mark.slow_except("(mistral|mllama|qwen2_5_vl|qwen3_5|gemma4_moe)-3")
@pytest.mark.parametrize("block_size", [1, 3])
def test_every_cache_hit_length(family, block_size):
    expected = plain_rig(family).run(two_image_prompt(family), every_logprob(3))
    rig = Rig(family, block_size=block_size)
    for length in range(1, len(expected.prompt_token_ids) + 1):
        prompt = two_image_prompt(family, cache_salt=str(length))
        rig.set_max_num_batched_tokens(length)
        first = rig.add(prompt, every_logprob(3))
        rig.step()
        num_computed_tokens = first.num_computed_tokens  # This is `length`, unless that lies in an unsplittable image.
        rig.abort(first)
        rig.set_max_num_batched_tokens(512)
        output = rig.run(prompt, every_logprob(3))
        hit_length = min(num_computed_tokens, len(first.prompt) - 1) // block_size * block_size
        if rig.engine.capacity.layout.has_snapshots:  # The first request left its state, wherever it stopped.
            hit_length = num_computed_tokens if length < len(first.prompt) else first.reuse_points[-1]
        assert output.num_cached_tokens == hit_length
        assert num_computed_tokens == length or rig.engine.capacity.layout.bidirectional
        assert_same(output, expected)


@pytest.mark.slow_except("(mllama|qwen2_5_vl)-.*|(mistral|smolvlm|qwen3_vl|qwen3_5|gemma3|gemma4_moe)-True-True")
@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("caching", [True, False])
def test_preemption_at_every_step(family, overlap, caching):
    params = every_logprob(8, prompt_logprobs=0, **PENALISED)
    expected = plain_rig(family).run(two_image_prompt(family), params)
    rig = Rig(
        family,
        overlap=overlap,
        enable_prefix_caching=caching,
        max_num_batched_tokens=7 if family.name == "mllama" else 11,
    )
    for num_steps in range(1, 100):
        request = rig.add(two_image_prompt(family, cache_salt=str(num_steps)), params)
        for _ in range(num_steps):
            rig.step()
        if request.id not in rig.scheduler.running:
            break
        rig.scheduler.preempt(request)
        rig.finish()
        output = rig.output(request)
        assert_same(output, expected)
        assert [each and list(each) for each in output.prompt_logprobs] == [
            each and list(each) for each in expected.prompt_logprobs
        ]
    assert rig.scheduler.num_preemptions >= 9


def test_text_image_and_video_requests_in_every_order(family):
    prompts = [family.prompt("Just text."), family.prompt(picture(2, 140, 112), "?"), family.prompt(clip(1, 6), "?")]
    plain = plain_rig(family)
    cases = [(prompt, plain.run(prompt, every_logprob())) for prompt in prompts]
    rig = Rig(family, enable_prefix_caching=False)
    for order in permutations(cases):
        requests = [rig.add(prompt, every_logprob()) for prompt, _ in order]
        rig.finish()
        for request, (_, expected) in zip(requests, order, strict=True):
            assert_same(rig.output(request), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("num_padding", "tile_size"), [(1, 1), (3, 1), (11, 8)])
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5", "gemma4", "gemma4_edge"])
def test_padding_rows_change_nothing(families, name, num_padding, tile_size, request):
    """Graphs pad a batch, and attend in small tiles. This does the same without a GPU."""
    family = families(name)
    prompts, params = [family.prompt("Hi"), family.prompt("See", picture(0, 56, 56), "now")], every_logprob(2)
    expected = [plain_rig(family).run(prompt, params) for prompt in prompts]
    request.getfixturevalue("interpreted")
    rig = Rig(family, enforce_eager=True)
    build = rig.engine.runner.batch_builder.build

    def padded(chunks):
        count = sum(cdiv(length, tile_size) for length in (num_padding, *(each.end - each.start for each in chunks)))
        return build(chunks, num_padding, FixedTiles(tile_size, count + (tile_size > 1)))

    rig.engine.runner.batch_builder.build = padded
    requests = [rig.add(prompt, params) for prompt in prompts]
    rig.finish()
    for each, lone in zip(requests, expected, strict=True):
        assert_same(rig.output(each), lone)


@pytest.mark.slow_except("qwen3_5-2")
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_in_tiny_pools(family, seed):
    rng = random.Random(seed)
    pieces = [
        "Shared start. ",
        "x",
        "Some more words ",
        clip(0, 3),
        *(picture(index, 56 + 28 * index, 56) for index in range(4)),
    ]
    cases = []
    for index in range(24):
        prompt = family.prompt(*rng.choices(pieces, k=rng.randint(1, 3)))
        extras = rng.choice([{}, PENALISED, {"top_k": 5}, {"logit_bias": {7: 4}}, {"stop_token_ids": range(40)}])
        cases.append((prompt, every_logprob(rng.randint(20, 60), seed=index, **extras)))
    plain = plain_rig(family)
    expected = [plain.run(*case) for case in cases]
    attended = 3 * 24 * (family.name == "mllama")  # The cross-attention blocks of three images take this.
    block_size = rng.choice([1, 4, 8])
    # Gemma's step must hold an image. A long one would need a pool so large that nothing is preempted.
    step_tokens = rng.choice([10, 17, 24] if "gemma" in family.name else [5, 17, 64])
    # The pool just holds the longest request, which takes less than its length in a sliding layer.
    layout = layout_of(plain.model.cache_specs, block_size, torch.float32, in_fp8=False)
    longest = max(len(each.prompt_token_ids) for each in expected) + 60
    num_blocks = layout.count_blocks(longest, step_tokens) - layout.count_blocks(0, 0)
    rig = Rig(
        family,
        overlap=seed % 2 == 0,
        block_size=block_size,
        kv_cache_tokens=cdiv(num_blocks, layout.blocks_per_page) * block_size + attended,
        max_num_batched_tokens=step_tokens,
        max_encoder_patches=40,
        encoder_cache_tokens=90 if "smolvlm" in family.name else 12,
    )
    requests, aborted = [], set()
    for case in cases:
        requests.append(rig.add(*case))
        for _ in range(rng.randrange(8)):
            rig.step()
        if rng.random() < 0.2:
            rig.abort(victim := rng.choice(requests))
            aborted.add(victim)
    rig.finish()
    if not rig.scheduler.num_preemptions:  # By chance everything fitted, but these two can't.
        for text in "ab":
            case = family.prompt(text), every_logprob(longest * 2 // 3)
            expected.append(plain.run(*case))
            requests.append(rig.add(*case))
        rig.finish()
    assert rig.scheduler.num_preemptions > 0
    for request, lone in zip(requests, expected, strict=True):
        output = rig.output(request)
        if request in aborted:
            assert output.outputs[0].token_ids == lone.outputs[0].token_ids[: len(output.outputs[0].token_ids)]
        else:
            assert_same(output, lone)
            assert output.outputs[0].text == lone.outputs[0].text


def test_blocks_are_shared_within_a_step(vision_family):
    rig = Rig(vision_family)
    calls = count_encodings(rig.model)
    first, second = (rig.add(two_image_prompt(vision_family), every_logprob()) for _ in range(2))
    rig.finish()
    assert rig.output(second).num_cached_tokens >= len(second.prompt) - 4
    assert sum(map(len, calls)) == len({span.media.key for span in first.prompt.spans})
    assert_same(rig.output(second), rig.output(first))


def test_a_later_turn_reuses_the_blocks_of_generated_tokens(qwen_vl):
    rig = Rig(qwen_vl)
    start = qwen_vl.tokenizer.encode(two_image_prompt(qwen_vl)["prompt"])
    images = {"multi_modal_data": two_image_prompt(qwen_vl)["multi_modal_data"]}
    first = rig.run({"prompt_token_ids": start, **images}, every_logprob(13, logit_bias={261: -100, 262: -100}))
    later = {"prompt_token_ids": [*start, *first.outputs[0].token_ids, 1, 2], **images}
    output = rig.run(later, every_logprob())
    assert output.num_cached_tokens > len(first.prompt_token_ids) + 8
    assert_same(output, plain_rig(qwen_vl).run(later, every_logprob()))


@pytest.mark.parametrize("blind", [False, True])
def test_another_image_under_the_same_ids_shares_only_the_text_before_it(vision_family, monkeypatch, blind):
    """With `blind`, block hashes leave the image out, and the test must notice."""
    if blind:
        keyed = block_hashes.extend_block_hashes

        def by_ids_alone(keys, prompt, token_ids, block_size):
            keyed(keys, prompt_module.Prompt(prompt.root_key, prompt.token_ids), token_ids, block_size)

        monkeypatch.setattr("inlaid.inputs.request_factory.extend_block_hashes", by_ids_alone)
        monkeypatch.setattr(manager, "extend_block_hashes", by_ids_alone)
    rig, prompt = Rig(vision_family, block_size=1), vision_family.prompt("Look at ", picture(1), " closely")
    rig.run(vision_family.prompt("Look at ", picture(0), " closely"), every_logprob())
    request = rig.add(prompt, every_logprob())
    rig.finish()
    with pytest.raises(AssertionError) if blind else contextlib.nullcontext():
        assert_same(rig.output(request), plain_rig(vision_family).run(prompt, every_logprob()))
    num_shared_tokens = 0 if rig.engine.capacity.layout.has_snapshots else request.prompt.spans[0].start
    assert blind or rig.output(request).num_cached_tokens == num_shared_tokens
