"""Whisper matches transformers, and transcribes recordings of any length."""

import asyncio
import shutil
from contextlib import aclosing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from inlaid import LLM, AsyncLLM, Audio, InvalidRequest, SamplingParams
from inlaid.cli import app
from inlaid.config import EngineConfig
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.whisper.tokens import WhisperTokens
from inlaid.tools.verify.checks import verify
from inlaid.tools.verify.reference_inputs import reference_inputs
from inlaid.tools.verify.samples import melody
from tests.support.audio import read_audio
from tests.support.harness import (
    LIKE_REFERENCE,
    SAME,
    SMALL,
    Rig,
    assert_same,
    count_encodings,
    every_logprob,
    plain_rig,
    shared,
    small_llm,
    table,
    wait_until_idle,
)
from tests.support.tiny import edit_json, reference_logprobs

REAL = "openai/whisper-tiny"
SPEECH = ("jfk.flac", "198-209-0000.hq.ogg", "3436-172162-0000.ogg")
TEXT = "<|en|><|transcribe|>Some words"


def prompt_of(samples, **fields):
    return {"prompt": TEXT, "multi_modal_data": {"audio": (samples, 16000)}, **fields}


def error(whisper, output, samples):
    inputs = reference_inputs(whisper.checkpoint, TEXT, sounds=[samples])
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    return np.abs(table(output) - reference_logprobs(whisper.model, inputs, output.outputs[0].token_ids)).max()


@pytest.mark.slow_except("torch")
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_logprobs_match_transformers(whisper, kernels, request):
    if kernels == "triton":
        request.getfixturevalue("interpreted")
    sounds = [melody(0, 3), melody(1, 0.7), np.float32([0.5])]
    with small_llm(whisper) as llm:
        outputs = llm.generate([prompt_of(each) for each in sounds], every_logprob(4))
    for samples, output in zip(sounds, outputs, strict=True):
        assert error(whisper, output, samples) < LIKE_REFERENCE
    assert error(whisper, outputs[0], np.concatenate((sounds[0][:32000], melody(2, 1)))) > 50 * LIKE_REFERENCE


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verify_passes(whisper, dtype):
    checks = verify(str(whisper.folder), EngineConfig(**SMALL | {"dtype": dtype}), with_reference=True, announce=print)
    assert [(check.modality, check.passed) for check in checks] == [("audio", True)] * 8


def test_crowded_chunked_and_preempted_requests_are_the_same(whisper):
    jobs = [(prompt_of(melody(index % 3)), every_logprob(60, seed=index)) for index in range(6)]
    rig, plain = Rig(whisper, kv_cache_tokens=400, max_num_batched_tokens=5), plain_rig(whisper)
    requests = [rig.add(*job) for job in jobs]
    rig.finish()
    assert rig.scheduler.num_preemptions
    for request, job in zip(requests, jobs, strict=True):
        assert_same(rig.output(request), plain.run(*job))


def test_a_long_recording_is_heard_to_its_last_second(whisper):
    samples = melody(0, 20)
    with small_llm(whisper, kv_cache_tokens=8192) as llm:
        calls = count_encodings(llm._engine_client.engine.runner.model)
        [first] = llm.transcribe(samples)
        assert sum(map(len, calls)) == len(first.segments) >= 7  # detecting the language encodes nothing more
        [second] = llm.transcribe(np.concatenate((samples[:-16000], melody(1, 1))))
        with pytest.raises(InvalidRequest, match=r"longer than 3 seconds.*use transcribe"):
            llm.generate(prompt_of(samples))
    assert (first.segments[0].start, first.segments[-1].end, first.duration) == (0, 20, 20)
    assert all(earlier.end == later.start for earlier, later in pairwise(first.segments))
    assert first.segments[-1].token_ids != second.segments[-1].token_ids
    for earlier, again in zip(first.segments[:5], second.segments[:5], strict=True):
        # On a GPU, a probability's last bits depend on the batch.
        scores = {name: pytest.approx(getattr(earlier, name), abs=SAME) for name in ("avg_logprob", "no_speech_prob")}
        assert again == replace(earlier, **scores)


