"""The KV cache manager gives the scheduler one interface to all of a model's cache groups."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from inlaid.core.block_hashes import extend_block_hashes
from inlaid.core.cache_spec import AttentionSpec, CrossAttentionSpec, RecurrentSpec
from inlaid.core.cache_tables import CacheTable
from inlaid.core.capacity import Capacity
from inlaid.core.request import Request
from inlaid.scheduler.block_pool import BlockPool
from inlaid.scheduler.encoder_cache import EncoderCacheManager
from inlaid.scheduler.groups.base import GroupManager, GroupPlan, SharedCaches, Start
from inlaid.scheduler.groups.cross import CrossManager
from inlaid.scheduler.groups.paged import PagedManager
from inlaid.scheduler.groups.recurrent import RecurrentManager
from inlaid.scheduler.prefix_index import PrefixIndex

MANAGERS: dict[type, type[GroupManager]] = {
    AttentionSpec: PagedManager,
    RecurrentSpec: RecurrentManager,
    CrossAttentionSpec: CrossManager,  # Its blocks are freed last, and so evicted last: they cost the most to make.
}
MIN_SHARED_PAGES = 2  # A prefix that another request had gets a snapshot if that would save this many pages' work.


class Admission(NamedTuple):
    """This is what a waiting request would start from, and what that would take."""

    start: Start
    plans: list[GroupPlan]
    num_blocks: int  # how many fewer blocks would be free


@dataclass
class StepRecord:
    """This records what a step's requests took from the prefix cache and gave to it, by request id."""

    starts: dict[int, int] = field(default_factory=dict)  # These requests were admitted, at these tokens.
    snapshot_hashes: dict[int, list[bytes]] = field(default_factory=dict)


