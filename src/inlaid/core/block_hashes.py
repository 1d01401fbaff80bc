"""The prefix cache finds a block by its hash, which covers the media in the block as well as the tokens."""

import hashlib
from collections.abc import Sequence

import numpy as np

from inlaid.core.prompt import KEY_BYTES, Media, Modality, Prompt, digest, fingerprint

MAX_BLOCKS_PER_PASS = 128  # This bounds the memory, since hashing takes 160 bytes for each token.

_KEY_DTYPE = f"V{KEY_BYTES}"
# Everything that determines one token's keys and values, apart from the tokens before it.
_TOKEN_IDENTITY = np.dtype(
    [
        ("token_id_or_embed_index", np.int32),
        ("item_key", _KEY_DTYPE),
        ("visible_items", _KEY_DTYPE),
        ("position_shift", np.float32, 3),
    ]
)

TokenIds = Sequence[int] | np.ndarray


def extend_block_hashes(block_hashes: list[bytes], prompt: Prompt, token_ids: TokenIds, block_size: int) -> None:
    """Append to `block_hashes` the hashes that it lacks for the full blocks of `token_ids`, the prompt and its output.

    A hash covers the previous block's hash and, for each token: its id (or its item and its index in that item), its
    positions, and the items that it cross-attends to. Raw embeddings are covered by their own bytes.
    """
    num_tokens = len(token_ids) if prompt.num_cacheable is None else prompt.num_cacheable
    end = num_tokens // block_size * block_size
    stride = MAX_BLOCKS_PER_PASS * block_size
    for start in range(len(block_hashes) * block_size, end, stride):
        parent_hash = block_hashes[-1] if block_hashes else prompt.first_parent_hash
        block_hashes += _hash_blocks(parent_hash, prompt, token_ids, block_size, start, min(start + stride, end))


def hash_partial_block(parent_hash: bytes, prompt: Prompt, token_ids: TokenIds, block_size: int, end: int) -> bytes:
    """Return the hash of a prefix that ends inside a block, at token `end`, given that of its whole blocks."""
    num_tokens = end % block_size
    [prefix_hash] = _hash_blocks(parent_hash, prompt, token_ids, num_tokens, end - num_tokens, end)
    return prefix_hash


def _hash_blocks(
    parent_hash: bytes, prompt: Prompt, token_ids: TokenIds, block_size: int, start: int, end: int
) -> list[bytes]:
    """Return the hashes of the blocks from token `start` to `end`."""
    identities = np.zeros(end - start, _TOKEN_IDENTITY)
    identities["token_id_or_embed_index"] = token_ids[start:end]

    has_open_embeds = False
    for span in prompt.spans_between(start, end):
        if _is_open_ended(span.media):
            has_open_embeds = True
        covered = identities[span.start - start : span.end - start]
        covered["token_id_or_embed_index"] = span.embed_offset + np.arange(span.length)
        covered["item_key"] = np.void(_item_key(span.media))
    for run_start, run_end, visible in prompt.cross_inputs_between(start, end):
        if visible:
            visible_items = digest(*(prompt.cross_inputs[index].media.key for index in visible))
            identities["visible_items"][run_start - start : run_end - start] = np.void(visible_items)
    if prompt.positions is not None:
        identities["position_shift"] = prompt.positions_between(start, end) - np.arange(start, end)[:, None]

    block_hashes = []
    block_contents = identities.view(f"V{block_size * identities.itemsize}").tolist()
    for block_start, content in zip(range(start, end, block_size), block_contents, strict=True):
        hasher = hashlib.sha256(parent_hash + content)
        if has_open_embeds:
            for span in prompt.spans_between(block_start, block_start + block_size):
                if _is_open_ended(span.media):
                    hasher.update(fingerprint(span.media.data[span.embed_slice]))
        parent_hash = hasher.digest()
        block_hashes.append(parent_hash)
    return block_hashes


def _is_open_ended(media: Media) -> bool:
    """Return whether an item is raw embeddings that are hashed a block at a time, with no regard to what follows.

    A picture's can't be, since in some models its tokens see each other in both directions.
    """
    return media.is_raw_embeds and media.modality not in (Modality.IMAGE, Modality.VIDEO)


def _item_key(media: Media) -> bytes:
    """Return the item's key. Raw embeddings have none, so their label, width and perhaps content take its place."""
    if not media.is_raw_embeds:
        return media.key
    description = f"{media.label} {media.data.shape[1]}".encode()
    return digest(description) if _is_open_ended(media) else digest(description, fingerprint(media.data))
