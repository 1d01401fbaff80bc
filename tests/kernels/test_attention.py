"""These tests compare each form of the attention kernels with float64 arithmetic."""

import numpy as np
import pytest
import torch

from inlaid.kernels.attention import metadata, tilings
from inlaid.kernels.attention.paged import paged_attention
from inlaid.kernels.attention.varlen import build_varlen_metadata, varlen_attention
from inlaid.kernels.fp8 import write_rows
from tests.support.harness import DEVICE
from tests.support.kernels import assert_close, attend, fp8_cache, quantised_by_pytorch, random

EVERY_LAUNCH = [(is_deterministic, size) for is_deterministic in (False, True) for size in (None, 1, 8)]


def key_ends_of(start, length, spans):
    """Return the end of the keys that each query of a chunk sees, given its sequence's bidirectional spans."""
    key_ends = np.arange(start, start + length) + 1
    for span_start, span_end in spans:
        key_ends[(key_ends > span_start) & (key_ends <= span_end)] = span_end
    return key_ends


def check_paged_attention(
    dtype, shape, block_size, chunks, launches, *, window=0, spans=None, has_gates=False, **options
):
    """Check chunks of (start, length), in each launch of (is_deterministic, a CUDA graph's tile size).

    The cache holds NaN wherever no query may look, and its slots are wider than they need to be.
    """
    q_heads, kv_heads, head_size = shape
    starts, lengths = np.array(chunks).T
    first_keys = np.maximum(starts + 1 - window, 0) if window else 0 * starts
    first_blocks = first_keys // block_size
    num_blocks = -(-(starts + lengths) // block_size) - first_blocks
    # Each table follows an entry for a block that is never written.
    tables = np.split(np.random.default_rng(0).permutation(num_blocks.sum()) + 1, num_blocks.cumsum()[:-1])
    blocks = np.concatenate([np.r_[0, table] for table in tables]).astype(np.int32)
    block_offsets = np.cumsum(num_blocks + 1) - num_blocks - first_blocks
    key_ends = [None if spans is None else key_ends_of(*chunk, spans) for chunk in chunks]
    all_key_ends = None if spans is None else np.concatenate(key_ends)
    sequences = metadata.Sequences(starts, lengths, block_offsets, blocks, block_size, window, all_key_ends)

    memory_shape = (len(blocks) * block_size, 2 * kv_heads + 1, head_size)
    cache = torch.full(memory_shape, torch.nan, dtype=dtype, device=DEVICE)[:, :-1]
    qkv = random(lengths.sum(), 2 * q_heads + 2, head_size, dtype=dtype)
    queries = qkv[:, 0 : 2 * q_heads : 2] if has_gates else qkv[:, :q_heads]
    gates = qkv[:, 1 : 2 * q_heads : 2] if has_gates else None
    results = []
    for index, chunk_queries in enumerate(queries.split(lengths.tolist())):
        history = random(starts[index] + lengths[index], 2 * kv_heads, head_size, dtype=dtype)
        kept = np.arange(first_keys[index], len(history))
        cache[sequences.slots(block_offsets[index], kept).tolist()] = history[first_keys[index] :]
        mask = {"window": window, "key_ends": key_ends[index]}
        results.append(attend(chunk_queries, *history.chunk(2, 1), starts[index], **mask, **options))
    expected = torch.cat(results)
    if has_gates:
        expected *= gates.double().sigmoid().flatten(1)
    for is_deterministic, tile_size in launches:
        plan = planned(sequences, dtype, is_deterministic, tile_size)
        assert_close(paged_attention(queries, cache, plan, gates=gates, **options), expected)


@pytest.mark.parametrize(("shape", "block_size"), [((7, 1, 128), 16), ((4, 2, 24), 3)], ids=str)
@pytest.mark.parametrize(
    "chunks", [[(0, 70), (200, 1), (61, 9), (0, 1), (63, 1), (64, 66)], [(333, 1)]], ids=["mixed", "lone"]
)
def test_paged_attention(dtype, shape, block_size, chunks):
    check_paged_attention(dtype, shape, block_size, chunks, [(False, None), (True, None)])


@pytest.mark.parametrize(
    ("block_size", "options"),
    [
        (16, {}),
        (3, {"spans": [(100, 135), (200, 300)], "soft_cap": 2.0, "has_gates": True}),
        (256, {}),
        (16, {"window": 70}),
    ],
    ids=str,
)
def test_hoppers_tilings(interpreted, monkeypatch, block_size, options):
    """Prefill leaves out the mask before the diagonal, and decode's tiling depends on the batch's size."""
    if DEVICE == "cpu":
        monkeypatch.setattr(tilings, "is_hopper", lambda device: True)
        monkeypatch.setattr(tilings, "MIN_MEDIUM_TILE_HEADS", 1)
    batch_sizes = [13] if DEVICE == "cpu" else [20, 300, 400]
    decodes = [[(7 * index % 99 + 300 * (index % 2), 1) for index in range(size)] for size in batch_sizes]
    for chunks in ([(0, 140), (63, 2), (127, 200), (300, 1)], *decodes):
        check_paged_attention(torch.float16, (2, 1, 128), block_size, chunks, [(False, None)], **options)


@pytest.mark.parametrize(("window", "block_size"), [(1, 4), (70, 1), (200, 16)])
def test_a_sliding_window(form, window, block_size):
    eager = [(False, None), (True, None)]
    check_paged_attention(torch.float32, (2, 1, 24), block_size, [(0, 75), (69, 1), (250, 9)], eager, window=window)
    # So few queries are split between programs.
    check_paged_attention(torch.float32, (2, 1, 24), block_size, [(383, 2)], EVERY_LAUNCH[1:], window=window)


@pytest.mark.parametrize("window", [0, 70])
def test_bidirectional_spans(form, window):
    """One span is longer than the window and than a tile. The second chunk begins in it, as after a cache hit."""
    options = {"window": window, "spans": [(3, 5), (5, 9), (40, 130), (252, 258)]}
    chunks = [(0, 135), (120, 10), (129, 1), (200, 1)]
    check_paged_attention(torch.float32, (2, 1, 24), 3, chunks, [(False, None), (True, None)], **options)
    check_paged_attention(torch.float32, (1, 1, 24), 3, [(254, 4)], EVERY_LAUNCH, **options)


def test_a_scale_a_soft_cap_and_gates(dtype):
    for options in ({"scale": 0.4}, {"scale": 0.4, "soft_cap": 2.0, "has_gates": True}):
        check_paged_attention(dtype, (4, 2, 24), 16, [(5, 9), (140, 1)], [(False, None), (True, None)], **options)


@pytest.mark.slow_except(r".*(pytorch|compiled).*|.*float16.*(512|160).*")
@pytest.mark.parametrize("shape", [(2, 2, 256), (4, 2, 256), (3, 1, 160), (2, 1, 512), (16, 1, 512)], ids=str)
def test_wide_heads(dtype, shape):
    options = {"window": 50, "spans": [(30, 70)], "has_gates": True}
    check_paged_attention(dtype, shape, 16, [(28, 43), (90, 1)], [(False, None)], **options)
    check_paged_attention(dtype, shape, 1, [(90, 3)], [(False, 8), (True, 8)])


def planned(runs, dtype, is_deterministic=False, tile_size=None):
    fixed = tile_size and metadata.FixedTiles(tile_size, int((-(-runs.lengths // tile_size)).sum()) + (tile_size > 1))
    arrays = metadata.tile_arrays(runs, fixed) | {"blocks": runs.blocks}
    uploaded = {name: torch.tensor(values.copy(), dtype=torch.int32, device=DEVICE) for name, values in arrays.items()}
    return metadata.build_metadata(runs, uploaded, uploaded["blocks"], dtype, fixed, is_deterministic)


@pytest.mark.parametrize(("block_size", "fold"), [(16, 4), (3, 1), (64, 3)])
def test_cross_attention(dtype, block_size, fold):
    """Each run is a number of queries, and the sizes of the items that they attend to."""
    runs = [(2, []), (70, [65]), (1, [1, 200, 30]), (1, []), (3, [129, 7]), (1, [600])]
    cross_layout, free = (
        metadata.CrossKVLayout(block_size, fold, 400 * block_size),
        iter(np.random.default_rng(0).permutation(400)),
    )
    cache = torch.full((fold * cross_layout.num_slots, 4, 24), torch.nan, dtype=dtype, device=DEVICE)
    queries, entries, bounds, expected = random(sum(n for n, _ in runs), 6, 24, dtype=dtype), [], [0], []
    for own, (_, sizes) in zip(queries.split([n for n, _ in runs]), runs, strict=True):
        items = [random(size, 4, 24, dtype=dtype) for size in sizes]
        for rows in (rows for item in items for rows in item.split(cross_layout.keys_per_block)):
            entries += next(free), len(rows)
            cache[cross_layout.slots(entries[-2], np.arange(len(rows))).tolist()] = rows
        bounds.append(len(entries))
        expected.append(attend(own, *torch.cat(items).chunk(2, 1)) if items else 0 * own.flatten(1).double())
    lengths, kv_capacities = np.array([n for n, _ in runs]), np.diff(bounds) // 2 * cross_layout.keys_per_block
    plan = planned(
        metadata.CrossRuns(kv_capacities, lengths, np.array(bounds[:-1]), np.array(entries), cross_layout), dtype
    )
    assert_close(paged_attention(queries, cache, plan), torch.cat(expected))


def test_segments_that_see_other_rows(dtype):
    lengths, keys, qkv = [70, 5, 0, 9], [(0, 75), (0, 70), (0, 1), (3, 80)], random(84, 6, 24, dtype=dtype)
    parts = zip(qkv[:, :2].split(lengths), keys, strict=True)
    expected = torch.cat([attend(own, *qkv[slice(*seen), 2:].chunk(2, 1)) for own, seen in parts])
    assert_close(varlen_attention(qkv, build_varlen_metadata(np.array(lengths), qkv.device, np.array(keys))), expected)


@pytest.mark.parametrize("head_size", [12, 64, 72, 80])
@pytest.mark.parametrize("lengths", [[64, 4, 150, 4, 1], [20, 20]], ids=["ragged", "even"])
def test_segment_attention(dtype, head_size, lengths):
    qkv = random(sum(lengths), 3 * 2, head_size, dtype=dtype)
    expected = torch.cat([attend(*segment.chunk(3, 1)) for segment in qkv.split(lengths)])
    assert_close(varlen_attention(qkv, build_varlen_metadata(np.array(lengths), qkv.device)), expected)


def one_sequence(start, length):
    return metadata.Sequences(np.array([start]), np.array([length]), np.array([0]), np.arange(400, dtype=np.int32), 16)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize(("length", "tile_size"), [(1, None), (29, None), (29, 8)])
def test_attention_over_an_fp8_cache(dtype, length, tile_size, is_deterministic):
    history, queries = (
        random(150, 4, 24) * torch.tensor([1, 3, 1e-2, 1e2], device=DEVICE)[:, None],
        random(length, 6, 24),
    )
    cache, stored = fp8_cache(160, 4, 24), quantised_by_pytorch(history)
    cache.values[:150], cache.scales[:150] = stored
    expected = attend(queries.to(dtype), *stored.dequantize(torch.float64).chunk(2, 1), 150 - length)
    assert_close(
        paged_attention(
            queries.to(dtype), cache, planned(one_sequence(150 - length, length), dtype, is_deterministic, tile_size)
        ),
        expected,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "spans"),
    [((28, 4, 128), 0, None), ((16, 8, 256), 1024, [(252, 290), (2040, 2100)]), ((16, 2, 512), 0, None)],
    ids=["128", "256", "512"],
)
def test_deterministic_attention_gives_a_row_the_same_bits_in_any_launch(in_fp8, shape, window, spans):
    dtype = torch.bfloat16
    q_heads, kv_heads, head_size = shape
    queries, gates = random(2, 5000, q_heads, head_size, dtype=dtype)
    cache_shape = (5008, 2 * kv_heads, head_size)
    cache = fp8_cache(*cache_shape) if in_fp8 else random(*cache_shape, dtype=dtype)
    write_rows(cache, torch.arange(5008, device=DEVICE), random(*cache_shape, dtype=dtype))

    def run(is_deterministic, start, length, tile_size):
        key_ends = spans and key_ends_of(start, length, spans)
        sequences = one_sequence(start, length)._replace(window=window, key_ends=key_ends)
        plan = planned(sequences, dtype, is_deterministic, tile_size)
        tokens = slice(start, start + length)
        return paged_attention(queries[tokens], cache, plan, gates=gates[tokens] if window else None)

    def are_alike(is_deterministic):
        whole = run(is_deterministic, 0, 5000, None)
        launches = [
            (0, 1, 1),
            (127, 2, 1),
            (1500, 1, 1),
            (4990, 9, 1),
            (2000, 300, 1),
            (37, 2100, None),
            (250, 45, 8),
            (4000, 250, 8),
        ]
        return all(torch.equal(run(is_deterministic, *launch), whole[launch[0] :][: launch[1]]) for launch in launches)

    assert are_alike(True)
    assert not are_alike(False)
