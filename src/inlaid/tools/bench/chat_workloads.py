"""These workloads send what people really send, as chats, to any engine."""

import base64
import gc
import io
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from PIL import Image

from inlaid.tools.bench.chat_engines import Chat, Content, Counts
from inlaid.tools.bench.clips import make_clip
from inlaid.tools.bench.floor import WRONG_WORK
from inlaid.tools.bench.photos import Photos

Size = tuple[int, int]

# None of these can end within a run, and each allows nearly every token, as the inside of a string does.
SAMPLING_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "top_p": {"top_p": 0.9},
    "logprobs=5": {"logprobs": 5},
    "a regex": {"structured_outputs": {"regex": r"[ a-z0-9]*\.{200}"}},
    "a JSON schema": {"structured_outputs": {"json": {"type": "array", "items": {"type": "string"}, "minItems": 200}}},
}
UNTRUNCATED = {"temperature": 1, "top_k": 0, "top_p": 1}


class Batch(NamedTuple):
    name: str
    size: Size
    num_requests: int
    max_tokens: int


class Scale(NamedTuple):
    """The sizes of the workloads. Tests use smaller ones."""

    files: Sequence[tuple[Size, str]] = (((1024, 1024), "JPEG"), ((448, 448), "JPEG"), ((1920, 1080), "PNG"))
    clip_size: Size = (1920, 1080)
    clip_seconds: float = 60
    question_tokens: int = 64
    follow_up_tokens: int = 32
    context_tokens: int = 1400
    batch_sizes: Sequence[int] = (1, 4, 16, 64, 256)
    sampling_batch_size: int = 64
    untimed_steps: int = 16
    timed_steps: int = 128
    prefill_tokens: int = 32_000
    batches: Sequence[Batch] = (Batch("photos", (1024, 1024), 256, 128), Batch("pages", (1240, 1754), 64, 700))


class Timing(NamedTuple):
    """A timing has each run's seconds for one request or step, and describes the work for its floor."""

    name: str
    kind: str  # "first token", "follow-up", "step" or "batch"
    seconds: list[float]
    num_prompt_tokens: int
    num_output_tokens: int = 1
    batch_size: int = 1
    image_size: Size | None = None
    has_clip: bool = False


