"""Causal attention over a paged cache. One kernel serves prefill and decode, so both reduce in the same way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import jit, next_power_of_2, num_multiprocessors, tl, to_device, uses_triton
from inlaid.kernels.tiles import QUERY_TILE, base2_scale, cut_into_tiles, keys_per_block, softmax_step

MAX_SPLITS = 32


class Sequences(NamedTuple):
    """A batch's sequences, on the host. Their query rows lie end to end, in this order."""

    starts: np.ndarray  # the index, in its sequence, of each one's first query
    lengths: np.ndarray  # how many queries each has
    page_offsets: np.ndarray  # where each one's pages begin in `pages`
    pages: np.ndarray
    page_size: int

    def slots(self, page_offsets: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return self.pages[page_offsets + indices // self.page_size] * self.page_size + indices % self.page_size


class Tiles(NamedTuple):
    """The Triton form's plan. A tile is (first query row, queries, first query's index, page offset)."""

    decode: Tensor  # [tiles, 4], of one query each
    prefill: Tensor  # [tiles, 4]
    pages: Tensor
    page_size: int


class Group(NamedTuple):
    """Part of the PyTorch form's plan: sequences of similar size, padded to one shape."""

    rows: Tensor  # [sequences * queries]; padding repeats a sequence's last query
    slots: Tensor  # [sequences * keys]
    mask: Tensor  # [sequences, 1, queries, keys], additive


PagedPlan = Tiles | list[Group]


def tile_arrays(sequences: Sequences, tile_size: int = QUERY_TILE) -> dict[str, np.ndarray]:
    """The arrays that `plan` needs on the device. `pages` is last: in a decode batch only its length varies."""
    starts, lengths, page_offsets, pages, _ = sequences
    owner, offset = cut_into_tiles(lengths, tile_size)
    first_rows = np.cumsum(lengths) - lengths
    num_queries = np.minimum(lengths[owner] - offset, tile_size)
    tiles = np.stack((first_rows[owner] + offset, num_queries, starts[owner] + offset, page_offsets[owner]), 1)
    decodes = np.minimum(lengths[owner], tile_size) == 1
    prefill = tiles[~decodes]
    longest_first = np.argsort(-prefill[:, 2], kind="stable")
    return {"decode_tiles": tiles[decodes], "prefill_tiles": prefill[longest_first], "pages": pages}


def plan(sequences: Sequences, uploaded: Mapping[str, Tensor], dtype: torch.dtype) -> PagedPlan:
    """Work out, once for all layers, which queries read which slots."""
    device = uploaded["pages"].device
    if uses_triton(device):
        return Tiles(uploaded["decode_tiles"], uploaded["prefill_tiles"], uploaded["pages"], sequences.page_size)
    starts, lengths = sequences.starts, sequences.lengths
    first_rows = np.cumsum(lengths) - lengths
    by_size = defaultdict(list)
    for index, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
        by_size[length.bit_length(), (start + length).bit_length()].append(index)
    groups = []
    for members in by_size.values():
        start, length = starts[members, None], lengths[members, None]
        queries = np.minimum(np.arange(length.max()), length - 1)
        keys = np.arange((start + length).max())
        slots = sequences.slots(sequences.page_offsets[members, None], np.minimum(keys, start + length - 1))
        hidden = to_device(keys > (start + queries)[:, None, :, None], device)
        mask = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
        rows = first_rows[members, None] + queries
        groups.append(Group(to_device(rows.ravel(), device), to_device(slots.ravel(), device), mask))
    return groups


def paged_attention(qkv: Tensor, cache: Tensor, plan: PagedPlan) -> Tensor:
    """Attend from the queries of `qkv` to the cache, which already holds these rows' keys and values.

    `qkv` is contiguous [rows, query heads + 2 * kv heads, head_size]; `cache` is [slots, 2 * kv heads, head_size].
    Returns [rows, query heads * head_size].
    """
    num_rows, num_heads, head_size = qkv.shape
    num_q_heads = num_heads - cache.shape[1]
    if isinstance(plan, list) and len(plan) == 1 and plan[0].rows.shape[0] == num_rows:
        return _attend(qkv.narrow(1, 0, num_q_heads), cache, plan[0])
    out = qkv.new_empty(num_rows, num_q_heads * head_size)
    if isinstance(plan, Tiles):
        _launch(qkv, cache, out, plan)
    else:
        for group in plan:
            out.index_copy_(0, group.rows, _attend(qkv[group.rows, :num_q_heads], cache, group))
    return out


def _attend(queries: Tensor, cache: Tensor, group: Group) -> Tensor:
    num_rows, _, head_size = queries.shape
    num_sequences, _, num_queries, num_keys = group.mask.shape
    history = cache.index_select(0, group.slots).view(num_sequences, num_keys, -1, head_size)
    keys, values = history.transpose(1, 2).chunk(2, 1)
    if num_queries == 1:  # a KV head's query heads pass as its queries, so that its keys are read once
        queries = queries.view(num_sequences, keys.shape[1], -1, head_size)
        return F.scaled_dot_product_attention(queries, keys, values, group.mask).reshape(num_rows, -1)
    queries = queries.view(num_sequences, num_queries, -1, head_size).transpose(1, 2)
    attended = F.scaled_dot_product_attention(queries, keys, values, group.mask, enable_gqa=True)
    return attended.transpose(1, 2).reshape(num_rows, -1)


def _launch(qkv: Tensor, cache: Tensor, out: Tensor, plan: Tiles) -> None:
    head_size, num_kv_heads = qkv.shape[2], cache.shape[1] // 2
    num_q_heads = qkv.shape[1] - 2 * num_kv_heads
    block_size = max(16, next_power_of_2(head_size))
    shape = (
        base2_scale(head_size),
        num_q_heads,
        num_kv_heads,
        head_size,
        plan.page_size,
        block_size,
        keys_per_block(qkv),
    )
    if num_tiles := plan.prefill.shape[0]:
        paged_attention_kernel[(num_tiles * num_q_heads,)](
            qkv, cache, out, None, plan.prefill, plan.pages, *shape, 1, QUERY_TILE, num_stages=2
        )
    if num_tiles := plan.decode.shape[0]:
        # A lone query can't fill a tile, so its KV head's queries share one, and a small batch splits the keys.
        group = num_q_heads // num_kv_heads
        num_splits = min(MAX_SPLITS, max(1, 4 * num_multiprocessors(qkv.device) // (num_tiles * num_kv_heads)))
        partials = qkv.new_empty((num_tiles, num_q_heads, num_splits, block_size + 4), dtype=torch.float32)
        paged_attention_kernel[(num_tiles * num_kv_heads, num_splits)](
            qkv, cache, out, partials, plan.decode, plan.pages, *shape, group, max(16, next_power_of_2(group)),
            num_stages=3,
        )  # fmt: skip
        merge_splits_kernel[(num_tiles, num_q_heads)](
            partials, out, plan.decode, num_splits, num_q_heads, head_size, block_size, MAX_SPLITS
        )


@jit()
def paged_attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [tiles, query heads, splits, (weighted sum, peak, total, padding)], or None to write `out`
    tiles: tl.tensor,
    pages: tl.tensor,
    scale: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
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
    q = tl.load(qkv + (rows * (Q_HEADS + 2 * KV_HEADS) + heads)[:, None] * HEAD_SIZE + channels, live, 0.0)

    num_keys = first_index + num_queries
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    keys_per_split = tl.cdiv(num_keys, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    cache += first_head // (Q_HEADS // KV_HEADS) * HEAD_SIZE
    peak = tl.full((LANES,), float("-inf"), tl.float32)
    total = tl.zeros((LANES,), tl.float32)
    weighted = tl.zeros((LANES, BLOCK_SIZE), tl.float32)
    for first_key in range(split * keys_per_split, tl.minimum((split + 1) * keys_per_split, num_keys), BLOCK_KEYS):
        # Past the end, reread the last key: unwritten slots may hold NaN, and a zero weight wouldn't hide that.
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        written = tl.minimum(keys, num_keys - 1)
        slots = tl.load(pages + written // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + written % PAGE_SIZE
        cells = cache + slots[:, None] * (2 * KV_HEADS * HEAD_SIZE) + channels
        k = tl.load(cells, channels < HEAD_SIZE, 0.0)
        v = tl.load(cells + KV_HEADS * HEAD_SIZE, channels < HEAD_SIZE, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] <= (first_index + queries)[:, None], scores, float("-inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay, input_precision="ieee")

    if partials is None:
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
    merged = tl.sum(weighted * decay[:, None], 0) / tl.sum(totals * decay, 0)
    row = tl.load(tiles + 4 * tile).to(tl.int64)
    tl.store(out + (row * Q_HEADS + head) * HEAD_SIZE + channels, merged, channels < HEAD_SIZE)
