"""Full attention inside each segment of a packed batch: an encoder's images, tiles or windows."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import await_inputs, is_hopper, jit, next_power_of_2, tl, to_device, uses_triton
from inlaid.kernels.tiles import QUERY_TILE, base2_scale, cut_into_tiles, keys_per_block, load_channels, softmax_step

# For Triton, [tiles, 4] of (first query, the queries' end, first key, the keys' end).
# For PyTorch, the rows of the queries and of the keys, [segments, length], for the segments of each shape.
OPTIONS = {"num_stages": 3}
SegmentPlan = Tensor | list[tuple[Tensor, Tensor]]


def plan_segments(lengths: np.ndarray, device: torch.device, keys: np.ndarray | None = None) -> SegmentPlan:
    """Plan, once for all layers, for segments that lie end to end. Each sees itself, or its (start, end) in `keys`."""
    ends = np.cumsum(lengths)
    starts = ends - lengths
    seen = np.stack((starts, ends), 1) if keys is None else keys
    if uses_triton(device):
        owner, offset = cut_into_tiles(lengths)
        return to_device(np.column_stack((starts[owner] + offset, ends[owner], seen[owner])).astype(np.int32), device)
    shapes, plan = np.column_stack((lengths, np.diff(seen))), []
    for shape in np.unique(shapes[lengths > 0], axis=0):
        members = (shapes == shape).all(1)
        queries = to_device(starts[members, None] + np.arange(shape[0]), device)
        plan.append((queries, queries if keys is None else to_device(seen[members, :1] + np.arange(shape[1]), device)))
    return plan


def segment_attention(qkv: Tensor, plan: SegmentPlan) -> Tensor:
    """Contiguous [rows, 3 * heads, head_size] to [rows, heads * head_size]."""
    num_rows, num_heads, head_size = qkv.shape[0], qkv.shape[1] // 3, qkv.shape[2]
    if isinstance(plan, list) and len(plan) == 1 and plan[0][0] is plan[0][1]:
        return _attend(*qkv.unflatten(0, plan[0][0].shape).split([num_heads, 2 * num_heads], 2))
    out = qkv.new_empty(num_rows, num_heads * head_size)
    if isinstance(plan, list):
        for queries, keys in plan:
            out[queries.flatten()] = _attend(qkv[queries, :num_heads], qkv[keys, num_heads:])
        return out
    # A head of 80 channels runs as 64 + 16, not padded to 128.
    main = max(16, 1 << (head_size.bit_length() - 1))
    tail = max(16, next_power_of_2(head_size - main)) if head_size > main else 0
    segment_attention_kernel[(plan.shape[0], num_heads)](
        qkv, out, plan, base2_scale(head_size), num_heads, head_size, main, tail, QUERY_TILE, keys_per_block(qkv),
        **OPTIONS, launch_pdl=is_hopper(qkv.device),
    )  # fmt: skip
    return out


def _attend(queries: Tensor, keys_and_values: Tensor) -> Tensor:
    keys, values = keys_and_values.transpose(1, 2).chunk(2, 1)
    attended = F.scaled_dot_product_attention(queries.transpose(1, 2), keys, values)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


@jit()
def segment_attention_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    scale: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    tile, head = tl.program_id(0), tl.program_id(1)
    await_inputs()
    rows = (tl.load(tiles + 4 * tile) + tl.arange(0, BLOCK_QUERIES)).to(tl.int64)[:, None]
    live = rows < tl.load(tiles + 4 * tile + 1)
    start, end = tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)
    qkv += head * HEAD_SIZE
    out += head * HEAD_SIZE

    main = tl.arange(0, MAIN)[None, :]
    q = tl.load(qkv + rows * 3 * WIDTH + main, live & (main < HEAD_SIZE), 0.0)
    weighted = tl.zeros((BLOCK_QUERIES, MAIN), tl.float32)
    if TAIL > 0:
        tail = MAIN + tl.arange(0, TAIL)[None, :]
        q_tail = tl.load(qkv + rows * 3 * WIDTH + tail, live & (tail < HEAD_SIZE), 0.0)
        weighted_tail = tl.zeros((BLOCK_QUERIES, TAIL), tl.float32)
    peak = tl.full((BLOCK_QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)

    whole_end = end - (end - start) % BLOCK_KEYS
    for is_last in tl.static_range(2):  # whole blocks need no mask
        for first_key in tl.range(
            whole_end if is_last else start,
            end if is_last else whole_end,
            BLOCK_KEYS,
            num_stages=1 if is_last else None,
        ):
            keys = first_key + tl.arange(0, BLOCK_KEYS)
            cells = qkv + (tl.minimum(keys, end - 1) if is_last else keys).to(tl.int64)[:, None] * 3 * WIDTH + WIDTH
            scores = tl.dot(q, tl.trans(load_channels(cells, 0, MAIN, HEAD_SIZE)), input_precision="ieee")
            if TAIL > 0:
                k_tail = load_channels(cells, MAIN, TAIL, HEAD_SIZE)
                scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
            v = load_channels(cells + WIDTH, 0, MAIN, HEAD_SIZE)
            if is_last:
                scores = tl.where(keys[None, :] < end, scores, float("-inf"))
            weights, decay, peak, total = softmax_step(scores, scale, peak, total)
            weights = weights.to(v.dtype)
            weighted = tl.dot(weights, v, weighted * decay, input_precision="ieee")
            if TAIL > 0:
                v_tail = load_channels(cells + WIDTH, MAIN, TAIL, HEAD_SIZE)
                weighted_tail = tl.dot(weights, v_tail, weighted_tail * decay, input_precision="ieee")

    tl.store(out + rows * WIDTH + main, weighted / total[:, None], live & (main < HEAD_SIZE))
    if TAIL > 0:
        tl.store(out + rows * WIDTH + tail, weighted_tail / total[:, None], live & (tail < HEAD_SIZE))