class ChatWorkloads:
    """Every engine is sent the same requests, since they come from the same seeds."""

    def __init__(self, chat: Chat, num_runs: int, scale: Scale) -> None:
        self._chat = chat
        self._num_runs = num_runs
        self._num_short_runs = 3 * num_runs  # Short runs are noisy.
        self._num_long_runs = -(-num_runs // 3)  # Those of many seconds are steady.
        self._scale = scale
        self._photos = Photos(0)
        self._rng = random.Random(0)

    def files(self) -> Iterator[Timing]:
        for size, file_format in self._scale.files:
            images = self._images(size, file_format, 1 + self._num_short_runs)
            seconds, counts = self._time_each([self._question(image) for image in images], is_cached=False)
            name = "first token, {}x{} {}".format(*size, file_format)
            yield Timing(name, "first token", seconds, counts.num_prompt_tokens, image_size=size)
        [image] = self._images(*self._scale.files[0], 1)
        self._chat([self._question(image)], 1)
        yield self._follow_ups("a second question about a photo", image)

    def video(self) -> Iterator[Timing]:
        clip = {"type": "video", "video": make_clip(self._photos, self._scale.clip_size, self._scale.clip_seconds)}
        # A new salt makes every cache cold, and spares making a clip for each run. The first run warms up.
        runs = [self._time([self._question(clip)], 1, cache_salt=str(index)) for index in range(self._num_runs)]
        runs.append(self._time([self._question(clip)], 1))
        assert not any(counts.num_cached_tokens for _, counts in runs), WRONG_WORK
        seconds = [seconds for seconds, _ in runs[1:]]
        name = f"first token, {self._scale.clip_seconds:g} s of {self._scale.clip_size[1]}p"
        yield Timing(name, "first token", seconds, runs[0][1].num_prompt_tokens, has_clip=True)
        yield self._follow_ups("a second question about that clip", clip)

    def steps(self) -> Iterator[Timing]:
        for batch_size in self._scale.batch_sizes:
            yield self._time_steps(f"a step at batch {batch_size}", self._contexts(batch_size))

    def sampling(self) -> Iterator[Timing]:
        contexts = self._contexts(self._scale.sampling_batch_size)
        for name, settings in SAMPLING_SETTINGS.items():
            yield self._time_steps(f"a sampled step, {name}", contexts, **UNTRUNCATED | settings)

    def prefill(self) -> Iterator[Timing]:
        prompts = [[self._words(self._scale.prefill_tokens)] for _ in range(1 + self._num_runs)]
        seconds, counts = self._time_each(prompts, is_cached=False)
        yield Timing(
            f"prefill of {self._scale.prefill_tokens} tokens", "first token", seconds, counts.num_prompt_tokens
        )

    def batches(self) -> Iterator[Timing]:
        for name, size, num_requests, max_tokens in self._scale.batches:
            runs = [
                self._time([self._question(image) for image in self._images(size, "JPEG", count)], num_tokens)
                for count, num_tokens in [
                    (-(-num_requests // 4), 2),
                    *[(num_requests, max_tokens)] * self._num_long_runs,
                ]
            ]
            seconds = [seconds / num_requests for seconds, _ in runs[1:]]
            prompt_len = runs[0][1].num_prompt_tokens
            yield Timing(f"{num_requests} {name}", "batch", seconds, prompt_len, max_tokens, num_requests, size)

    def _follow_ups(self, name: str, part: dict[str, Any]) -> Timing:
        """Time new questions about an item that has been sent."""
        questions = [[part, self._words(self._scale.follow_up_tokens)] for _ in range(1 + self._num_short_runs)]
        seconds, counts = self._time_each(questions, is_cached=True)
        return Timing(name, "follow-up", seconds, counts.num_prompt_tokens)

    def _time_steps(self, name: str, contexts: Sequence[Content], **settings: Any) -> Timing:
        """Time a step as the difference between longer and shorter answers to cached prompts."""
        scale = self._scale
        # A large batch takes a second or so to arrive, and more steps keep that time's noise small beside theirs.
        num_steps = max(scale.timed_steps, len(contexts))
        _, counts = self._time(contexts, scale.untimed_steps, **settings)
        seconds = []
        for _ in range(self._num_runs):
            gc.collect()  # A full collection inside either run would add a millisecond to each step, or take one off.
            shorter, _ = self._time(contexts, scale.untimed_steps, **settings)
            longer, _ = self._time(contexts, scale.untimed_steps + num_steps, **settings)
            seconds.append((longer - shorter) / num_steps)
        prompt_len = counts.num_prompt_tokens + scale.untimed_steps - 1
        return Timing(name, "step", seconds, prompt_len, 1 + num_steps, len(contexts))

    def _time_each(self, contents: Sequence[Content], *, is_cached: bool) -> tuple[list[float], Counts]:
        """Time each message's first token by itself. The first message only warms up."""
        runs = [self._time([content], 1) for content in contents][1:]
        for _, counts in runs:
            # An engine that finds nothing of a follow-up in its cache is simply slower.
            assert is_cached or counts.num_cached_tokens < counts.num_prompt_tokens / 4, WRONG_WORK
        return [seconds for seconds, _ in runs], runs[0][1]

    def _time(self, contents: Sequence[Content], max_tokens: int, **settings: Any) -> tuple[float, Counts]:
        """Return the seconds that a batch takes, and its first request's counts."""
        start = time.perf_counter()
        all_counts = self._chat(contents, max_tokens, **settings)
        seconds = time.perf_counter() - start
        assert [counts.num_output_tokens for counts in all_counts] == [max_tokens] * len(contents), WRONG_WORK
        return seconds, all_counts[0]

    def _contexts(self, count: int) -> list[Content]:
        return [[self._words(self._scale.context_tokens)] for _ in range(count)]

    def _question(self, part: dict[str, Any]) -> Content:
        return [part, self._words(self._scale.question_tokens)]

    def _words(self, count: int) -> dict[str, Any]:
        """Return a text part. Each word is one token of the generated tokenizer."""
        return {"type": "text", "text": "".join(f" w{self._rng.randrange(256, 100_000)}" for _ in range(count))}

    def _images(self, size: Size, file_format: str, count: int) -> list[dict[str, Any]]:
        files = self._photos.make_all([size] * count)
        with ThreadPoolExecutor() as workers:
            return list(workers.map(lambda jpeg: _image_part(_converted(jpeg, file_format), file_format), files))


WORKLOADS: dict[str, Callable[[ChatWorkloads], Iterator[Timing]]] = {
    "files": ChatWorkloads.files,
    "steps": ChatWorkloads.steps,
    "prefill": ChatWorkloads.prefill,
    "batches": ChatWorkloads.batches,
    "video": ChatWorkloads.video,
    "sampling": ChatWorkloads.sampling,
}
# LMDeploy chooses other frames from a clip, and `sampling` compares Inlaid with itself.
PEER_WORKLOADS = ("files", "steps", "prefill", "batches")


def _converted(jpeg: bytes, file_format: str) -> bytes:
    if file_format == "JPEG":
        return jpeg
    file = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).save(file, file_format)
    return file.getvalue()


def _image_part(content: bytes, file_format: str) -> dict[str, Any]:
    url = f"data:image/{file_format.lower()};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
