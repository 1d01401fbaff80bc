"""The tensors of a request, under TensorRT-LLM's names, and what they mean to the engine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from inlaid.errors import InvalidRequest, brief
from inlaid.parts import Audio, Video
from inlaid.sampling_params import SamplingParams

ONE, MANY = (1, 1), (1, -1)
SAMPLING = {
    "max_tokens": "INT32",
    "min_tokens": "INT32",
    "top_k": "INT32",
    "temperature": "FP32",
    "top_p": "FP32",
    "repetition_penalty": "FP32",
    "presence_penalty": "FP32",
    "frequency_penalty": "FP32",
    "seed": "UINT64",
}
INPUTS: dict[str, tuple[str, tuple[int, ...]]] = {  # Triton's type and shape. Each is optional.
    "text_input": ("STRING", ONE),
    "image_bytes_input": ("UINT8", (1, -1, -1, -1, -1)),
    "image_sizes_input": ("INT64", (1, -1, 2)),
    "image_url_input": ("STRING", MANY),
    "video_bytes_input": ("UINT8", (1, -1, -1, -1, -1)),
    "video_url_input": ("STRING", MANY),
    "audio_bytes_input": ("STRING", MANY),
    "audio_url_input": ("STRING", MANY),
    "audio_samples_input": ("FP32", MANY),
    "audio_sample_rate": ("INT32", ONE),
    "language": ("STRING", ONE),
    "prompt_embedding_table": ("FP16", (1, -1, -1)),
    "prompt_table_extra_id": ("UINT64", ONE),
    "input_ids": ("INT32", MANY),
    "stop_words": ("STRING", MANY),
    "bad_words": ("STRING", MANY),
    "length_penalty": ("FP32", ONE),
    "cache_salt": ("STRING", ONE),
    **dict.fromkeys(("beam_width", "num_return_sequences", "end_id", "pad_id"), ("INT32", ONE)),
    **dict.fromkeys(("stream", "exclude_input_in_output", "return_log_probs"), ("BOOL", ONE)),
    **{name: (kind, ONE) for name, kind in SAMPLING.items()},
}
OUTPUTS = ("text_output", "finish_reason")  # strings, one for each beam


class Tensors:
    """One request's inputs, each without its batch axis. Strings are lists of bytes."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        # A list of no items is as good as none, but a recording of no samples is a mistake.
        self._arrays = {name: each for name, each in arrays.items() if len(each) or name == "audio_samples_input"}

    def scalar(self, name: str) -> Any:
        if name not in self._arrays:
            return None
        return self.strings(name)[0] if INPUTS[name][0] == "STRING" else self._arrays[name].item()

    def strings(self, name: str) -> list[str]:
        try:
            return [each.decode() for each in self._arrays.get(name, ())]
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"{name} isn't valid UTF-8.") from error

    def get(self, name: str) -> np.ndarray | None:
        return self._arrays.get(name)

    def params(self) -> SamplingParams:
        if (width := self.scalar("beam_width")) not in (None, 1):
            raise InvalidRequest(f"beam_width is {width}, but there is no beam search: it must be 1.")
        if self.scalar("num_return_sequences") not in (None, 1):
            raise InvalidRequest("num_return_sequences must be 1. Send a request for each answer.")
        if self.scalar("return_log_probs") or any(self.strings("bad_words")):
            raise InvalidRequest("return_log_probs must be false and bad_words empty: this backend has neither.")
        fields = {name: self.scalar(name) for name in SAMPLING}
        fields["top_p"], end_id = fields["top_p"] or None, self.scalar("end_id")  # 0 and -1 stand for "unset"
        return SamplingParams(
            **fields,
            stop=[each for each in self.strings("stop_words") if each] or None,
            stop_token_ids=None if end_id in (None, -1) else [end_id],
        )

    def media(self) -> dict[str, list[Any]]:
        frames, samples = self.get("video_bytes_input"), self.get("audio_samples_input")
        rate = self.scalar("audio_sample_rate")
        if rate is not None and samples is None:
            raise InvalidRequest("audio_sample_rate goes with audio_samples_input.")
        given: dict[str, list[Any]] = {
            "image_bytes_input": self._images(),
            "video_bytes_input": [] if frames is None else [Video(frames)],
            "audio_bytes_input": list(self._arrays.get("audio_bytes_input", ())),
            "audio_samples_input": [] if samples is None else [Audio(samples, sample_rate=rate)],
            **{name: [each for each in self.strings(name) if each] for name in INPUTS if name.endswith("_url_input")},
        }
        media: dict[str, list[Any]] = {}
        for name, items in given.items():
            if items and media.setdefault(modality := name.partition("_")[0], items) is not items:
                raise InvalidRequest(f"The request has {name} and another {modality} input, so their order is unknown.")
        return media

    def _images(self) -> list[np.ndarray]:
        """Images of different sizes come padded to one, with each one's (height, width)."""
        images, sizes = list(self._arrays.get("image_bytes_input", ())), self.get("image_sizes_input")
        if sizes is None:
            return images
        if len(sizes) != len(images) or sizes.min() < 1 or (sizes > images[0].shape[:2]).any():
            raise InvalidRequest(f"image_sizes_input, {brief(sizes.tolist())}, doesn't fit image_bytes_input.")
        return [image[:height, :width] for image, (height, width) in zip(images, sizes, strict=True)]