class KVCacheManager:
    """A hit is the longest prefix that every group has. Blocks are allocated only while a step is being planned."""

    def __init__(self, capacity: Capacity, encoder_cache: EncoderCacheManager, *, enable_prefix_caching: bool) -> None:
        layout = capacity.layout
        self.pool = BlockPool(capacity.num_blocks)
        self.step_record = StepRecord()  # It is of the step being planned, and then of the last one.
        self._enable_prefix_caching = enable_prefix_caching
        self._is_deterministic = capacity.is_deterministic
        self._block_size = layout.block_size
        self._bidirectional = layout.bidirectional
        self._prefixes = PrefixIndex(layout.block_size, capacity.num_blocks)
        caches = SharedCaches(layout.block_size, self.pool, self._prefixes, encoder_cache)
        self._groups = [MANAGERS[type(group.spec)](group, index, caches) for index, group in enumerate(layout.groups)]
        self._state_groups = [group for group in self._groups if isinstance(group, RecurrentManager)]
        self._other_groups = [group for group in self._groups if not isinstance(group, RecurrentManager)]

    def longest_hit(self, request: Request) -> int:
        """Return how many of a request's first tokens it needn't compute."""
        # Only a state's group can propose a hit that ends inside a page, so those go first.
        return self._common_hit(request, [*self._state_groups, *self._other_groups])

    def may_hit(self, request: Request, min_tokens: int) -> bool:
        """Return False if a quick look shows that the request's hit is shorter than `min_tokens`."""
        return all(group.may_hit(request, min_tokens) for group in self._groups)

    def awaits_snapshot(self, request: Request) -> bool:
        """Return whether the step being planned takes a snapshot that a waiting request could start from."""
        if not (self._state_groups and self.step_record.snapshot_hashes and self._may_reuse(request)):
            return False
        hashes = [self._prefixes.hash_of(request, position) for position in self._snapshot_points(request)]
        return any(group.is_taking(prefix_hash) for group in self._state_groups for prefix_hash in hashes)

    def plan_admission(self, request: Request, num_external_tokens: int, max_chunk_tokens: int) -> Admission:
        """Look a waiting request up in the prefix cache. Nothing is changed."""
        position = num_external_tokens or self.longest_hit(request)
        start = Start(position, min(request.num_tokens, position + max_chunk_tokens), bool(num_external_tokens))
        plans = [group.plan(request, start) for group in self._groups]
        # A cached block that nothing refers to counts as free, so taking it uses up a free block too.
        num_blocks = sum(plan.num_new_blocks + self.pool.count_unreferenced(plan.cached_blocks) for plan in plans)
        return Admission(start, plans, num_blocks)

    def admit(self, request: Request, admission: Admission) -> dict[int, int]:
        """Give a request its blocks, and return those that must be loaded, by their index in `export`."""
        start, plans, _ = admission
        if self._state_groups and not start.is_loaded:
            request.snapshot_points = [point for point in self._snapshot_points(request) if point > start.position]
        for plan in plans:
            self.pool.add_refs(plan.cached_blocks)
        for group, plan in zip(self._groups, plans, strict=True):
            group.allocate(request, start, plan)
        self.step_record.starts[request.id] = start.position
        request.num_reserved_tokens = 0
        if not start.is_loaded:
            request.num_computed_tokens = start.position
            request.num_committed_pages = start.position // self._block_size
            return {}
        request.num_committed_pages = 0
        cached = {block for plan in plans for block in plan.cached_blocks}
        return {index: block for index, block in enumerate(self.export(request, start.position)) if block not in cached}

    def grow(self, request: Request, max_end: int) -> bool:
        """Give a request the blocks for a chunk up to token `max_end`, or return False if too few are free."""
        if not all(group.grow(request, max_end) for group in self._groups):
            return False
        request.num_reserved_tokens = max_end + -max_end % self._block_size
        return True

    def reserve_drafts(self, request: Request, num_drafts: int) -> bool:
        """Let a decoding request's next chunk end in drafts, or return False if too few blocks are free."""
        if not self.grow(request, request.num_tokens + num_drafts):
            return False
        if not all(group.reserve_drafts(request, num_drafts) for group in self._groups):
            for group in self._groups:
                group.roll_back(request, request.num_computed_tokens)
            return False
        request.num_draft_tokens = num_drafts
        return True

    def settle_drafts(self, request: Request) -> None:
        """Take back the last chunk's drafts, except those that have become the request's tokens."""
        if request.num_draft_tokens:
            first_draft = request.num_computed_tokens - request.num_draft_tokens
            request.num_computed_tokens = max(first_draft, len(request.token_ids) - 1)
            request.num_draft_tokens = 0
            for group in self._groups:
                group.roll_back(request, request.num_computed_tokens)

    def unsplittable_around(self, request: Request, position: int) -> range:
        """Return the tokens round `position` that no chunk may end among. The range is empty if one may end there."""
        if self._bidirectional and position < request.num_prompt_tokens:
            span = request.prompt.span_at(position)
            if span and span.start < position and span.media.modality in self._bidirectional:
                return range(span.start, span.end)
        return range(position, position)

    def prepare_chunk(self, request: Request, end: int, max_end: int) -> int:
        """Return where a request's chunk ends: at `end` if it can, and past that, up to `max_end`, only if it must."""
        if unsplittable := self.unsplittable_around(request, end):
            must_cross = unsplittable.start <= request.num_computed_tokens
            end = unsplittable.stop if must_cross and unsplittable.stop <= max_end else unsplittable.start
        for group in self._groups:
            if end > request.num_computed_tokens:
                end = group.prepare_chunk(request, end)
        return end

    def advance(self, request: Request, end: int) -> list[CacheTable]:
        """Return the tables for a request's chunk up to token `end`, and advance the request as if it had run."""
        start = request.num_computed_tokens
        request.num_computed_tokens = end
        # These come before `table`, which lets go of the pages that the chunk pushes out of a window.
        self._commit(request)
        while request.snapshot_points and request.snapshot_points[0] <= end:
            self._plan_snapshot(request, request.snapshot_points.pop(0))
        return [group.table(request, start, end) for group in self._groups]

    def begin_step(self) -> None:
        self.step_record = StepRecord()

    def end_step(self) -> None:
        for group in self._groups:
            group.end_step()

    def export(self, request: Request, num_tokens: int) -> list[int]:
        """Return the blocks that a request needs to go on after `num_tokens`, in an order that all workers agree on."""
        return [block for group in self._groups for block in group.export(request, num_tokens)]

    def finish_loading(self, request: Request, num_tokens: int) -> None:
        """Let a request run, once the blocks of its first `num_tokens` tokens have been loaded."""
        request.num_computed_tokens = num_tokens
        for group in self._groups:
            group.finish_loading(request)
        self._commit(request)

    def free(self, request: Request) -> None:
        """Release a request's blocks, leaving in the prefix cache all that it has computed."""
        self.settle_drafts(request)
        self._commit(request)
        position = request.num_computed_tokens
        if self._state_groups and self._enable_prefix_caching and not request.kv_transfer.remote_prefill:
            prefix_hash = self._prefixes.hash_of(request, position)
            if prefix_hash and all(group.keep_state(request, prefix_hash) for group in self._state_groups):
                self._commit_prefix(request, position, prefix_hash)
        for kind in MANAGERS.values():
            for group in self._groups:
                if type(group) is kind:
                    group.free(request)
        request.num_computed_tokens = 0
        request.snapshot_points = []

    def held_blocks(self, request: Request) -> list[int]:
        return [block for group in self._groups for block in group.held_blocks(request)]

    def held_items(self, request: Request) -> set[bytes]:
        """Return the keys of the items that a running request keeps in blocks."""
        return {key for group in self._groups for key in group.held_items(request)}

    def unencoded_items(self, request: Request) -> set[bytes]:
        """Return those of `held_items` that have yet to be encoded."""
        return {key for group in self._groups for key in group.unencoded_items(request)}

    def forget(self, content_hashes: Iterable[bytes]) -> None:
        """Remove from the prefix cache what any group keeps under these hashes of prefixes, or keys of items."""
        for content_hash in content_hashes:
            for group in self._groups:
                group.forget(content_hash)

    def _may_reuse(self, request: Request) -> bool:
        needs_prompt_logprobs = request.num_scored_tokens < request.num_prompt_tokens - 1
        return self._enable_prefix_caching and not needs_prompt_logprobs

    def _common_hit(self, request: Request, groups: list[GroupManager]) -> int:
        """Return the longest hit that all of `groups` have. Shortening it for one may make it a miss for another."""
        if not self._may_reuse(request):
            return 0
        length = request.num_tokens - 1  # The last token always runs, for its logits.
        if request.sampling.pooling:  # The cache has keys and values, but no final states.
            length = min(length, request.num_pooled_tokens)
        hits: dict[GroupManager, int] = {}
        while length:
            proposed = length
            for group in groups:
                if hits.get(group) != length:  # A group would accept its own answer, after looking up every page again.
                    length = group.longest_hit(request, length)
                    hits[group] = length
            if self._is_deterministic:  # On a CPU, part of a span would be summed in another order than all of it.
                length = self.unsplittable_around(request, length).start
            if length == proposed:
                break
        return length

    def _snapshot_points(self, request: Request) -> list[int]:
        """Return where a waiting request should take snapshots, in order."""
        if not self._enable_prefix_caching:
            return []
        # Where keys and values are cached with no snapshot, two requests have parted ways, and a third may too.
        num_shared_tokens = self._common_hit(request, self._other_groups) if self._other_groups else 0
        points = set(request.reuse_points)
        min_saving = MIN_SHARED_PAGES * self._block_size
        if num_shared_tokens >= min_saving + max((point for point in points if point <= num_shared_tokens), default=0):
            points.add(num_shared_tokens)
        return sorted(points)

    def _plan_snapshot(self, request: Request, position: int) -> None:
        prefix_hash = self._prefixes.hash_of(request, position)
        if prefix_hash is None:
            return
        self.step_record.snapshot_hashes.setdefault(request.id, []).append(prefix_hash)
        if all(group.plan_snapshot(request, position, prefix_hash) for group in self._state_groups):
            self._commit_prefix(request, position, prefix_hash)

    def _commit_prefix(self, request: Request, position: int, prefix_hash: bytes) -> None:
        self._prefixes.add(request, position)
        for group in self._groups:
            group.commit_prefix(request, position, prefix_hash)

    def _commit(self, request: Request) -> None:
        """Add to the prefix cache the request's full pages whose token ids the host knows.

        A later chunk of the same step may use them, because each layer writes all its tokens' keys and values before
        any token attends.
        """
        num_full_pages = min(request.num_computed_tokens, len(request.token_ids)) // self._block_size
        if self._enable_prefix_caching and num_full_pages > request.num_committed_pages:
            extend_block_hashes(request.block_hashes, request.prompt, request.token_ids, self._block_size)
            for group in self._groups:
                group.commit(request, request.num_committed_pages, min(num_full_pages, len(request.block_hashes)))
            request.num_committed_pages = num_full_pages
