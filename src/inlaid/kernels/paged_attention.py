"""Attention over the paged cache, causal or cross. One kernel serves prefill and decode, so both reduce alike."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import jit, next_power_of_2, num_multiprocessors, tl
from inlaid.kernels.paging import Group, PagedPlan, Tiles
from inlaid.kernels.tiles import QUERY_TILE, base2_scale, keys_per_block, softmax_step

MAX_SPLITS = 32


def paged_attention(queries: Tensor, cache: Tensor, plan: PagedPlan) -> Tensor:
    """From [rows, heads, head_size], contiguous within a row, to [rows, heads * head_size].

    `cache` is [slots, 2 * kv heads, head_size], and holds all that they see. A row that sees nothing gets zeros.
    """
    num_rows, num_heads, head_size = queries.shape
    if isinstance(plan, Tiles):
        _launch(queries, cache, out := queries.new_empty(num_rows, num_heads * head_size), plan)
        return out
    out = queries.new_zeros(num_rows, num_heads * head_size)
    for group in plan:
        if group.rows is None:
            return _attend(queries, cache, group)
        out.index_copy_(0, group.rows, _attend(queries[group.rows], cache, group))
    return out


def _attend(queries: Tensor, cache: Tensor, group: Group) -> Tensor:
    num_rows, _, head_size = queries.shape
    num_sequences, _, _, num_keys = group.mask.shape
    num_queries = num_rows // num_sequences
    history = cache.index_select(0, group.slots).view(num_sequences, num_keys, -1, head_size)
    keys, values = history.transpose(1, 2).chunk(2, 1)
    if num_queries == 1:  # a KV head's query heads pass as its queries, so that its keys are read once
        queries = queries.view(num_sequences, keys.shape[1], -1, head_size)
        return F.scaled_dot_product_attention(queries, keys, values, group.mask).reshape(num_rows, -1)
    queries = queries.view(num_sequences, num_queries, -1, head_size).transpose(1, 2)
    attended = F.scaled_dot_product_attention(queries, keys, values, group.mask, enable_gqa=True)
    return attended.transpose(1, 2).reshape(num_rows, -1)


def _launch(queries: Tensor, cache: Tensor, out: Tensor, plan: Tiles) -> None:
    (_, num_q_heads, head_size), num_kv_heads = queries.shape, cache.shape[1] // 2
    block_size = max(16, next_power_of_2(head_size))
    shape = (
        cache.shape[0] // max(plan.fold, 1), base2_scale(head_size), queries.stride(0), num_q_heads, num_kv_heads,
        head_size, plan.page_size, plan.fold, block_size, keys_per_block(queries),
    )  # fmt: skip
    if num_tiles := plan.prefill.shape[0]:
        paged_attention_kernel[(num_tiles * num_q_heads,)](
            queries, cache, out, None, plan.prefill, plan.pages, *shape, 1, QUERY_TILE, num_stages=2
        )
    if num_tiles := plan.decode.shape[0]:
        # A lone query can't fill a tile, so its KV head's queries share one, and a small batch splits the keys.
        group = num_q_heads // num_kv_heads
        num_splits = min(MAX_SPLITS, max(1, 4 * num_multiprocessors(queries.device) // (num_tiles * num_kv_heads)))
        partials = queries.new_empty((num_tiles, num_q_heads, num_splits, block_size + 4), dtype=torch.float32)
        paged_attention_kernel[(num_tiles * num_kv_heads, num_splits)](
            queries, cache, out, partials, plan.decode, plan.pages, *shape, group, max(16, next_power_of_2(group)),
            num_stages=3,
        )  # fmt: skip
        merge_splits_kernel[(num_tiles, num_q_heads)](
            partials, out, plan.decode, num_splits, num_q_heads, head_size, block_size, MAX_SPLITS
        )


@jit("num_slots")
def paged_attention_kernel(
    all_queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [tiles, query heads, splits, (weighted sum, peak, total, padding)], or None to write `out`
    tiles: tl.tensor,
    pages: tl.tensor,
    num_slots: tl.tensor,
    scale: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FOLD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    TILE_HEADS: tl.constexpr,  # query heads that share a program
    LANES: tl.constexpr,  # a lane is one head of one query
) -> None:
    tile = tl.program_id(0) // (Q_HEADS // TILE_HEADS)
    first_head = tl.program_id(0) % (Q_HEADS // TILE_HEADS) * TILE_HEADS
    first_row = tl.load(tiles + 4 * tile)
    num_queries = tl.load(tiles + 4 * tile + 1)
    first_index = tl.load(tiles + 4 * tile + 2)
    pages += tl.load(tiles + 4 * tile + 3)

    lanes = tl.arange(0, LANES)
    queries, heads = lanes // TILE_HEADS, first_head + lanes % TILE_HEADS
    rows = (first_row + queries).to(tl.int64)
    channels = tl.arange(0, BLOCK_SIZE)[None, :]
    live = (queries < num_queries)[:, None] & (channels < HEAD_SIZE)
    q = tl.load(all_queries + (rows * ROW_STRIDE + heads * HEAD_SIZE)[:, None] + channels, live, 0.0)

    num_keys = first_index if FOLD else first_index + num_queries
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    keys_per_split = tl.cdiv(num_keys, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    cache += first_head // (Q_HEADS // KV_HEADS) * HEAD_SIZE
    peak = tl.full((LANES,), -1e30, tl.float32)  # finite, since a block may have no key that is seen
    total = tl.zeros((LANES,), tl.float32)
    weighted = tl.zeros((LANES, BLOCK_SIZE), tl.float32)
    for first_key in range(split * keys_per_split, tl.minimum((split + 1) * keys_per_split, num_keys), BLOCK_KEYS):
        # Past the end, reread the last key: unwritten slots may hold NaN, and a zero weight wouldn't hide that.
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        written = tl.minimum(keys, num_keys - 1)
        if FOLD:
            entries = pages + written // (FOLD * PAGE_SIZE) * 2
            counts = tl.load(entries + 1)
            places = tl.minimum(written % (FOLD * PAGE_SIZE), counts - 1)
            slots = (tl.load(entries) * PAGE_SIZE + places % PAGE_SIZE + places // PAGE_SIZE * num_slots).to(tl.int64)
            seen = ((keys < num_keys) & (keys % (FOLD * PAGE_SIZE) < counts))[None, :]
        else:
            slots = tl.load(pages + written // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + written % PAGE_SIZE
            seen = keys[None, :] <= (first_index + queries)[:, None]
        cells = cache + slots[:, None] * (2 * KV_HEADS * HEAD_SIZE) + channels
        k = tl.load(cells, channels < HEAD_SIZE, 0.0)
        v = tl.load(cells + KV_HEADS * HEAD_SIZE, channels < HEAD_SIZE, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(seen, scores, float("-inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay, input_precision="ieee")

    if partials is None:
        total = tl.maximum(total, 1.0)  # it is less only if nothing was seen
        tl.store(out + (rows * Q_HEADS + heads)[:, None] * HEAD_SIZE + channels, weighted / total[:, None], live)
    else:
        partial = partials + ((tile * Q_HEADS + heads) * num_splits + split) * (BLOCK_SIZE + 4)
        tl.store(partial[:, None] + channels, weighted, live)
        tl.store(partial + BLOCK_SIZE, peak, queries < num_queries)
        tl.store(partial + BLOCK_SIZE + 1, total, queries < num_queries)


@jit("num_splits")
def merge_splits_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    num_splits: tl.tensor,
    Q_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    splits, channels = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_SIZE)
    used = splits < num_splits
    partial = partials + ((tile * Q_HEADS + head) * num_splits + splits) * (BLOCK_SIZE + 4)
    weighted = tl.load(partial[:, None] + channels[None, :], used[:, None] & (channels < HEAD_SIZE)[None, :], 0.0)
    peaks = tl.load(partial + BLOCK_SIZE, used, float("-inf"))
    totals = tl.load(partial + BLOCK_SIZE + 1, used, 0.0)
    decay = tl.exp2(peaks - tl.max(peaks, 0))
    merged = tl.sum(weighted * decay[:, None], 0) / tl.maximum(tl.sum(totals * decay, 0), 1.0)
    row = tl.load(tiles + 4 * tile).to(tl.int64)
    tl.store(out + (row * Q_HEADS + head) * HEAD_SIZE + channels, merged, channels < HEAD_SIZE)
