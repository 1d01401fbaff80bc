"""Ways to run the engine in tests, and to compare what it gives."""

import threading
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import VOCAB_SIZE

import inlaid
from inlaid import LLM, SamplingParams
from inlaid.collector import Collector
from inlaid.config import EngineConfig
from inlaid.engine import Engine
from inlaid.inputs.intake import Intake
from inlaid.inputs.requests import RequestFactory
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.registry import find_family

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PHOTOS = Path(inlaid.__file__).parent / "photos"
SMALL = {"dtype": "float32", "kv_cache_tokens": 2048, "max_num_seqs": 8, "block_size": 4, "max_encoder_patches": 2048}
SAME = 1e-4  # between two runs of the engine, in float32
LIKE_REFERENCE = 1e-3


def shared(name):
    """Third-party files that may lie beside the checkout."""
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return path


def small_llm(family, kind=LLM, **options):
    return kind(getattr(family, "folder", family), **SMALL | options)


def every_logprob(max_tokens=6, **fields):
    """Sampled, since a random model's greedy output soon repeats one token."""
    defaults = {"temperature": 1, "seed": 0, "ignore_eos": True, "logprobs": VOCAB_SIZE}
    return SamplingParams(max_tokens=max_tokens, **defaults | fields)


def table(output):
    """[tokens, vocabulary], from an output that has every log-probability."""
    return np.array(
        [[entries[token].logprob for token in range(len(entries))] for entries in output.outputs[0].logprobs]
    )


def assert_same(output, expected):
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    np.testing.assert_allclose(table(output), table(expected), rtol=0, atol=SAME)


def assert_idle(engine):
    """Every page, row and media row is accounted for."""
    scheduler, store, capacity = engine.scheduler, engine.runner.store, engine.capacity
    assert not engine.has_work and not scheduler.running and not scheduler.waiting
    assert scheduler.pages.num_free == capacity.num_pages
    assert sorted(scheduler._free_rows) == list(range(capacity.max_num_seqs))
    assert list(scheduler.media._rows_of.keys() ^ store.places.keys()) == []
    assert sorted(np.concatenate([store._free, *store.places.values()])) == list(range(capacity.num_media_rows))
    assert scheduler.media.num_free_rows == len(store._free)


def wait_until_idle(llm):
    """Lets the engine deal with what has been sent and with the step in flight. Nothing may be running then."""
    done, engine = threading.Event(), llm._thread.engine
    llm._thread._inbox.put(lambda: (engine.step(), done.set()))
    assert done.wait(60)
    assert_idle(engine)


_checkpoint = cache(Checkpoint)


class Rig:
    """The real engine, stepped by the test, so that what happens in which step is exact."""

    def __init__(self, family, *, overlap=True, **options):
        config = EngineConfig(**SMALL | {"encoder_cache_tokens": 1024} | options)
        checkpoint = _checkpoint(family.folder)
        processor = find_family(checkpoint).processor_class(checkpoint)
        self.engine = Engine(checkpoint, processor, config)
        self.engine.overlap = overlap
        self.scheduler, self.model = self.engine.scheduler, self.engine.runner.model
        self.intake = Intake(checkpoint, processor, self.engine.capacity, None)
        self._factory = RequestFactory(checkpoint.generation_defaults, VOCAB_SIZE, self.engine.capacity)
        self._ids, self._collectors = count(), {}

    def set_step_tokens(self, num_tokens):
        self.scheduler.capacity = replace(self.scheduler.capacity, max_step_tokens=num_tokens)

    def add(self, prompt, params):
        built = self.intake.from_chat(prompt) if isinstance(prompt, list) else self.intake.from_prompt(prompt)
        [request] = self._factory.make(built, params, [next(self._ids)], 0)
        self._collectors[request.id] = Collector("", [request], str)
        self.engine.add(request)
        return request

    def step(self):
        self._deliver(self.engine.step())

    def abort(self, request):
        self._deliver(self.engine.abort(request.id))

    def finish(self):
        for _ in range(5000):
            if not self.engine.has_work:
                return assert_idle(self.engine)
            self.step()
        raise AssertionError("the engine is wedged")

    def output(self, request):
        return self._collectors[request.id].take()

    def run(self, prompt, params):
        request = self.add(prompt, params)
        self.finish()
        return self.output(request)

    def _deliver(self, updates):
        for update in updates:
            self._collectors[update.request_id].inbox.append(update)


def plain_rig(family):
    """Cold, unchunked and eager: what every other way of running must equal."""
    return Rig(family, overlap=False, enable_prefix_caching=False, enforce_eager=True)


def count_encodings(model):
    """Returns a list that gains the items of each encoder call."""
    calls, encode = [], model.encode

    def counting(items):
        calls.append([item.num_patches for item in items])
        return encode(items)

    model.encode = counting
    return calls
