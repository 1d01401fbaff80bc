"""This kernel takes the tokens that a grammar or a token filter forbids out of the scores."""

from __future__ import annotations

import torch
from torch import Tensor

from inlaid.kernels.backend import cdiv, jit, tl, uses_triton

BLOCK = 2048
# No allowed token scores less, so that an end token held back by min_tokens still beats a forbidden token.
MIN_SCORE = torch.finfo(torch.float32).min


def apply_bitmasks(scores: Tensor, pairs: Tensor, bitmasks: Tensor) -> None:
    """Set to -inf each score whose token's bit isn't set in its sample's row of int32 [masks, vocabulary / 32].

    `pairs` is [masked samples, 2]: a row of `scores`, and its row of `bitmasks`.
    """
    vocab_size = scores.shape[1]
    if uses_triton(scores.device):
        grid = (len(pairs), cdiv(vocab_size, BLOCK))
        apply_bitmask_kernel[grid](scores, pairs, bitmasks, vocab_size, bitmasks.stride(0), MIN_SCORE, BLOCK)
        return
    bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=scores.device)
    for index, row in pairs.tolist():
        bits = bitmasks[row].view(torch.uint8)[:, None] & bit_values
        scores[index].clamp_(min=MIN_SCORE).masked_fill_(bits.flatten()[:vocab_size] == 0, -torch.inf)


@jit()
def apply_bitmask_kernel(
    scores: tl.tensor,
    pairs: tl.tensor,
    bitmasks: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    MASK_STRIDE: tl.constexpr,
    MIN_SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    scores += tl.load(pairs + 2 * tl.program_id(0)).to(tl.int64) * VOCAB_SIZE
    bitmasks += tl.load(pairs + 2 * tl.program_id(0) + 1).to(tl.int64) * MASK_STRIDE
    token_ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = token_ids < VOCAB_SIZE
    is_allowed = (tl.load(bitmasks + token_ids // 32, mask, 0) >> (token_ids % 32)) & 1
    x = tl.maximum(tl.load(scores + token_ids, mask), MIN_SCORE)
    tl.store(scores + token_ids, tl.where(is_allowed != 0, x, float("-inf")), mask)
