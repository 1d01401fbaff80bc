"""A grammar compiles once, within limits of time and memory, and whatever it does delays only its own request."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from inlaid import EngineError, InvalidRequest, SamplingParams
from inlaid.engine import grammar_pool, grammar_process
from tests.support.harness import Rig, assert_same, every_logprob, plain_rig, small_llm, wait_until_idle
from tests.support.serving import wait_until

LETTERS = {"regex": "[a-z]{12}"}
QUADRATIC_REGEX = "x" + "a?" * 20_000 + "b"


def nested_terminals(count):
    """Return a small Lark grammar for which one mask takes seconds."""
    lines = ["start: T0"]
    for index in range(count):
        body = f"T{index + 1}"
        for _ in range(12):
            body = f'({body} "a" | "b")*'
        lines.append(f"T{index}: {body}")
    return "\n".join([*lines, f'T{count}: "c"'])


def guided(structure, max_tokens=20):
    return SamplingParams(max_tokens=max_tokens, seed=0, structured_outputs=structure)


def processes(engine):
    """Return the grammars' processes, as psutil has them."""
    return [process._fork.process for process in engine.grammars._template.running.copy()]


@pytest.fixture
def llm(llama):
    with small_llm(llama) as llm:
        yield llm


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])  # A recurrent state can't take in the last token twice.
def test_a_late_mask_delays_only_its_request_and_changes_no_answer(families, name, overlap):
    late_params = every_logprob(12, structured_outputs=LETTERS, frequency_penalty=1.5)
    other_params = [
        every_logprob(40, repetition_penalty=1.5),
        every_logprob(40, structured_outputs={"regex": r"\d{40}"}),
    ]
    rig, plain = Rig(families(name), overlap=overlap), plain_rig(families(name))
    with closing(rig.engine), closing(plain.engine):
        late = rig.add("Late", late_params)
        rig.step()
        [stopped] = processes(rig.engine)
        others = [rig.add("Other", params) for params in other_params]
        for _ in range(3):
            rig.step()
        rig.engine.grammars.wait_for_results()
        stopped.suspend()
        rig.engine.grammars.mask_wait_seconds = 0.2
        for _ in range(20):
            rig._record(rig.engine.step())
        assert late.grammar_matcher.is_slow and late.num_output_tokens <= 5
        assert others[0].num_output_tokens >= 22 and others[1].num_output_tokens > 10
        stopped.resume()
        rig.finish()
        assert_same(rig.output(late), plain.run("Late", late_params))
        for request, params in zip(others, other_params, strict=True):
            assert_same(rig.output(request), plain.run("Other", params))


def test_a_grammar_compiles_once_for_all_its_requests_but_not_across_salts(llm):
    engine = llm._engine_client.engine
    for _ in range(2):
        llm.generate(["A", "B"], SamplingParams(n=5, max_tokens=20, structured_outputs=LETTERS))
    assert len(processes(engine)) == 1
    llm.generate({"prompt": "A", "cache_salt": "another"}, guided(LETTERS))
    assert len(processes(engine)) == 2


def test_the_token_that_completes_a_grammar_stops_it_even_at_max_tokens(llm):
    outputs = llm.generate(["A", "A"], [guided({"regex": "[a-z]{3}"}, max_tokens) for max_tokens in (2, 3)])
    assert [(len(output.outputs[0].text), output.outputs[0].finish_reason) for output in outputs] == [
        (2, "length"),
        (3, "stop"),
    ]


@pytest.mark.parametrize(
    "structure",
    [{"regex": QUADRATIC_REGEX}, {"json": {"type": "string", "pattern": f"^{QUADRATIC_REGEX}$"}}],
    ids=range(2),
)
def test_grammars_that_need_too_much_memory_are_refused_beside_a_sound_one(llama, monkeypatch, structure):
    monkeypatch.setattr(grammar_pool, "MAX_GRAMMAR_BYTES", 2**26)
    prompts = [{"prompt": "A", "cache_salt": str(index)} for index in range(4)]
    with small_llm(llama) as llm:
        *errors, sound = llm.generate(prompts, [guided(structure)] * 3 + [guided(LETTERS)], return_exceptions=True)
    assert all(isinstance(error, InvalidRequest) and "too much memory" in str(error) for error in errors)
    assert sound.outputs[0].finish_reason == "stop"


def test_a_grammar_that_takes_too_long_is_refused(llm, monkeypatch):
    for name in ("MAX_COMPILE_SECONDS", "MAX_MASK_SECONDS"):
        monkeypatch.setattr(grammar_process, name, 0.3)
    with pytest.raises(InvalidRequest, match="takes more than"):
        llm.generate("A", guided({"grammar": nested_terminals(990)}))
    wait_until(lambda: not processes(llm._engine_client.engine))
    wait_until_idle(llm)


def test_others_go_on_while_a_grammar_works_and_its_process_ends_with_its_request(llm):
    engine = llm._engine_client.engine
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(llm.generate, "A", guided({"grammar": nested_terminals(990)}))
        wait_until(lambda: processes(engine))
        [process] = processes(engine)
        process.suspend()  # So it stays at work, and reaches no limit.
        outputs = llm.generate(["A", "B"], [guided(LETTERS), SamplingParams(max_tokens=3, ignore_eos=True)])
        assert [output.outputs[0].finish_reason for output in outputs] == ["stop", "length"] and not slow.done()
        llm._engine_client.abort([0])
        assert slow.result()[0].outputs[0].finish_reason == "abort"
    wait_until(lambda: not process.is_running())


def test_a_failure_on_a_grammars_thread_is_logged_and_fails_only_its_request(llm, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(grammar_process.GrammarProcess, "_receive", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            llm.generate("A", guided(LETTERS))
    assert caplog.records[-1].exc_info[0] is ZeroDivisionError
    assert llm.generate("A", guided(LETTERS))[0].outputs[0].finish_reason == "stop"


def test_killed_processes_are_replaced_and_none_outlives_the_engine(llm, monkeypatch):
    monkeypatch.setenv("INLAID_LOG_LEVEL", "info")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    engine = llm._engine_client.engine
    expected = llm.generate("A", guided(LETTERS))[0].outputs[0].text
    [first] = processes(engine)
    template = first.parent()
    assert template.num_threads() == 1  # It would otherwise be unsafe to fork.
    os.kill(template.pid, signal.SIGKILL)
    wait_until(lambda: not engine.grammars._grammars)  # The engine learns of it a moment after the process has gone.
    assert llm.generate("A", guided(LETTERS))[0].outputs[0].text == expected
    [second] = processes(engine)
    children = [second, second.parent()]
    llm.close()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
