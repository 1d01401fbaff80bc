"""A grammar's process compiles that one grammar, and computes the masks of the requests that use it.

The time and memory that a grammar takes can't be told from its text, and a call into llguidance can't be interrupted.
A process can be measured and killed, so each grammar gets one. They are forked from a template process that holds the
vocabulary and has not imported torch, which makes starting one cheap. `grammar_pool.py` is the engine's side.
"""

import contextlib
import json
import os
import re
import resource
import socket
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask, fill_next_token_bitmask_par

from inlaid.host.machine import NUM_CORES
from inlaid.ipc.forks import limit_memory, serve_forks, set_limit
from inlaid.ipc.processes import socket_to_parent

STACK_BYTES = 2**27  # llguidance recurses along a chain of references
MIN_PARALLEL_MASKS = 8
MAX_MASK_THREADS = 8
MAX_FORCED_TOKENS = 128


class TemplateSettings(msgspec.Struct):
    """The template's first message describes the vocabulary. The reply says why it can't be used, or is empty."""

    tokenizer_json: str
    vocab_size: int
    eos_ids: list[int]
    max_bytes: int


class MaskRequest(msgspec.Struct):
    """The engine asks for some matchers' next masks. An id that is new starts at the beginning of the grammar."""

    new_tokens: dict[int, list[int]]  # by matcher id
    finished_ids: list[int]
    # These matchers speculate. Each also wants the tokens that are forced next, and a mask after each of its drafts.
    drafts: dict[int, list[int]] = {}


class MaskReply(msgspec.Struct):
    """The first three lists have an entry for each matcher of the `MaskRequest`, in order."""

    errors: list[str]
    is_complete: list[bool]
    mask_indices: list[int]  # into `masks`
    masks: list[bytes]  # Each is int32 [vocabulary / 32], with a bit set for each token that is allowed.
    forced_ids: dict[int, list[int]] = {}  # These two are by matcher id, for those that speculate.
    draft_masks: dict[int, list[bytes]] = {}


def _run_template(sock: socket.socket) -> None:
    """Fork a grammar's process for each socket that the engine sends."""
    connection = Connection(os.dup(sock.fileno()))
    settings = msgspec.msgpack.decode(connection.recv_bytes(), type=TemplateSettings)
    try:
        vocabulary = LLTokenizer(
            _with_plain_tags(settings.tokenizer_json), n_vocab=settings.vocab_size, eos_token=settings.eos_ids or None
        )
    except ValueError as error:
        connection.send_bytes(str(error).encode())
        return
    connection.send_bytes(b"")
    connection.close()
    serve_forks(sock, partial(_serve_grammar, vocabulary, settings.vocab_size, settings.max_bytes))


def _serve_grammar(vocabulary: LLTokenizer, vocab_size: int, max_bytes: int, connection: Connection) -> None:
    set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    limit_memory(max_bytes)
    grammar = connection.recv_bytes().decode()
    try:
        grammar = _with_ebnf_as_lark(grammar)
    except Exception as error:  # The converter raises plain `Exception`s.
        connection.send_bytes(f"its EBNF can't be read: {error}".encode(errors="replace"))
        connection.poll(None)  # The engine would take an exit for a lack of memory, so this waits to be killed.
        return
    compiled = LLMatcher(vocabulary, grammar, log_level=0)
    compiled.compute_bitmask()  # much of the compiling is lazy
    connection.send_bytes(compiled.get_error().encode())

    matchers: dict[int, LLMatcher] = {}
    executor = None
    buffer = allocate_token_bitmask(1, vocab_size)  # New memory in each step would cost more than the masks do.
    while True:
        request = msgspec.msgpack.decode(connection.recv_bytes(), type=MaskRequest)
        for matcher_id in request.finished_ids:
            matchers.pop(matcher_id, None)
        for matcher_id, token_ids in request.new_tokens.items():
            if matcher_id not in matchers:
                matchers[matcher_id] = compiled.deep_copy()
            for token_id in token_ids:
                matchers[matcher_id].consume_token(token_id)
        batch = [matchers[matcher_id] for matcher_id in request.new_tokens]
        is_complete = [matcher.is_stopped() for matcher in batch]
        if executor is None and len(batch) >= MIN_PARALLEL_MASKS:
            executor = LLExecutor(min(MAX_MASK_THREADS, NUM_CORES))
        if len(buffer) < len(batch):
            buffer = allocate_token_bitmask(len(batch), vocab_size)
        masks = _fill_masks(batch, buffer[: len(batch)], executor)
        errors = [matcher.get_error().partition("\n")[0] for matcher in batch]
        reply = MaskReply(errors, is_complete, *_distinct_masks(masks))
        for matcher_id, draft_ids in request.drafts.items():
            reply.forced_ids[matcher_id] = matchers[matcher_id].compute_ff_tokens()[:MAX_FORCED_TOKENS]
            reply.draft_masks[matcher_id] = _masks_after_drafts(matchers[matcher_id], draft_ids, vocab_size)
        connection.send_bytes(msgspec.msgpack.encode(reply))


