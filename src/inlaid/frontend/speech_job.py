"""A speech job makes the requests for one recording's windows, and turns their answers into segments."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import numpy as np

from inlaid.core.report import Report, warn
from inlaid.errors import InvalidRequest, brief, check_boolean
from inlaid.frontend.reply_memory import ReplyMemory
from inlaid.frontend.speech_checks import (
    MIN_LANGUAGE_CHANGE_SAMPLES,
    clear_language,
    compression_ratio,
    differ_in_language,
    is_silent,
    loops,
    may_mix_languages,
    next_language,
    without_opening_silence,
)
from inlaid.frontend.words import group_into_words
from inlaid.host.waiting import wait_unless_cancelled
from inlaid.inputs.data import InputContext
from inlaid.inputs.decoder_pool import DECODERS
from inlaid.inputs.media.audio_windows import Window
from inlaid.models.mel import HOP, SAMPLE_RATE
from inlaid.models.speech import Instruction, Phrase, Probe, SpeechRecognizer, SpeechRequest, Verdict
from inlaid.outputs import CompletionOutput, RequestOutput, Segment, Word
from inlaid.parts import Audio
from inlaid.sampling_params import SamplingParams

MIN_SPLIT_SAMPLES = 8 * SAMPLE_RATE
MIN_REST_SAMPLES = SAMPLE_RATE // 2
AUDIBLE_SHARE = 0.05  # Sound counts as audible above this share of the speech's power.
MIN_CONFIDENT_LOGPROB = -1.0  # This is OpenAI's threshold.
MIN_PLAUSIBLE_LOGPROB = -2.0
RETRY_TEMPERATURES = (0.4, 0.8)
MAX_OPENING_TOKENS = 8  # An alignment request has at most this many before the transcript.
ALIGNMENT_SCRATCH_BYTES = 96  # Finding the tokens' times takes this much for each token and frame.

NO_SPEECH_WARNING = "Some of the recording seems to be silence, music or noise, and has been given no text."
LOOP_WARNING = "Some of the text repeats itself even after a retry, and may not be what was said."
CUT_WARNING = "Some of the text was cut short, because the model ran out of positions."


class Submit(Protocol):
    """This submits a prompt for one answer. Cancelling the future frees the request."""

    def __call__(
        self, prompt: Mapping[str, Any], params: SamplingParams, on_alignment: Callable[[Any], None] | None = None
    ) -> Future[RequestOutput]: ...


class SpeechOptions(NamedTuple):
    """Speech options hold the keyword arguments of `transcribe`."""

    language: str | None
    task: str
    prompt: str | None
    timestamps: bool
    temperature: float
    seed: int | None
    cache_salt: str | None
    word_timestamps: bool = False


class SubmittedWindow(NamedTuple):
    """A submitted window has been probed, and its transcript is on its way."""

    window: Window
    probe: Probe
    instruction: Instruction
    future: Future[RequestOutput] | None  # This is None if the window surely holds no speech.
    language_after: str = ""  # This is set if the speech that follows is known to be in another language.


class _Attempt(NamedTuple):
    """An attempt is one transcript of a window."""

    token_ids: list[int]
    text: str
    is_cut: bool
    loops: bool
    confidence: float  # This is the mean log-probability of its text and its end.
    avg_logprob: float
    temperature: float


class SpeechJob:
    """A job holds the options, the warnings and the unfinished requests of one recording. Its methods block."""

    def __init__(
        self, recognizer: SpeechRecognizer, options: SpeechOptions, submit: Submit, context: InputContext
    ) -> None:
        if options.task not in recognizer.tasks:
            tasks = " or ".join(recognizer.tasks)
            raise InvalidRequest(f"task must be {tasks} for this model, not {brief(options.task)}.")
        if not isinstance(options.prompt, str | None):
            raise InvalidRequest(f"prompt must be a string, not {type(options.prompt).__name__}.")
        check_boolean("timestamps", options.timestamps)
        check_boolean("word_timestamps", options.word_timestamps)
        if options.word_timestamps and not recognizer.alignment_bytes:
            raise InvalidRequest(
                "This model has no word timestamps: its generation_config.json has no alignment_heads that fit it."
            )
        self.fixed_language = recognizer.default_language  # This is empty if the language is to be detected.
        if options.language is not None:
            self.fixed_language = recognizer.language_code(options.language)
        self.report = Report()
        self._recognizer = recognizer
        self._options = options
        self._is_timed = options.timestamps or options.word_timestamps  # Timestamps anchor the first and last words.
        self._submit = submit
        self._context = context
        self._prompt = recognizer.context(options.prompt or "")
        self._sampling = SamplingParams(temperature=options.temperature, seed=options.seed)
        self._unfinished: set[Future[RequestOutput]] = set()
        self._last_word_end = 0.0

    def submit_probe(self, window: Window) -> Future[RequestOutput]:
        """Submit a window's probe. The window's KV stays in the cache, so its transcript needn't encode it again."""
        return self._submit_request(self._recognizer.probe_request(Audio(window.samples)))

    def read_probe(self, window: Window, future: Future[RequestOutput]) -> Probe:
        try:
            probe = self._recognizer.read_probe(self._wait_for_answer(future))
        finally:
            del future  # Its error's traceback holds this frame.
        return probe._replace(verdict=Verdict.NO_SPEECH) if is_silent(window) else probe

    def submit_window(
        self, window: Window, probe: Probe, earlier_language: str, *, timed: bool = False
    ) -> SubmittedWindow:
        """Ask for a window's text, in the language of the speech before it unless the probe says otherwise."""
        language = self.fixed_language or next_language(earlier_language, window, probe)
        instruction = Instruction(language, self._options.task, timed=timed or self._is_timed)
        future = None
        if probe.verdict is not Verdict.NO_SPEECH:
            future = self._submit_transcript(window, instruction, self._sampling.temperature, self._sampling.seed)
        return SubmittedWindow(window, probe, instruction, future)

    def segments(self, submitted: SubmittedWindow) -> Iterator[Segment]:
        """Yield the segments of a submitted window, and submit again any part that went wrong or was left out."""
        if parts := self._split_by_language(submitted):
            for part in parts:
                yield from self.segments(part)
            return

        window, probe, instruction, future, language_after = submitted
        attempt = None if future is None else self._read_attempt(future, self._sampling.temperature)
        if attempt is None or _is_invented(attempt, probe):
            self._warn(NO_SPEECH_WARNING)
            return

        num_samples = len(window.samples)
        if (attempt.is_cut or attempt.loops) and num_samples >= MIN_SPLIT_SAMPLES:
            # Some languages take more tokens for a window than the decoder has positions. And unlike a higher
            # temperature, splitting ends a loop without losing what really was said again and again.
            halves = window.split_between(num_samples // 3, 2 * num_samples // 3)
            for half in [self._probe_and_submit(half, instruction.language) for half in halves]:
                yield from self.segments(half)
            return
        if attempt.loops:
            attempt = self._retry(window, instruction) or attempt
        if attempt.loops:
            self._warn(LOOP_WARNING)
        if attempt.is_cut:
            self._warn(CUT_WARNING)

        # A phrase's times count from the window's start. `unsaid_start` is that of a phrase with no words yet.
        phrases, unsaid_start = self._recognizer.phrases(attempt.token_ids)
        if not self._is_timed and phrases:
            end = phrases[-1].end if instruction.timed else None
            phrases = [Phrase(0, end, [token_id for phrase in phrases for token_id in phrase.token_ids])]
        if not instruction.timed:
            unsaid_start = None
        segments = self._to_segments(submitted, attempt, phrases)
        yield from segments

        # The model leaves a phrase that a window's end may have cut for the next, and may give up at a long pause.
        covered_seconds = unsaid_start or (segments[-1].end - window.start if segments else 0)
        covered, rest = window.split(max(0, round(covered_seconds * SAMPLE_RATE)))
        is_long_enough = min(len(covered.samples), len(rest.samples)) >= MIN_REST_SAMPLES
        if is_long_enough and (unsaid_start or rest.loudest() > AUDIBLE_SHARE * covered.loudest()):
            yield from self.segments(self._probe_and_submit(rest, instruction.language, language_after))

    def cancel(self) -> None:
        for future in self._unfinished:
            future.cancel()

    def _split_by_language(self, submitted: SubmittedWindow) -> list[SubmittedWindow]:
        """If the language changes at a window's best pause, submit its two parts in its place, and return them.

        Given one language, a model skips or translates what is said in the other.
        """
        window, probe, instruction, future, _ = submitted
        num_samples = len(window.samples)
        if self.fixed_language or future is None or num_samples < MIN_SPLIT_SAMPLES or not may_mix_languages(probe):
            return []
        parts = window.split_between(MIN_LANGUAGE_CHANGE_SAMPLES, num_samples - MIN_LANGUAGE_CHANGE_SAMPLES)
        probing = [(part, self.submit_probe(part)) for part in map(without_opening_silence, parts)]
        probed = [(part, self.read_probe(part, part_future)) for part, part_future in probing]
        if not differ_in_language(probed[0][1], probed[1][1]):
            return []
        future.cancel()
        self._unfinished.remove(future)
        # The pause may come a phrase after the change. Timestamps show if the model then skips that phrase.
        first, second = (
            self.submit_window(part, part_probe, clear_language(part_probe) or instruction.language, timed=True)
            for part, part_probe in probed
        )
        return [first._replace(language_after=second.instruction.language), second]

    def _retry(self, window: Window, instruction: Instruction) -> _Attempt | None:
        """Sample a window again at rising temperatures, and return the first attempt that can be trusted."""
        for number, min_temperature in enumerate(RETRY_TEMPERATURES, 1):
            temperature = max(min_temperature, self._sampling.temperature or 0)
            seed = ((self._sampling.seed or 0) + number) % 2**64  # A greedy transcription stays reproducible.
            attempt = self._read_attempt(self._submit_transcript(window, instruction, temperature, seed), temperature)
            if not (attempt.loops or attempt.is_cut) and attempt.confidence >= MIN_CONFIDENT_LOGPROB:
                return attempt
        return None

    def _to_segments(self, submitted: SubmittedWindow, attempt: _Attempt, phrases: list[Phrase]) -> list[Segment]:
        window = submitted.window
        token_times: Iterator[tuple[float, float]] = iter(())
        if self._options.word_timestamps and phrases:
            token_times = iter(self._align(submitted, attempt.token_ids))
        ratio = compression_ratio(attempt.text)
        segments = []
        end = window.start
        for number, phrase in enumerate(phrases, 1):
            start = min(max(window.start + phrase.start, end), window.end)
            end = window.end if phrase.end is None else min(max(window.start + phrase.end, start), window.end)
            words: tuple[Word, ...] = ()
            if times := list(islice(token_times, len(phrase.token_ids))):
                words = tuple(group_into_words(phrase.token_ids, times, self._recognizer.text))
            segment = Segment(
                start=round(start, 3),
                end=round(end, 3),
                text=self._recognizer.text(phrase.token_ids),
                token_ids=phrase.token_ids,
                finish_reason="length" if attempt.is_cut and number == len(phrases) else "stop",
                avg_logprob=attempt.avg_logprob,
                no_speech_prob=submitted.probe.no_speech_prob,
                compression_ratio=ratio,
                temperature=attempt.temperature,
                seek=window.offset // HOP,
                language=submitted.instruction.language,
                words=words,
            )
            segments.append(segment)
        return segments

    def _align(self, submitted: SubmittedWindow, token_ids: list[int]) -> list[tuple[float, float]]:
        """Return the start and end in the recording of each token of text in a window's transcript."""
        window, _, instruction, *_ = submitted
        request = self._recognizer.alignment_request(Audio(window.samples), instruction, token_ids)
        parts: list[np.ndarray] = []
        memory = ReplyMemory(self._context.budget)
        try:
            memory.add(kept=(MAX_OPENING_TOKENS + len(token_ids)) * self._recognizer.alignment_bytes)
            self._wait_for_answer(self._submit_request(request, parts.append))

            def find_times(_: object) -> list[tuple[float, float]]:
                alignment = np.concatenate(parts)
                return self._recognizer.token_times(alignment, token_ids, len(window.samples))

            num_bytes = sum(part.nbytes + ALIGNMENT_SCRATCH_BYTES * part[:, 0].size for part in parts)
            times = DECODERS.run(self._context, "Timing the words", num_bytes, 0, find_times)
        finally:
            parts.clear()
            memory.release()

        # The part of a window that is submitted again may begin before the last word's end.
        earliest = min(max(window.start, self._last_word_end), window.end)
        in_recording = (np.array(times) + window.start).clip(earliest, window.end).tolist()
        self._last_word_end = in_recording[-1][1]
        return in_recording

    def _probe_and_submit(self, window: Window, earlier_language: str, later_language: str = "") -> SubmittedWindow:
        window = without_opening_silence(window)
        probe = self.read_probe(window, self.submit_probe(window))
        if later_language and clear_language(probe) != earlier_language:
            # A phrase that was skipped between two languages is in the second, whatever third it may sound like.
            return self.submit_window(window, probe._replace(language_probs={later_language: 1.0}), later_language)
        return self.submit_window(window, probe, earlier_language)

    def _submit_transcript(
        self, window: Window, instruction: Instruction, temperature: float | None, seed: int | None
    ) -> Future[RequestOutput]:
        request = self._recognizer.transcript_request(Audio(window.samples), self._prompt, instruction)
        params = replace(request.params, temperature=temperature, seed=seed, logprobs=0)
        return self._submit_request(request._replace(params=params))

    def _read_attempt(self, future: Future[RequestOutput], temperature: float | None) -> _Attempt:
        answer = self._wait_for_answer(future)
        assert answer.logprobs is not None
        text = self._recognizer.text(answer.token_ids)
        logprobs = [
            entries[token_id].logprob for token_id, entries in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        # Timestamps don't count, since a model is never sure of one, and they would outweigh a short answer.
        phrases, _ = self._recognizer.phrases(answer.token_ids)
        counted_ids = {token_id for phrase in phrases for token_id in phrase.token_ids} | {answer.token_ids[-1]}
        counted = [
            logprob for token_id, logprob in zip(answer.token_ids, logprobs, strict=True) if token_id in counted_ids
        ]
        return _Attempt(
            token_ids=answer.token_ids,
            text=text,
            is_cut=answer.finish_reason == "length",
            loops=loops(text),
            confidence=fmean(counted),
            avg_logprob=fmean(logprobs),
            temperature=temperature or 0.0,
        )

    def _submit_request(
        self, request: SpeechRequest, on_alignment: Callable[[Any], None] | None = None
    ) -> Future[RequestOutput]:
        prompt = {"parts": request.parts, "cache_salt": self._options.cache_salt}
        future = self._submit(prompt, request.params, on_alignment)
        self._unfinished.add(future)
        return future

    def _wait_for_answer(self, future: Future[RequestOutput]) -> CompletionOutput:
        wait_unless_cancelled(future)
        self._unfinished.remove(future)
        try:
            return future.result().outputs[0]
        finally:
            del future  # Its error's traceback holds this frame.

    def _warn(self, sentence: str) -> None:
        with self.report:
            warn(sentence)


def _is_invented(attempt: _Attempt, probe: Probe) -> bool:
    """Return whether a window's text is more likely made up than heard."""
    if probe.verdict is Verdict.DOUBTFUL:
        return attempt.loops or attempt.confidence < MIN_CONFIDENT_LOGPROB
    # Some music passes for speech, but in no particular language, and its text is far less likely than a poor guess.
    return clear_language(probe) is None and attempt.confidence < MIN_PLAUSIBLE_LOGPROB
