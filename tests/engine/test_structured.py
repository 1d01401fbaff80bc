"""These tests cover output that follows a grammar."""

import json
import random
import re
from contextlib import closing, contextmanager
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from inlaid import InvalidRequest, SamplingParams
from inlaid.core.prompt import Prompt
from inlaid.core.structured_output import grammar_of
from inlaid.engine.grammar_pool import GrammarPool
from inlaid.runner.launched_step import LaunchedStep
from tests.support.harness import LIKE_REFERENCE, Rig, assert_same, error_against_reference, every_logprob, plain_rig
from tests.support.tiny import picture

SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "dog"]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["kind", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "string", "maxLength": 4}},
}


@pytest.mark.parametrize(("overlap", "has_ended"), [(True, True), (True, False), (False, True)])
def test_guided_and_plain_requests_share_steps_and_survive_preemption(qwen_vl, monkeypatch, overlap, has_ended):
    monkeypatch.setattr(LaunchedStep, "has_ended", has_ended)
    rng, plain, rig = random.Random(0), plain_rig(qwen_vl), Rig(qwen_vl, overlap=overlap, max_num_batched_tokens=17)
    options = [
        {"structured_outputs": {"json": SCHEMA}},
        {},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}, "top_k": 2},
    ]
    jobs = [(qwen_vl.prompt(picture(seed)), every_logprob(90, seed=seed, **options[seed % 3])) for seed in range(6)]
    requests = [rig.add(*job) for job in jobs]
    for _ in range(8):
        for _ in range(rng.randint(2, 6)):
            rig.step()
        rig.scheduler.preempt(list(rig.scheduler.running.values())[-1])
    rig.finish()
    for (prompt, params), request in zip(jobs, requests, strict=True):
        output = rig.output(request)
        assert_same(output, plain.run(prompt, params))
        if params.structured_outputs:
            assert output.outputs[0].finish_reason == "stop"
            jsonschema.validate(json.loads(output.outputs[0].text), SCHEMA)
    assert error_against_reference(qwen_vl, rig.output(requests[0]), jobs[0][0]) < LIKE_REFERENCE  # before the mask


@pytest.mark.parametrize(
    ("regex", "stop", "eos_bias", "finish_reason"),
    [
        ("[a-z]{12}", None, -100, "stop"),
        ("[a-z]{12}![a-z]{400}", "!", -100, "stop"),
        ("[a-z]{12,}", None, 100, "stop"),
        ("[a-z]{400}", None, -100, "length"),
    ],
)
def test_masks_that_come_while_the_next_step_is_launched_change_no_answer(
    llama, monkeypatch, regex, stop, eos_bias, finish_reason
):
    logit_bias = dict.fromkeys(llama.checkpoint.eos_ids, eos_bias)
    settings = {"structured_outputs": {"regex": regex}, "stop": stop, "logit_bias": logit_bias}
    params = every_logprob(20, ignore_eos=False, **settings)
    plain = plain_rig(llama)
    rig = Rig(llama)
    launch = rig.engine.runner.launch
    num_sent_early = 0

    def launch_slowly(step):
        nonlocal num_sent_early
        num_sent_early += sum(grammar.num_unanswered for grammar in rig.engine.grammars._grammars.values())
        rig.engine.grammars.wait_for_results()
        return launch(step)

    monkeypatch.setattr(LaunchedStep, "has_ended", True)
    monkeypatch.setattr(rig.engine.runner, "launch", launch_slowly)
    with closing(rig.engine), closing(plain.engine):
        output = rig.run("A", params)
        assert_same(output, plain.run("A", params))
    assert output.outputs[0].finish_reason == finish_reason
    assert num_sent_early >= len(output.outputs[0].token_ids) - 2 > 0


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{3}-é+"}, r"\d{3}-é+"),
        ({"choice": ['a "b"', "ç\n"]}, 'a "b"|ç\n'),
        ({"grammar": 'start: "x"~2..3'}, "xxx?"),
    ],
)
def test_other_kinds_of_grammar(llama, structure, pattern):
    params = SamplingParams(seed=0, min_tokens=2, max_tokens=200, structured_outputs=structure)
    assert re.fullmatch(pattern, plain_rig(llama).run("Go", params).outputs[0].text)


