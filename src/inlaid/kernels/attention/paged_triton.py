"""One Triton kernel runs paged attention for both prefill and decode, so that the two reduce in the same way."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from inlaid.kernels.attention.common import (
    QUERY_TILE,
    apply_gates,
    first_key_in_window,
    load_channels,
    online_softmax_step,
    tanh,
)
from inlaid.kernels.attention.metadata import TritonAttentionMetadata
from inlaid.kernels.attention.split_kv import (
    MAX_SPLITS,
    count_partitions,
    merge_factors,
    merge_splits_kernel,
    partition_of,
    partition_start,
)
from inlaid.kernels.attention.tilings import choose_tiling, pad_head_size
from inlaid.kernels.backend import cdiv, is_hopper, jit, num_multiprocessors, pdl_wait, tl
from inlaid.kernels.fp8 import MaybeQuantized, values_and_scales

MERGE_CHANNELS = 128  # One program of the merge kernel takes at most this many.


def paged_attention_triton(
    queries: Tensor,
    kv_cache: MaybeQuantized,
    attn_metadata: TritonAttentionMetadata,
    scale: float,
    soft_cap: float,
    gates: Tensor | None,
) -> Tensor:
    """Launch the kernel for the prefill tiles and then for the decode tiles. The arguments are `paged_attention`'s."""
    decode_tiles, prefill_tiles, blocks, key_ends, block_size, window, fold, decode_size, *flags = attn_metadata
    is_deterministic, skips_first_key = flags
    num_tokens, num_q_heads, head_size = queries.shape
    token_stride, head_stride, _ = queries.stride()
    device = queries.device
    out = queries.new_empty(num_tokens, num_q_heads * head_size)
    kv_values, kv_scales = values_and_scales(kv_cache)
    num_kv_heads = kv_values.shape[1] // 2
    queries_per_kv = num_q_heads // num_kv_heads
    padded_head_size = pad_head_size(head_size)
    options = {"enable_fp_fusion": not is_deterministic, "launch_pdl": is_hopper(device)}

    for is_decode, tiles, tile_size in ((False, prefill_tiles, QUERY_TILE), (True, decode_tiles, decode_size)):
        num_tiles = tiles.shape[0]
        if not num_tiles:
            continue
        decode_rows = tile_size * queries_per_kv if is_decode else 0
        tiling = choose_tiling(queries, decode_rows, num_tiles * num_kv_heads, is_deterministic, kv_scales is not None)
        # If the queries can't fill a program's rows, the query heads of one KV head share it: as many as divide evenly.
        program_queries = min(tile_size, tiling.block_m)
        program_heads = min(queries_per_kv, tiling.block_m // program_queries)
        while queries_per_kv % program_heads:
            program_heads -= 1
        block_v = min(tiling.block_v, padded_head_size)
        num_programs = num_tiles * (tile_size // program_queries) * (num_q_heads // program_heads)
        num_programs *= padded_head_size // block_v

        num_splits = 1
        if is_decode:
            max_splits = min(MAX_SPLITS, cdiv(window, tiling.block_n)) if window else MAX_SPLITS
            num_splits = min(max_splits, max(1, tiling.programs_per_sm * num_multiprocessors(device) // num_programs))
        num_partitions = MAX_SPLITS if is_deterministic else num_splits
        partials = None
        if num_splits > 1:
            partials_shape = (num_tiles * tile_size, num_q_heads, num_partitions, padded_head_size + 4)
            partials = queries.new_empty(partials_shape, dtype=torch.float32)
        paged_attention_kernel[(num_programs, num_splits)](
            queries,
            gates,
            kv_values,
            kv_scales,
            out,
            partials,
            tiles,
            key_ends,
            blocks,
            kv_values.shape[0] // max(fold, 1),
            scale / soft_cap if soft_cap else 0.0,
            math.log2(math.e) * (soft_cap or scale),
            token_stride,
            head_stride,
            kv_values.stride(0),
            num_q_heads,
            num_kv_heads,
            head_size,
            block_size,
            window,
            skips_first_key,
            fold,
            padded_head_size,
            is_deterministic,
            tile_size,
            program_queries,
            program_heads,
            tiling.block_m,
            tiling.block_n,
            block_v,
            tiling.skips_masks and not (window or fold or skips_first_key),
            maxnreg=tiling.max_registers,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            **options,
        )
        if partials is not None:
            merge_channels = min(MERGE_CHANNELS, padded_head_size)
            merge_splits_kernel[(num_tiles * tile_size, num_q_heads, padded_head_size // merge_channels)](
                partials,
                gates,
                out,
                tiles,
                key_ends,
                num_partitions,
                token_stride,
                head_stride,
                num_q_heads,
                head_size,
                padded_head_size,
                MAX_SPLITS,
                tile_size,
                window,
                fold,
                is_deterministic,
                tiling.block_n,
                merge_channels,
                **options,
            )
    return out


@jit()
def load_kv(
    kv_cache: tl.tensor,
    slots: tl.tensor,
    kv_head: tl.tensor,
    v_channels: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load one head's keys from these slots, and these channels of its values."""
    k_ptrs = kv_cache + slots.to(tl.int64)[:, None] * SLOT_STRIDE + kv_head * HEAD_SIZE
    k = load_channels(k_ptrs, 0, PADDED_HEAD_SIZE, HEAD_SIZE)
    v_ptrs = k_ptrs + KV_HEADS * HEAD_SIZE + v_channels
    v = tl.load(v_ptrs) if HEAD_SIZE == PADDED_HEAD_SIZE else tl.load(v_ptrs, v_channels < HEAD_SIZE, 0.0)
    return k, v


@jit("num_slots")
def paged_attention_kernel(
    queries: tl.tensor,
    gates: tl.tensor,  # None unless the output is gated
    kv_cache: tl.tensor,
    kv_scales: tl.tensor,  # None unless the cache is FP8
    out: tl.tensor,
    partials: tl.tensor,  # [queries, query heads, partitions, (accumulator, max, sum, padding)], or None to write `out`
    tiles: tl.tensor,
    key_ends: tl.tensor,  # None if each query's own key is the last that it sees
    block_tables: tl.tensor,
    num_slots: tl.tensor,
    tanh_scale: tl.constexpr,  # If this isn't 0, a score is first soft-capped to `tanh(score * tanh_scale)`.
    scale: tl.constexpr,  # what then takes a score to base 2
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # slots in a KV-cache block
    WINDOW: tl.constexpr,  # 0 for none
    SKIPS_FIRST_KEY: tl.constexpr,
    FOLD: tl.constexpr,  # `CrossKVLayout.fold`, or 0 for self-attention
    PADDED_HEAD_SIZE: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    TILE_QUERIES: tl.constexpr,  # the most queries in an entry of `tiles`
    PROGRAM_QUERIES: tl.constexpr,  # how many of those one program takes
    PROGRAM_HEADS: tl.constexpr,  # query heads that share a program
    BLOCK_M: tl.constexpr,  # `AttentionTiling` explains these three.
    BLOCK_N: tl.constexpr,
    BLOCK_V: tl.constexpr,
    SKIPS_MASKS: tl.constexpr,  # only for plain causal attention, without splits
) -> None:
    # The first axis of the grid is [tiles, query parts, head parts, channel parts].
    QUERY_PARTS: tl.constexpr = TILE_QUERIES // PROGRAM_QUERIES
    HEAD_PARTS: tl.constexpr = Q_HEADS // PROGRAM_HEADS
    CHANNEL_PARTS: tl.constexpr = PADDED_HEAD_SIZE // BLOCK_V
    program = tl.program_id(0)
    tile = program // (QUERY_PARTS * HEAD_PARTS * CHANNEL_PARTS)
    first_query = program // (HEAD_PARTS * CHANNEL_PARTS) % QUERY_PARTS * PROGRAM_QUERIES
    first_head = program // CHANNEL_PARTS % HEAD_PARTS * PROGRAM_HEADS
    first_channel = program % CHANNEL_PARTS * BLOCK_V
    pdl_wait()
    first_token = tl.load(tiles + 4 * tile)
    end_query = tl.load(tiles + 4 * tile + 1)
    context_len = tl.load(tiles + 4 * tile + 2)
    block_table = block_tables + tl.load(tiles + 4 * tile + 3)
    if QUERY_PARTS > 1:
        end_query = tl.minimum(end_query, first_query + PROGRAM_QUERIES)
        if end_query <= first_query:
            return

    rows = tl.arange(0, BLOCK_M)
    query_offsets = first_query + rows // PROGRAM_HEADS  # in the tile
    is_query = query_offsets < end_query
    heads = first_head + rows % PROGRAM_HEADS
    tokens = (first_token + query_offsets).to(tl.int64)
    q_offsets = (tokens * TOKEN_STRIDE + heads * HEAD_STRIDE)[:, None]
    channels = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    q = tl.load(queries + q_offsets + channels, is_query[:, None] & (channels < HEAD_SIZE), 0.0)
    out_channels = first_channel + tl.arange(0, BLOCK_V)[None, :]
    out_mask = is_query[:, None] & (out_channels < HEAD_SIZE)

    # Between them, the program's queries see the keys from `window_start` to `num_keys`.
    own_keys = context_len + query_offsets
    if key_ends is None:
        last_keys = own_keys
        num_keys = context_len if FOLD else context_len + end_query
    else:
        last_keys = tl.load(key_ends + tokens, is_query, 0) - 1
        num_keys = tl.max(last_keys, 0) + 1
    window_start = first_key_in_window(context_len + first_query, WINDOW) if WINDOW else 0
    # Key tiles begin at multiples of their size, so that they are the same for any chunking.
    first_tile_start = window_start // BLOCK_N * BLOCK_N
    window_partition = partition_of(window_start, BLOCK_N) if WINDOW and DETERMINISTIC else 0
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    kv_head = first_head // (Q_HEADS // KV_HEADS)
    merged_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    merged_sum = tl.zeros((BLOCK_M,), tl.float32)
    merged_acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    # An FP8 cache's accumulator is kept 256 times too large, or a small V scale would underflow float16.
    ACC_SCALE: tl.constexpr = 1.0 if kv_scales is None else 1 / 256
    # A deterministic split takes every `num_splits`th partition. Any other program has one range of keys.
    SPLITS_BY_PARTITION: tl.constexpr = DETERMINISTIC and partials is not None
    if SPLITS_BY_PARTITION:
        first_partition = window_partition + split
        num_partitions = count_partitions(num_keys, BLOCK_N)
        partition_step = num_splits
    else:
        first_partition = 0
        num_partitions = 1
        partition_step = 1
    for partition in range(first_partition, num_partitions, partition_step):
        if SPLITS_BY_PARTITION:
            start = tl.maximum(partition_start(partition, BLOCK_N), first_tile_start)
            end = partition_start(partition + 1, BLOCK_N)
        else:
            split_len = tl.cdiv(num_keys - first_tile_start, num_splits * BLOCK_N) * BLOCK_N
            start = first_tile_start + split * split_len
            end = start + split_len
        num_merged = window_partition
        row_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # It is finite, since a tile may have no visible key.
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
        if SKIPS_MASKS:
            start = (context_len + first_query + 1) // BLOCK_N * BLOCK_N
            for first_key in range(0, start, BLOCK_N):
                key_offsets = tl.arange(0, BLOCK_N)
                keys = first_key + key_offsets
                if BLOCK_N % BLOCK_SIZE == 0:  # Then a key has the same place in its block in every tile.
                    block_ids = tl.load(block_table + first_key // BLOCK_SIZE + key_offsets // BLOCK_SIZE)
                    slots = block_ids * BLOCK_SIZE + key_offsets % BLOCK_SIZE
                else:
                    slots = tl.load(block_table + keys // BLOCK_SIZE) * BLOCK_SIZE + keys % BLOCK_SIZE
                k, v = load_kv(
                    kv_cache, slots, kv_head, out_channels, SLOT_STRIDE, KV_HEADS, HEAD_SIZE, PADDED_HEAD_SIZE
                )
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if tanh_scale != 0:
                    scores = tanh(scores * tanh_scale)
                probs, rescale, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
                acc = tl.dot(probs.to(v.dtype), v, acc * rescale, input_precision="ieee")
        # What such a loop leaves is too short to pipeline.
        for first_key in tl.range(start, tl.minimum(end, num_keys), BLOCK_N, num_stages=1 if SKIPS_MASKS else None):
            # Past the end, reread the last key: unwritten slots may hold NaN, and a zero weight wouldn't hide that.
            keys = first_key + tl.arange(0, BLOCK_N)
            written_keys = tl.minimum(keys, num_keys - 1)
            if FOLD:
                entry_ptrs = block_table + written_keys // (FOLD * BLOCK_SIZE) * 2
                keys_in_block = tl.load(entry_ptrs + 1)
                offsets = tl.minimum(written_keys % (FOLD * BLOCK_SIZE), keys_in_block - 1)
                block_ids = tl.load(entry_ptrs)
                slots = block_ids * BLOCK_SIZE + offsets % BLOCK_SIZE + offsets // BLOCK_SIZE * num_slots
                is_visible = ((keys < num_keys) & (keys % (FOLD * BLOCK_SIZE) < keys_in_block))[None, :]
            else:
                is_visible = keys[None, :] <= last_keys[:, None]
                if SKIPS_FIRST_KEY:
                    is_visible &= keys[None, :] > 0
                if WINDOW:
                    # Before the window, reread its first key: the table may have no entry for an earlier one.
                    written_keys = tl.maximum(written_keys, window_start)
                    is_visible &= keys[None, :] > (own_keys - WINDOW)[:, None]
                block_ids = tl.load(block_table + written_keys // BLOCK_SIZE)
                slots = block_ids * BLOCK_SIZE + written_keys % BLOCK_SIZE
            k, v = load_kv(kv_cache, slots, kv_head, out_channels, SLOT_STRIDE, KV_HEADS, HEAD_SIZE, PADDED_HEAD_SIZE)
            k = k.to(q.dtype)
            v = v.to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if kv_scales is not None:
                k_scale_ptrs = kv_scales + slots.to(tl.int64) * (SLOT_STRIDE // 4) + kv_head
                scores *= tl.load(k_scale_ptrs)[None, :]
            if tanh_scale != 0:
                scores = tanh(scores * tanh_scale)
            scores = tl.where(is_visible, scores, float("-inf"))
            probs, rescale, row_max, row_sum = online_softmax_step(scores, scale, row_max, row_sum)
            if kv_scales is not None:
                probs *= tl.load(k_scale_ptrs + KV_HEADS)[None, :] * (1 / ACC_SCALE)
            acc = tl.dot(probs.to(v.dtype), v, acc * rescale, input_precision="ieee")
            if DETERMINISTIC and partials is None:  # noqa: SIM102
                # At the end of each partition, merge it just as `merge_splits_kernel` would.
                if first_key + BLOCK_N >= tl.minimum(partition_start(num_merged + 1, BLOCK_N), num_keys):
                    merged_max, old_factor, new_factor = merge_factors(merged_max, row_max)
                    merged_acc = merged_acc * old_factor[:, None] + acc * new_factor[:, None]
                    merged_sum = merged_sum * old_factor + row_sum * new_factor
                    num_merged += 1
                    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
                    row_sum = tl.zeros_like(row_sum)
                    acc = tl.zeros_like(acc)

        if partials is not None:
            head_index = (tile * TILE_QUERIES + query_offsets) * Q_HEADS + heads
            partial_index = head_index * 32 + partition if DETERMINISTIC else head_index * num_splits + split
            partial_ptrs = partials + partial_index * (PADDED_HEAD_SIZE + 4)
            tl.store(partial_ptrs[:, None] + out_channels, acc * ACC_SCALE, out_mask)
            # The programs for the head's other channels store the same maximum and sum.
            tl.store(partial_ptrs + PADDED_HEAD_SIZE, row_max, is_query)
            tl.store(partial_ptrs + PADDED_HEAD_SIZE + 1, row_sum, is_query)
        elif not DETERMINISTIC:
            merged_acc = acc
            merged_sum = row_sum

    if partials is None:
        # The sum is 0 if no key was visible.
        result = merged_acc * ACC_SCALE * (1 / tl.maximum(merged_sum, 1e-9))[:, None]
        if gates is not None:
            result = apply_gates(result, gates + q_offsets + out_channels, out_mask)
        tl.store(out + (tokens * Q_HEADS + heads)[:, None] * HEAD_SIZE + out_channels, result, out_mask)
