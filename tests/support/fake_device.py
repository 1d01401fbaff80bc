"""These fakes replace the runner and the KV transports in the simulation."""

import hashlib
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch

from inlaid.core.prompt import Media, Modality
from inlaid.core.prompt_builder import CrossAttentionPlaceholder, PlaceholderRange
from inlaid.core.step import ChunkResult, TokenLogprobs
from inlaid.disagg.producer import Lease
from inlaid.engine.kv_connector import BLOCKS
from tests.support.fake_cache import FakeCrossGroup, FakeStateGroup, as_blocks, cross_block_value, fake_groups

END_TOKEN = 9
NOT_ENCODED = -1  # An item that failed to encode leaves this in place of its embeddings or its blocks' values.


def make_item(name, num_embeds, num_patches):
    """Make an item with no pixels. Its name is an integer, which is kept as its grid."""
    key = hashlib.sha256(repr((name, num_embeds)).encode()).digest()
    return Media(Modality.IMAGE, key, np.zeros(0), (name,), num_embeds, num_patches)


def encoded_embeds(media):
    """Return the fake encoder's output for an item: one integer for each embedding."""
    return [hash((index, 0, media.grid, media.num_embeds)) for index in range(media.num_embeds)]


def raw_embeds(media):
    """Return one integer for each of a caller's embeddings, moved clear of the token ids."""
    embeds = (100 + media.data[:, 0]).tolist()
    if media.modality == Modality.IMAGE:  # Each of an image's tokens may depend on all of them.
        return [hash((index, *embeds)) for index in range(len(embeds))]
    return embeds


def next_token(value, seed):
    """Sample the token that follows a slot's value. One in 40 is the end token."""
    outcome = hash((value, seed)) % 40
    return outcome % 3 if outcome else END_TOKEN


class Truth:
    """A request's truth is what a lone, cold run would cache and generate.

    It is worked out from the prompt's pieces, with no help from `Prompt`.
    """

    def __init__(self, salt, pieces, groups, seed):
        self.seed = seed
        self.first_value = salt[0]
        self.image_runs = []  # Each is the start and end of an image's tokens.
        self._groups = groups
        self._values = []
        self._output_ids = []
        self._position = 0
        self._last_value = salt[0]
        self.visible_items = []
        self._visible_entries = ()

        last_marker_end = None
        for piece in pieces:
            if isinstance(piece, CrossAttentionPlaceholder):
                if last_marker_end != len(self._values):  # Only items with nothing between them are seen together.
                    self.visible_items = []
                self.visible_items.append(piece.media)
                self._visible_entries = tuple(
                    entry for media in self.visible_items for entry in groups[-1].entries(media)
                )
                self._add_text(piece.marker)
                last_marker_end = len(self._values)
            elif isinstance(piece, PlaceholderRange):
                self._add_embeds(piece)
            else:
                self._add_text(piece.tolist())
        self._num_prompt_tokens = len(self._values)

    def values(self, end):
        """Return the values of the first `end` tokens, which may include generated ones."""
        self.tokens(end - self._num_prompt_tokens)
        return self._values[:end]

    def tokens(self, count):
        """Return the first `count` output tokens."""
        while len(self._output_ids) < count:
            token_id = next_token(self._last_value, self.seed)
            self._output_ids.append(token_id)
            self._add_text([token_id])
        return self._output_ids[: max(count, 0)]

    def state_blocks(self):
        """Return what a hand-off carries, [blocks, block size]."""
        pages = [page for group in self._groups for page in group.exported(self, self._num_prompt_tokens)]
        return np.concatenate([np.zeros((0, self._groups[0].block_size), np.int64), *pages])

    def _add_text(self, token_ids):
        for token_id in token_ids:
            self._add_token(token_id, self._position)
            self._position += 1

    def _add_embeds(self, piece):
        media = piece.media
        embeds = raw_embeds(media) if media.is_raw_embeds else encoded_embeds(media)[piece.embed_range.start :]
        if media.modality == Modality.IMAGE:
            self.image_runs.append((len(self._values), len(self._values) + len(embeds)))
        for index, embed in enumerate(embeds):
            relative_position = index if piece.positions is None else piece.positions[index, 0]
            self._add_token(embed, self._position + relative_position)
        self._position += len(embeds) if piece.positions is None else piece.advance

    def _add_token(self, content, position):
        self._last_value = hash((self._last_value, content, int(position), self._visible_entries))
        self._values.append(self._last_value)