def test_bad_requests_fail_alone(whisper, llama):
    good = melody(0, 1)
    with small_llm(whisper, max_audio_seconds=10) as llm:
        results = llm.transcribe([b"junk", good, melody(0, 11)], return_exceptions=True)
        assert "not audio" in str(results[0]) and "max_audio_seconds" in str(results[2])
        assert results[1] == llm.transcribe((good, 16000))[0]
        for options, cause in [
            ({"language": "Klingon"}, "doesn't know the language"),
            ({"task": "sing"}, "task must be"),
            ({"prompt": "long " * 20}, "prompt has 100 tokens"),
            ({"temperature": -1}, "temperature"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                llm.transcribe(good, **options)
        with pytest.raises(InvalidRequest, match="exactly one audio"):
            llm.generate("No sound")
        wait_until_idle(llm)
    with small_llm(llama) as llm, pytest.raises(InvalidRequest, match="isn't a speech recogniser"):
        llm.transcribe(good)


def test_a_stream_joins_up_and_closing_it_frees_its_windows(whisper):
    async def main(llm):
        deltas = [each async for each in llm.transcribe(melody(0, 7), language="German", deltas=True)]
        [*_, whole] = [each async for each in llm.transcribe(melody(0, 7), language="de-AT")]
        assert "".join(each.text for each in deltas) == whole.text and len(deltas) == 3 and whole.language == "de"
        async with aclosing(llm.transcribe(melody(1, 600))) as stream:
            await anext(stream)
        while llm._engine_client._listeners:
            await asyncio.sleep(0.01)
        assert llm._num_requests < 40

    with small_llm(whisper, AsyncLLM) as llm:
        asyncio.run(main(llm))


@pytest.fixture(scope="module")
def real():
    with LLM(REAL, dtype="float32", kv_cache_tokens=32768) as llm:
        yield llm


@pytest.mark.slow_except("a melody")
@pytest.mark.hub
@pytest.mark.parametrize("name", [*SPEECH, "a melody"])
def test_real_greedy_tokens_equal_transformers(real, name):
    source = shared(f"media/{name}") if name in SPEECH else melody(0, 5)
    samples, model = read_audio(source), transformers.WhisperForConditionalGeneration.from_pretrained(REAL)
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000, return_tensors="pt").input_features
    [expected] = model.generate(features, return_dict_in_generate=True, max_new_tokens=100).sequences.tolist()
    params = SamplingParams(temperature=0, max_tokens=100, logprobs=5)
    [output] = real.generate({"parts": [Audio(source), expected[:4]]}, params)
    assert output.outputs[0].token_ids == expected[4:]
    with torch.no_grad():
        rows = model(features, decoder_input_ids=torch.tensor([expected[:-1]])).logits[0, 3:].log_softmax(1)
    for row, entries in zip(rows, output.outputs[0].logprobs, strict=True):
        assert [entry.logprob for entry in entries.values()] == pytest.approx(
            row[list(entries)].tolist(), abs=LIKE_REFERENCE
        )
    if name in SPEECH:
        [heard] = real.transcribe(source)
        assert heard.language == "en" and heard.segments[0].token_ids == expected[4:-1]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("timestamps", [False, True])
def test_real_speech_past_30_seconds(real, timestamps):
    jfk, *others = (read_audio(shared(f"media/{name}")) for name in SPEECH)
    [heard] = real.transcribe(np.concatenate((jfk, *others, jfk, *others, jfk)), timestamps=timestamps)
    print(*heard.segments, sep="\n")
    assert heard.text.lower().count("fellow americans") == 3 and heard.text.lower().endswith("your country.")
    assert heard.segments[-1].end == pytest.approx(heard.duration, abs=1)


@pytest.mark.slow
@pytest.mark.hub
def test_real_speech_after_a_pause_or_a_quiet_opening(real):
    jfk = read_audio(shared("media/jfk.flac"))
    [heard] = real.transcribe(np.concatenate((jfk[:40000], np.zeros(160000), jfk[40000:])), timestamps=True)
    assert "fellow Americans" in heard.text and "for your country" in heard.text
    assert real.transcribe(np.concatenate((np.zeros(31 * 16000), jfk)))[0].language == "en"


@pytest.mark.hub
def test_ask_transcribes():
    done = CliRunner().invoke(app, ["ask", str(shared("media/jfk.flac")), "--model", REAL])
    assert done.exit_code == 0 and "my fellow Americans" in done.stdout


def test_a_fine_tunes_language_and_added_words_count(whisper, tmp_path):
    shutil.copytree(whisper.folder, tmp_path, dirs_exist_ok=True)
    tokenizer, languages = whisper.checkpoint.load_tokenizer(), WhisperTokens(whisper.checkpoint).languages
    first_stamp, code = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1, [*languages][-1]
    last_stamp = first_stamp + whisper.checkpoint.config.max_source_positions
    tokenizer.add_tokens([*(f"<|{number}|>" for number in range(len(tokenizer), last_stamp + 1)), "Inlaid"])
    tokenizer.save_pretrained(tmp_path)
    word = tokenizer.convert_tokens_to_ids("Inlaid")
    for saved in ({"forced_decoder_ids": [[1, languages[code]]]}, {"forced_decoder_ids": None, "language": code}):
        edit_json(tmp_path / "generation_config.json", **saved)
        assert (tokens := WhisperTokens(Checkpoint(tmp_path))).default_language == code
    assert tokens.phrases([first_stamp, word, first_stamp + 5])[0] == [(0, 0.1, [word])]
    assert tokens.text([word, last_stamp]) == "Inlaid"
    assert WhisperTokens(whisper.checkpoint).default_language == ""