def _with_ebnf_as_lark(grammar: str) -> str:
    """Convert each `ebnf_grammar` in a list of llguidance's grammars, which has no such kind itself."""
    if not (grammar.startswith("{") and '{"ebnf_grammar":' in grammar):
        return grammar
    description = json.loads(grammar)
    for entry in description["grammars"]:
        if "ebnf_grammar" in entry:
            entry["lark_grammar"] = gbnf_to_lark(entry.pop("ebnf_grammar"))
    return json.dumps(description)


def _masks_after_drafts(matcher: LLMatcher, draft_ids: list[int], vocab_size: int) -> list[bytes]:
    """Return the mask after each draft, for as long as the grammar allows the drafts and goes on."""
    if not draft_ids:
        return []
    probe = matcher.deep_copy()  # Not every grammar can be rolled back.
    masks = []
    for draft_id in draft_ids:
        if not probe.consume_token(draft_id) or probe.is_stopped():
            break
        mask = _fill_masks([probe], allocate_token_bitmask(1, vocab_size), None)
        if probe.is_error():
            break
        masks.append(mask.tobytes())
    return masks


def _fill_masks(matchers: list[LLMatcher], masks: np.ndarray, executor: Any) -> np.ndarray:
    if len(matchers) >= MIN_PARALLEL_MASKS:
        fill_next_token_bitmask_par(executor, [(matcher, index) for index, matcher in enumerate(matchers)], masks)
    else:
        for index, matcher in enumerate(matchers):
            fill_next_token_bitmask(matcher, masks, index)
    return masks


def _distinct_masks(masks: np.ndarray) -> tuple[list[int], list[bytes]]:
    """Return each mask's index in a list that has few repeats, and that list.

    Requests at the same kind of place, such as inside a string, have equal masks. Moving a mask to the device takes
    longer than computing it, so it goes only once.
    """
    distinct: list[bytes] = []
    indices = []
    index_by_sum: dict[int, int] = {}  # A sum takes a tenth of a hash's time.
    for mask, total in zip(masks, masks.sum(1, dtype=np.int32).tolist(), strict=True):
        content = mask.tobytes()
        if total not in index_by_sum or distinct[index_by_sum[total]] != content:
            index_by_sum[total] = len(distinct)
            distinct.append(content)
        indices.append(index_by_sum[total])
    return indices, distinct


def _with_plain_tags(tokenizer_json: str) -> str:
    """Move added tokens such as <tool_call> into the ordinary vocabulary.

    llguidance takes every added token for a special one, and then refuses a grammar that spells it.
    """
    description = json.loads(tokenizer_json)
    added = description["added_tokens"]
    vocabulary = description["model"]["vocab"]
    tags = [token for token in added if not token["special"] and re.fullmatch("<[!-~]+>", token["content"])]
    if not tags or not isinstance(vocabulary, dict):
        return tokenizer_json
    vocabulary |= {token["content"]: token["id"] for token in added}  # so that every id stays as it is
    return json.dumps(description | {"added_tokens": [token for token in added if token not in tags]})


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):
        _run_template(socket_to_parent())