class FakeRunner:
    """The fake runner computes from what it reads, as a device would, and notes the requests that this `misled`."""

    def __init__(self, capacity, open_requests, should_fail):
        self._capacity = capacity
        self._open_requests = open_requests
        self._should_fail = should_fail
        self.groups = fake_groups(capacity.layout)

        # The KV connector reads these.
        self.device = torch.device("cpu")
        self.model = SimpleNamespace(embed_width=1)
        by_block = torch.zeros((1, capacity.num_blocks, capacity.block_size), dtype=torch.int64)
        self.kv_cache = SimpleNamespace(by_block=by_block)
        self.encoder_runner = SimpleNamespace(embeds=torch.zeros(0, 1))

        self.memory = by_block[0].numpy()  # [blocks, block size]
        self.encoder_cache = {}
        self.failed_media = {}
        self.misled = set()
        self._histories = {}  # Each request's output ids, by request slot.

    def launch(self, step):
        """Run a whole step at once, and check that it keeps within every budget."""
        assert sum(chunk.end - chunk.start for chunk in step.chunks) <= self._capacity.max_num_batched_tokens
        num_patches = sum(media.num_patches for media in step.items_to_encode)
        assert len(step.items_to_encode) < 2 or num_patches <= self._capacity.max_encoder_patches
        assert len(step.adapters) <= self._capacity.max_loras, "a step has too many adapters"
        assert {chunk.prompt.adapter_key for chunk in step.chunks} <= {b"", *(held.key for held in step.adapters)}
        assert {item.adapter_key for item in step.items_to_encode} <= {b"", *(held.media_key for held in step.adapters)}
        for key in step.evicted_keys:
            del self.encoder_cache[key]
        for media in step.items_to_encode:
            self._encode(media, step.item_blocks.get(media.key))
        assert sum(map(len, self.encoder_cache.values())) <= self._capacity.encoder_cache_tokens

        # As in the real runner, the inputs are read before new requests take over their request slots.
        inputs = [self._inputs(chunk) for chunk in step.chunks]
        for new_request in step.new_requests:
            self._histories[new_request.request_slot] = list(new_request.output_ids)
        have_begun_well = [self._begin(chunk) for chunk in step.chunks]
        writers = {}  # By block, the chunk that has written to it.
        results = []
        for chunk, contents, has_begun_well in zip(step.chunks, inputs, have_begun_well, strict=True):
            result = self._run(chunk, contents, has_begun_well, writers)
            if result is not None:
                results.append(result)
        # A device runs the chunks side by side, so none may spoil what an earlier one read.
        for chunk in step.chunks:
            if not self._has_read_truth(chunk, self._true_end(chunk)):
                self.misled.add(chunk.request_id)
            for group, table in zip(self.groups, chunk.tables, strict=True):
                if isinstance(group, FakeStateGroup):
                    assert all(writers.get(block, chunk) is chunk for block in as_blocks(table.source).tolist())
        has_drafts = any(chunk.draft_ids for chunk in step.chunks)
        return SimpleNamespace(
            failed_media=self.failed_media,
            encoding_ids=(),
            awaits_masks=False,
            has_drafts=has_drafts,
            results=results,
            chunk_results=None,
        )

    def results(self, launched):
        return launched.results

    def _true_end(self, chunk):
        """Return where the chunk's first wrong draft is, or else its end."""
        first_draft = chunk.end - len(chunk.draft_ids)
        if not chunk.draft_ids:
            return chunk.end
        true_ids = self._open_requests[chunk.request_id].truth.tokens(chunk.end - len(chunk.prompt))
        pairs = zip(chunk.draft_ids, true_ids[-len(chunk.draft_ids) :], strict=True)
        return first_draft + [*(draft_id == true_id for draft_id, true_id in pairs), False].index(False)

    def _encode(self, media, cross_blocks):
        assert not media.transfer_handle or isinstance(media.data, torch.Tensor), "its rows weren't fetched"
        has_failed = self._should_fail()
        if has_failed:
            self.failed_media[media.key] = "injected"
        if cross_blocks is not None:
            for index, block in enumerate(cross_blocks):
                self.memory[block] = NOT_ENCODED if has_failed else cross_block_value(media, index)
        elif not has_failed:
            assert media.key not in self.encoder_cache
            self.encoder_cache[media.key] = encoded_embeds(media)

    def _inputs(self, chunk):
        """Return the content of each of the chunk's tokens: its id, or its embedding."""
        contents = list(chunk.token_ids or self._histories[chunk.request_slot][-1:]) + list(chunk.draft_ids)
        for span in chunk.prompt.spans_between(chunk.start, chunk.end):
            media = span.media
            if media.is_raw_embeds:
                embeds = raw_embeds(media)
            elif media.key in self.failed_media:
                embeds = [NOT_ENCODED] * media.num_embeds
            else:
                embeds = self.encoder_cache[media.key]
            contents[span.start - chunk.start : span.end - chunk.start] = embeds[span.embed_slice]
        return contents

    def _begin(self, chunk):
        truth = self._open_requests[chunk.request_id].truth
        pairs = zip(self.groups, chunk.tables, strict=True)
        outcomes = [group.begin(self.memory, chunk, table, truth) for group, table in pairs]
        return all(outcomes)

    def _has_read_truth(self, chunk, end):
        truth = self._open_requests[chunk.request_id].truth
        pairs = zip(self.groups, chunk.tables, strict=True)
        return all(group.has_read_truth(self.memory, chunk, table, truth, end) for group, table in pairs)

    def _run(self, chunk, contents, has_begun_well, writers):
        """Write the chunk's values to the KV cache, compare them with the truth, and return its result, if any."""
        state = self._open_requests[chunk.request_id]
        assert chunk.start >= len(chunk.prompt) or not state.request.kv_transfer.remote_prefill, (
            "a decode worker has no media"
        )
        positions = chunk.prompt.positions_between(chunk.start, chunk.end)[:, 0].astype(int).tolist()
        visible = [()] * len(positions)
        if isinstance(self.groups[-1], FakeCrossGroup):
            visible = self.groups[-1].visible_entries(self.memory, chunk, chunk.tables[-1])

        # The values go on from the truth only if all that the chunk read was true.
        value = state.truth.values(chunk.start)[-1] if chunk.start else state.truth.first_value
        if not (has_begun_well and self._has_read_truth(chunk, chunk.start)):
            value = NOT_ENCODED
        values = []
        for token in zip(contents, positions, visible, strict=True):
            value = hash((value, *token))
            values.append(value)
        for group, table in zip(self.groups, chunk.tables, strict=True):
            for block in group.write(self.memory, chunk, table, values):
                assert writers.setdefault(block, chunk) is chunk, "two chunks write to one block"

        history = [] if chunk.sampling.pooling else self._histories[chunk.request_slot]
        true_end = self._true_end(chunk)
        first_draft = chunk.end - len(chunk.draft_ids)
        is_right = values[: true_end - chunk.start] == state.truth.values(true_end)[chunk.start :]
        if not is_right or (chunk.samples and history != state.truth.tokens(first_draft - len(chunk.prompt))):
            self.misled.add(chunk.request_id)
        sampled_values = values[first_draft - chunk.start - 1 : true_end - chunk.start] if chunk.samples else []
        if chunk.pooled:  # The fake runner's vectors are their positions.
            return ChunkResult(chunk.request_id, (), (), (), pooled=list(chunk.pooled), pooled_end=chunk.end)
        token_ids = [next_token(value, chunk.sampling.seed) for value in sampled_values]
        history += token_ids
        prompt_scores = [TokenLogprobs([], [], rank=position) for position in chunk.scored]
        if not (token_ids or prompt_scores):
            return None
        return ChunkResult(chunk.request_id, token_ids, (), prompt_scores, num_drafts=len(chunk.draft_ids))