@contextmanager
def matching(tokenizer, vocab_size, eos_ids, structure):
    """Yield a grammar's matcher, and a function that advances it by a token."""
    with closing(GrammarPool(tokenizer, vocab_size, eos_ids, lambda: None)) as pool:
        matcher = pool.add(0, grammar_of(structure), Prompt(b"", np.zeros(1, np.int32)))

        def accept(token_id=None):
            if token_id is not None:
                pool.accept(0, matcher, token_id)
            pool.wait_for_results()
            pool.collect()

        accept()
        yield matcher, accept


def test_a_grammar_may_spell_a_tag_that_was_added_after_the_vocabulary():
    tokenizer = Tokenizer(
        models.BPE({each: index for index, each in enumerate(pre_tokenizers.ByteLevel.alphabet())}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens(["<tool_call>", AddedToken("<end>", special=True)])
    wrapped, said = SimpleNamespace(backend_tokenizer=tokenizer), []
    with matching(wrapped, 260, [257], {"regex": "<tool_call>a*"}) as (grammar_matcher, accept):
        while not grammar_matcher.is_complete:
            allowed = np.flatnonzero(np.unpackbits(grammar_matcher.mask.view(np.uint8), bitorder="little"))
            said.append(allowed[-1].item())
            accept(said[-1])
    assert not grammar_matcher.error and tokenizer.decode(said, skip_special_tokens=False) == "<tool_call><end>"


def chain(length, wrap):
    links = {f"d{index}": wrap({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 1}}}}


@pytest.mark.parametrize(
    "structure",
    [
        chain(2500, lambda link: {"type": "object", "properties": {"a": link}, "required": ["a"]}),
        chain(7000, lambda link: link),
        chain(5000, lambda link: {"allOf": [link]}),
        chain(5000, lambda link: {"items": link}),
        {"grammar": "start: A0\n" + "".join(f'A{index}: "a" A{index + 1}\n' for index in range(990)) + 'A990: "b"'},
        {"grammar": "start: A0\n" + "".join(f'A{index}: "a" A{index + 1}\n' for index in range(12000)) + 'A12000: "b"'},
        {"grammar": "start: " + "(" * 10**5 + '"a"' + ")" * 10**5},
        {"regex": "a?" * 8000},
    ],
    ids=range(8),
)
def test_a_deep_grammar_is_served_or_refused_and_never_overflows_the_stack(llama, structure):
    try:
        output = plain_rig(llama).run("Go", SamplingParams(max_tokens=3, structured_outputs=structure))
    except InvalidRequest as error:
        assert "structured output" in str(error)
    else:
        assert output.finished


def test_requests_at_different_places_in_one_grammar_keep_their_own_masks(llama):
    """The masks that allow only "A" and only "a" have the same sum, since their ids are 32 apart."""
    [upper, lower] = llama.tokenizer.encode("Aa", add_special_tokens=False)
    assert lower - upper == 32
    params = {"structured_outputs": {"regex": "([0-4]a|[5-9]A){30}"}, "ignore_eos": False}
    jobs = [(llama.prompt("Go"), every_logprob(20, seed=seed, **params)) for seed in range(12)]
    rig, plain = Rig(llama, max_num_seqs=12), plain_rig(llama)
    requests = [rig.add(*job) for job in jobs]
    rig.finish()
    for job, request in zip(jobs, requests, strict=True):
        assert_same(rig.output(request), plain.run(*job))


def test_greedy_takes_the_best_token_that_is_allowed(llama):
    output = plain_rig(llama).run("Go", every_logprob(1, temperature=0, structured_outputs={"regex": "[a-z]"}))
    letters = llama.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    [entries] = output.outputs[0].logprobs
    assert output.outputs[0].token_ids == [letters[np.argmax([entries[each].logprob for each in letters])]]


@pytest.mark.parametrize(
    "structure", [{}, {"json": "{"}, {"json": {"type": 5}}, {"regex": "("}, {"choice": []}, {"regex": "a", "json": {}}]
)
def test_a_bad_grammar_is_refused(llama, structure):
    with pytest.raises(InvalidRequest, match=r"structured.output"):
        plain_rig(llama).run("Go", SamplingParams(structured_outputs=structure))
