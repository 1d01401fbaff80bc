"""Turns one item of a request into pieces of its prompt, in two phases: first judged by its header, then decoded."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import Image as pillow

from inlaid.config import Access, Capacity, EngineConfig
from inlaid.disagg.messages import EncodedItem
from inlaid.errors import InvalidRequest, brief, check_boolean, check_mapping, check_number
from inlaid.inputs.clips import FrameList, UntrueIndex, VideoFile
from inlaid.inputs.containers import NoTrack
from inlaid.inputs.embeddings import read_rows
from inlaid.inputs.images import check_pixels, decode_image, decode_plain_jpeg, open_image
from inlaid.inputs.memo import Memo
from inlaid.inputs.sounds import (
    LEAST_PAUSE_SECONDS,
    Block,
    TooLong,
    as_audio,
    file_blocks,
    open_sound,
    resampled,
    start_time,
)
from inlaid.inputs.sources import is_file, open_source, read_source
from inlaid.layout import Inlay, Piece, count_rows, media_of
from inlaid.models.encoder import EncoderReader
from inlaid.models.mel import HOP, SAMPLE_RATE
from inlaid.models.readers import AudioReader, ImagePlan, ImageReader, Layers, Reader, VideoReader
from inlaid.parts import Audio, Embeds, Image, Video
from inlaid.prompt import Media, Modality

MOST_SAMPLES_PER_ROW = 8 * HOP  # for any model that inlays sound


class Item(NamedTuple):
    """What a caller gave, and where."""

    reader: Reader | None  # none for `Embeds`
    value: Any
    name: str  # for messages
    is_encoded: bool = False
    options: Mapping[str, Any] = {}  # its own, over those of its request
    uuid: str | None = None  # names its content for later requests
    stand_in: int | np.ndarray = 0  # for `Embeds`
    num_placeholders: int | None = None  # if the caller has written one for each row
    handle: EncodedItem | None = None  # if an encoder has made its rows

    @property
    def needs_tower(self) -> bool:
        return self.reader is not None and not self.is_encoded


class Opened(NamedTuple):
    num_rows: int
    decode: Callable[[], Sequence[Piece]]
    is_decoded: bool = False

    @classmethod
    def done(cls, pieces: Sequence[Piece]) -> "Opened":
        return cls(count_rows(pieces), lambda: pieces, is_decoded=True)


class ItemLoader:
    def __init__(
        self, config: EngineConfig, capacity: Capacity, hidden_size: int, dtype: torch.dtype, access: Access
    ) -> None:
        self._config, self._capacity, self._access = config, capacity, access
        self._hidden_size, self._dtype = hidden_size, dtype
        self._memo = Memo(int(config.mm_processor_cache_gb * 2**30))  # what recent files became

    def open(self, item: Item, layers: Layers, root_key: bytes, files: ExitStack) -> Opened:
        """`layers` are the options for this item's modality. `files` closes what stays open until it is decoded."""
        reader, value = item.reader, item.value
        if reader is None:
            return Opened.done(self._embeds(value, item.stand_in))
        if item.is_encoded:
            pieces = self._encoded(reader, value)
            if item.num_placeholders not in (None, num_rows := count_rows(pieces)):
                raise InvalidRequest(
                    f"it has {num_rows} rows, but the prompt has {item.num_placeholders} placeholders for it"
                )
            if item.num_placeholders and not all(isinstance(piece, Inlay) for piece in pieces):
                raise InvalidRequest(
                    "this model writes words among its rows, so it needs one placeholder, not one a row"
                )
            return Opened.done(pieces)
        if item.handle is not None:
            return self._handed_over(item, item.handle, layers, root_key, files)
        if isinstance(reader, EncoderReader):
            if isinstance(
                value, Image | Video | Audio
            ):  # read here, so that the rules for paths and URLs hold for it too
                value = read_source(value.source, self._access) if is_file(value.source) else value.source
            media = reader.media(root_key, value)
            self._check_room(media.num_rows, media.num_patches, "it", reader)
            return Opened.done([Inlay(media, reader.stand_in)])
        if isinstance(reader, AudioReader):  # no header's length can be trusted, so decoding stops at the limit
            blocks = open_sound(as_audio(value), self._access, files, slice(1 if reader.hears_one_channel else None))
            return Opened(0, lambda: reader.pieces(self._sound(reader, blocks, root_key)))
        kind = Image if isinstance(reader, ImageReader) else Video
        part = value if isinstance(value, kind) else kind(value)
        if part.detail not in ("auto", "low", "high", "original"):
            raise InvalidRequest(f"it has the detail {brief(part.detail)}. Supported: auto, low, high")
        options = reader.resolve_options([*layers, _low_detail(reader, layers)] if part.detail == "low" else layers)
        if isinstance(reader, ImageReader):
            return self._image(reader, part.source, options, root_key)
        assert isinstance(reader, VideoReader) and isinstance(part, Video)
        if (sound_reader := reader.sound_reader(layers)) is None:
            return self._video(reader, part, options, root_key, files)
        return self._video_with_sound(reader, sound_reader, part, options, root_key, files)

    def rows(self, value: Any) -> np.ndarray:
        return read_rows(value, self._hidden_size, self._dtype)

    def _handed_over(
        self, item: Item, handle: EncodedItem, layers: Layers, root_key: bytes, files: ExitStack
    ) -> Opened:
        """Content that comes beside its handle must be what was encoded."""
        assert item.reader is not None
        for media in media_of(handle.pieces):
            self._check_room(media.num_rows, 0, "it", item.reader)
        if (item.value.source if isinstance(item.value, Image | Video | Audio) else item.value) is None:
            return Opened.done(handle.pieces)
        sent = self.open(item._replace(handle=None), layers, root_key, files)

        def decode() -> Sequence[Piece]:
            if [each.key for each in media_of(sent.decode())] != [each.key for each in media_of(handle.pieces)]:
                raise InvalidRequest("its content or options aren't those that its handle was made from")
            return handle.pieces

        return Opened(count_rows(handle.pieces), decode)

    def _embeds(self, value: Embeds | Media, stand_in: int | np.ndarray) -> list[Piece]:
        if isinstance(value, Media):
            return [Inlay(value, stand_in)]
        media = Media.ready(Modality.EMBEDDING, self.rows(value.tensor))
        return [Inlay(media, stand_in, cache=check_boolean("cache", value.cache))]

    def _encoded(self, reader: Reader, value: Any) -> list[Piece]:
        name = f"{reader.name}_embeds"
        if reader.most_attended_rows:
            raise InvalidRequest(f"this model attends to its {reader.name} input, and takes no {name}")
        given = value if isinstance(value, Mapping) else {name: value}
        fields = dict(check_mapping("it", given, (name, *reader.row_fields)))
        has_tiles = not isinstance(reader, AudioReader)
        return reader.from_rows(
            read_rows(fields.pop(name, None), reader.row_width, self._dtype, stacked=has_tiles), fields
        )

    def _image(self, reader: ImageReader, source: Any, options: Any, root_key: bytes) -> Opened:
        key = None
        if is_file(source):
            source = read_source(source, self._access)
            key = root_key, reader.modality, options, hashlib.sha256(source).digest()
            if (pieces := self._memo.get(key)) is not None:
                return Opened.done(pieces)
        header = self._open_image(source)
        first_plan = self._checked(reader, reader.plan(*header.size, options), header.size)

        def decode() -> Sequence[Piece]:
            plan = first_plan
            if not reader.takes_whole(header.size, plan) or (pixels := decode_plain_jpeg(header, source)) is None:
                image = decode_image(header)
                plan = self._checked(reader, reader.plan(*image.size, options), image.size)  # it may have been turned
                pixels = reader.pixels(image, plan)
            return self._remember(key, reader.pieces(Media.of(root_key, reader.modality, pixels, *plan[1:])))

        return Opened(first_plan.num_rows, decode)

    def _sound(self, reader: AudioReader, blocks: Iterable[Block], root_key: bytes) -> list[Media]:
        limits = {
            self._config.max_audio_seconds * SAMPLE_RATE: "max_audio_seconds",
            reader.max_samples: f"the most in one item. {reader.advice}",
        }
        if not reader.most_attended_rows:
            limits[self._capacity.max_model_len * MOST_SAMPLES_PER_ROW] = "more than max_model_len holds"
        try:
            samples = np.concatenate([*resampled(blocks, min(limits))])
        except TooLong as error:
            raise InvalidRequest(f"{error}, which is {limits[min(limits)]}") from None
        items = reader.items(root_key, reader.features(samples))
        self._check_room(items[0].num_rows, items[0].num_patches, "it", reader)
        return items

    def _video(self, reader: VideoReader, video: Video, options: Any, root_key: bytes, files: ExitStack) -> Opened:
        choice, source = options[0], video.source
        if is_file(source):
            if video.frame_rate is not None:
                raise InvalidRequest("a file has its own times, so frame_rate is only for a list of frames")
            return self._video_file(reader, files.enter_context(open_source(source, self._access)), options, root_key)
        if not isinstance(source, list | tuple) and getattr(source, "ndim", 0) != 4:
            found = f"shape {list(source.shape)}" if hasattr(source, "shape") else type(source).__name__
            raise InvalidRequest(f"it must be a path, a URL, bytes, a list of frames or an array of them, not {found}")
        if video.frame_rate is not None:
            clip = FrameList(source, check_number("frame_rate", video.frame_rate, 1e-6, 1e6), self._open_image)
            return self._clip(reader, clip, options, root_key)
        clip = FrameList(source, choice.fps or reader.default_fps, self._open_image)
        count = min(choice.num_frames or clip.num_frames, clip.num_frames)
        indices = np.linspace(0, clip.num_frames - 1, count).round().astype(int).tolist()
        return self._clip(reader, clip, options, root_key, indices)

    def _video_with_sound(
        self, reader: VideoReader, audio: AudioReader, video: Video, options: Any, root_key: bytes, files: ExitStack
    ) -> Opened:
        if not is_file(video.source) or video.frame_rate is not None:
            raise InvalidRequest("use_audio_in_video needs a file, with no frame_rate, since frames have no sound")
        file = files.enter_context(open_source(video.source, self._access))
        silent = self._video_file(reader, file, options, root_key)

        def decode() -> Sequence[Piece]:
            pieces = silent.decode()
            try:
                picture_start, sound_start = start_time(file, "video"), start_time(file, "audio")
            except NoTrack:
                return pieces
            if (self._config.limit_mm_per_prompt or {}).get("audio") == 0:
                raise InvalidRequest("it has a sound track, and limit_mm_per_prompt allows no audio")
            delay = picture_start - sound_start if picture_start - sound_start > LEAST_PAUSE_SECONDS else 0
            sound = self._sound(audio, file_blocks(file, origin=picture_start - delay), root_key)
            return reader.with_sound(pieces, sound, delay)

        return Opened(silent.num_rows, decode)

    def _video_file(self, reader: VideoReader, file: BinaryIO, options: Any, root_key: bytes) -> Opened:
        version = _version(file)
        key = root_key, reader.modality, options, hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        if (pieces := self._memo.get(key)) is not None:
            return Opened.done(pieces)
        read = partial(VideoFile, file, self._config.max_video_seconds, self._config.max_image_pixels)
        opened = self._clip(reader, read(), options, root_key)

        def decode() -> Sequence[Piece]:
            try:
                pieces = opened.decode()
            except UntrueIndex:
                pieces = self._clip(reader, read(trust_index=False), options, root_key).decode()
            return self._remember(key if _version(file) == version else None, pieces)

        return Opened(opened.num_rows, decode)

    def _clip(
        self,
        reader: VideoReader,
        clip: FrameList | VideoFile,
        options: Any,
        root_key: bytes,
        indices: list[int] | None = None,
    ) -> Opened:
        chosen = indices or reader.choose_frames(clip.num_frames, clip.frame_rate, options[0])
        padded = chosen + chosen[-1:] * (-len(chosen) % reader.slice_frames)
        plan_for = partial(reader.plan, num_frames=len(chosen), options=options[1])

        def decode() -> Sequence[Piece]:
            plan, frames, slices = None, [], []
            for frame in clip.frames(padded):
                plan = plan or self._checked(reader, plan_for(*frame.size), frame.size)
                frames.append(reader.pixels(frame, plan))
                if len(frames) == reader.slice_frames:
                    slices.append(Media.of(root_key, reader.modality, np.stack(frames), *plan[1:]))
                    frames.clear()
            times = [index / clip.frame_rate for index in chosen]
            return reader.pieces(slices, times, clip.num_frames / clip.frame_rate)

        return Opened(
            self._checked(reader, plan_for(*clip.size), clip.size).num_rows * len(padded) // reader.slice_frames, decode
        )

    def _open_image(self, source: Any, clips_brightest: float = 0) -> pillow.Image:
        image = open_image(read_source(source, self._access) if is_file(source) else source, clips_brightest)
        check_pixels(*image.size, self._config.max_image_pixels)
        return image

    def _remember(self, key: Hashable | None, pieces: Sequence[Piece]) -> Sequence[Piece]:
        if key is not None:
            self._memo.put(key, pieces, sum(media.data.nbytes for media in media_of(pieces)))
        return pieces

    def _checked(self, reader: Reader, plan: ImagePlan, size: tuple[int, int]) -> ImagePlan:
        self._check_room(plan.num_rows, plan.num_patches, f"at {size[0]}x{size[1]} it", reader)
        return plan

    def _check_room(self, num_rows: int, num_patches: int, subject: str, reader: Reader) -> None:
        for need, limit, unit, option in (
            (num_patches, self._capacity.max_item_patches, "patches", "max_encoder_patches"),
            (
                0 if reader.most_attended_rows or self._config.role == "decode" else num_rows,
                self._capacity.num_media_rows,
                "tokens",
                "encoder_cache_tokens",
            ),
        ):
            if need > limit:
                raise InvalidRequest(
                    f"{subject} needs {need} {unit}, and this engine has room for {limit}. "
                    f"Ask for less detail (mm_processor_kwargs), or raise {option}"
                )


def _low_detail(reader: Reader, layers: Layers) -> Mapping[str, Any]:
    """The reader's, except where the caller has asked for still less."""
    usual, low = reader.resolve_options(layers), reader.resolve_options([*layers, reader.low_detail])
    if isinstance(reader, ImageReader):
        return (
            reader.low_detail
            if reader.max_patches(low) < reader.max_patches(usual) or reader.most_attended_rows
            else {}
        )
    given = {name: value for layer in layers for name, value in layer.items() if value is not None}
    return {name: min(value, given.get(name, value)) for name, value in reader.low_detail.items()}


def _version(file: BinaryIO) -> tuple[int, int] | None:
    """Changes if a file on disk is written to."""
    try:
        status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