@dataclass
class Transfer:
    """A transfer has been started, and does all its work at the moment when it ends."""

    work: object
    on_end: object
    blocks: list = field(default_factory=list)  # The blocks that it holds references to.


class FakeKVConsumer:
    """The fake consumer's transfers end in any order, some steps later, and may fail."""

    FAILURE = "The producer has gone."

    def __init__(self):
        self.transfers = []
        self.remote_blocks = {}  # What other workers hold for this one, by transfer handle.

    def watch_loads(self, kv_connector):
        """Wrap the connector's `load`, so that each transfer records the blocks that it fills."""
        load = kv_connector.load

        def watched(request, missing):
            load(request, missing)
            self.transfers[-1].blocks = [*missing.values()]

        kv_connector.load = watched

    def advance(self, rng, failure_rate):
        """End some of the transfers, at random."""
        ending = [transfer for transfer in self.transfers if rng.random() < 0.3]
        for transfer in ending:
            self.transfers.remove(transfer)
            transfer.work()
            transfer.on_end(self.FAILURE if rng.random() < failure_rate else None)

    def start(self, work, on_end):
        self.transfers.append(Transfer(work, on_end))

    def read(self, transfer_handle, name, indices, unit, meanwhile=None):
        if name == BLOCKS:
            payload = torch.tensor(self.remote_blocks[transfer_handle][indices])
        else:
            payload = torch.zeros(len(indices), 1)
        yield slice(0, len(indices)), payload[None]

    def release(self, transfer_handle):
        del self.remote_blocks[transfer_handle]


class FakeKVProducer:
    """The fake producer's leases end at random."""

    def __init__(self):
        self.leases = {}  # By transfer handle.
        self._expected_blocks = {}

    def request_ids(self):
        return [lease.request_id for lease in self.leases.values()]

    def expect(self, transfer_handle, blocks):
        """Note the values that a lease's blocks must hold for as long as it lasts."""
        self._expected_blocks[transfer_handle] = blocks

    def expected(self):
        """Return each open lease with the values that its blocks must hold."""
        return [(lease, self._expected_blocks[transfer_handle]) for transfer_handle, lease in self.leases.items()]

    def advance(self, rng):
        """End some of the leases, at random."""
        ending = [lease for lease in self.leases.values() if rng.random() < 0.1]
        for lease in ending:
            self.end(lease)

    def lend(self, request_id, stores, on_end):
        lease = Lease(request_id, stores, 0, on_end)
        transfer_handle = str(request_id).encode()
        self.leases[transfer_handle] = lease
        return lease, transfer_handle

    def end(self, lease):
        if self.leases.pop(str(lease.request_id).encode(), None):
            on_end = lease.on_end
            lease.on_end = None
            on_end(lease)
