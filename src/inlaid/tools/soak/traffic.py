"""This module makes the soak's requests. Each is a pure function of the seed and its number."""

import io
import random
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from inlaid.tools.soak import hostile
from inlaid.tools.soak.calls import (
    DISCONNECTING,
    MALFORMED,
    VALID,
    Call,
    Json,
    embeds_part,
    encoded,
    file_part,
    wav_file,
)
from inlaid.tools.soak.extremes import Extremes
from inlaid.tools.verify.samples import lossless_clip, melody, photo

NUM_POPULAR_ITEMS = 16  # These come again and again, so that the caches get hits.
POPULAR_SHARE = 0.3  # of items
MAX_SIZE_SHARE = 0.02  # of images
NUM_TOP_LOGPROBS = 5
HOSTILE_SCALE = 0.01
SAMPLING_OPTIONS: Sequence[Json] = (
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.7, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"temperature": 1, "n": 2},
    {"temperature": 1, "stop": ["e", "\n\n"]},
    {"temperature": 1, "structured_outputs": {"regex": "[a-z ]{4,40}"}},
    {"temperature": 1, "ignore_eos": True},
)


class Traffic:
    """Traffic makes random chats with media.

    A tenth are malformed, a tenth disconnect, a tenth have extreme values, and one in fifty is hostile. `modalities`
    has the names of each modality's options.
    """

    def __init__(self, modalities: Mapping[str, Collection[str]], hidden_size: int, image_side: int, seed: int) -> None:
        self._hidden_size = hidden_size
        self._max_image_side = image_side
        self._seed = seed
        self._extremes = Extremes(modalities, hidden_size, seed, hands_off=True)
        self._photo = photo("coffee.jpg").convert("RGB")
        makers = {"image": self._image_part, "video": self._video_part, "audio": self._audio_part}
        # Each modality is twice as likely as raw embeddings.
        self._part_makers = [makers[name] for name in modalities if name in makers] * 2 + [self._random_embeds_part]

    def call(self, number: int) -> Call:
        """Return the call with this number."""
        if number % 10 == 5:
            return self._extremes.call(number)
        if number % 50 == 9:
            rows = list(hostile.ROWS.items())
            name, make_call = rows[(self._seed + number // 50) % len(rows)]
            return make_call(HOSTILE_SCALE)._replace(summary=name)
        rng = random.Random(f"{self._seed} {number}")
        body = self._chat(rng)
        if number % 10 == 3:
            return Call(MALFORMED, _malformed(body, rng))
        if number % 10 == 7:
            body |= {"stream": rng.random() < 0.7, "max_tokens": 64, "ignore_eos": True}
            return Call(DISCONNECTING, encoded(body), rng.choice(("body", "waiting", "stream")))
        return Call(VALID, encoded(body))

    def call_with_new_grammar(self, number: int) -> Call:
        """Return a valid call whose grammar no call with another number has."""
        body = self._chat(random.Random(f"{self._seed} grammar {number}"))
        body.pop("ignore_eos", None)
        return Call(VALID, encoded(body | {"structured_outputs": {"regex": f"[a-z]{{1,{number + 1}}}"}}))

    def _chat(self, rng: random.Random) -> Json:
        prefix_rng = random.Random(rng.randrange(4))  # Every chat begins with one of four prefixes.
        content = [_text_part(prefix_rng, 40)]
        for _ in range(rng.randint(0, 3)):
            is_popular = rng.random() < POPULAR_SHARE
            item_rng = random.Random(rng.randrange(NUM_POPULAR_ITEMS)) if is_popular else rng
            make_part = item_rng.choice(self._part_makers)
            content.append(make_part(item_rng))
            content.append(_text_part(rng, rng.randint(1, 20)))
        return {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": rng.randint(1, 24),
            "seed": rng.getrandbits(32),
            "stream": rng.random() < 0.5,
            "logprobs": True,
            "top_logprobs": NUM_TOP_LOGPROBS,
            **rng.choice(SAMPLING_OPTIONS),
        }

    def _crop(self, rng: random.Random, size: tuple[int, int]) -> Image.Image:
        """Return a random quarter of the photo, resized to `size`."""
        width, height = self._photo.size
        left = rng.uniform(0, width / 2)
        top = rng.uniform(0, height / 2)
        return self._photo.resize(size, box=(left, top, left + width / 2, top + height / 2))

    def _image_part(self, rng: random.Random) -> Json:
        max_side = self._max_image_side
        width = round(max_side ** rng.uniform(0.6, 1))
        height = round(max_side ** rng.uniform(0.6, 1))
        size = (max_side, max_side) if rng.random() < MAX_SIZE_SHARE else (width, height)
        image_format = rng.choice(("JPEG", "PNG"))
        file = io.BytesIO()
        self._crop(rng, size).save(file, image_format, compress_level=1)
        return file_part("image", file.getvalue())

    def _video_part(self, rng: random.Random) -> Json:
        size = (rng.randint(32, 96), rng.randint(32, 96))
        frames = [self._crop(rng, size) for _ in range(rng.randint(1, 4))]
        return file_part("video", lossless_clip(frames))

    def _audio_part(self, rng: random.Random) -> Json:
        samples = melody(seed=rng.getrandbits(32), seconds=rng.uniform(0.2, 2))
        return file_part("audio", wav_file(samples))

    def _random_embeds_part(self, rng: random.Random) -> Json:
        numpy_rng = np.random.default_rng(rng.getrandbits(32))
        num_embeds = rng.randint(1, 24)
        return embeds_part(numpy_rng.normal(0, 0.1, (num_embeds, self._hidden_size)))


def _malformed(body: Json, rng: random.Random) -> bytes:
    """Encode the body with one mistake, which comes after its valid parts so that the server has worked on them."""
    [message] = body["messages"]
    png = io.BytesIO()
    photo("coffee.jpg").reduce(8).save(png, "PNG")
    bad_part_makers: Sequence[Callable[[], Any]] = (
        lambda: file_part(rng.choice(("image", "video", "audio")), b"This is no media."),
        lambda: file_part("image", png.getvalue()[: png.tell() // 2]),
        lambda: embeds_part(np.zeros((2, 3))),
        lambda: {"type": "image_url", "image_url": {"url": "data:image/png;base64,***"}},
        lambda: {"type": "image_url", "uuid": "never sent"},
        lambda: {"type": "text", "text": 7},
    )
    bad_fields: Sequence[Json] = (
        {"max_tokens": 10**9},
        {"temperature": -1},
        {"logit_bias": {str(10**9): 1}},
        {"structured_outputs": {"regex": "("}},
        {"disaggregated_params": {"request_type": "generation_only", "opaque_state": "AAAA"}},
        {"no_such_field": 1},
    )
    roll = rng.random()
    if roll < 0.1:
        return encoded(body)[:-1]  # truncated JSON
    if roll < 0.5:
        return encoded(body | rng.choice(bad_fields))
    make_bad_part = rng.choice(bad_part_makers)
    bad_message = message | {"content": [*message["content"], make_bad_part()]}
    return encoded(body | {"messages": [bad_message]})


def _text_part(rng: random.Random, length: int) -> Json:
    return {"type": "text", "text": "".join(rng.choices(string.ascii_lowercase + " ", k=length))}
