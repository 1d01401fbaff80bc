"""What transformers' whole processors make of some clips. They need torchvision, so their answers are kept in a file.

With torchvision and num2words installed, `python tests/video_reference.py` prints that file again.
"""

import json
import tempfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import tiny
import transformers

# (frames, their rate, width, height), and options
CLIPS = [(48, 24, 160, 90), (301, 29.97, 90, 200), (7, 10, 40, 30), (200, 5, 300, 220)]
OPTIONS = [{}, {"fps": 0.7}, {"num_frames": 6}]
CASES = [(clip, options) for clip in CLIPS for options in OPTIONS]


@cache
def make_frames(num_frames, _, width, height):
    return np.stack([tiny.picture(seed, width, height) for seed in range(num_frames)])


def summarise(token_ids, pixel_values):
    values = np.asarray(pixel_values, np.float64).ravel()
    sample = values[np.random.default_rng(0).integers(len(values), size=24)]
    tokens = [len(token_ids), zlib.crc32(np.array(token_ids, np.int32).tobytes())]
    return {"tokens": tokens, "size": len(values), "pixels": sample.round(3).tolist()}


def make_processor(family):
    settings = {name: value for name, value in family.checkpoint.video_settings.items() if "processor" not in name}
    if family.name == "smolvlm2":
        images = transformers.SmolVLMImageProcessorPil.from_pretrained(family.folder)
        return transformers.SmolVLMProcessor(
            images, family.tokenizer, transformers.SmolVLMVideoProcessor(**settings), 16
        )
    if family.name == "qwen3_vl":
        return transformers.Qwen3VLProcessor(
            family.images, family.tokenizer, transformers.Qwen3VLVideoProcessor(**settings)
        )
    kind = transformers.Qwen2VLProcessor if family.name == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    return kind(family.images, family.tokenizer, transformers.Qwen2VLVideoProcessor(**settings))


def ask_transformers(family, clip, options):
    if "qwen" in family.name:  # it doesn't sample by default, or takes a count only with the rate turned off
        options = {"fps": None if "num_frames" in options else 2} | options
    made = make_processor(family)(
        text=[f"See {tiny.VIDEO_MARKERS[family.name]}What?"],
        videos=[[make_frames(*clip)]],
        video_metadata=[{"total_num_frames": clip[0], "fps": clip[1], "duration": clip[0] / clip[1]}],
        do_sample_frames=True,
        return_tensors="pt",
        **options,
    )
    summary = summarise(made["input_ids"][0].tolist(), made.get("pixel_values_videos", made.get("pixel_values")))
    if "second_per_grid_ts" in made:
        summary["slice_seconds"] = float(made["second_per_grid_ts"][0])
    return summary


if __name__ == "__main__":
    lines = []
    for name in tiny.VIDEO_FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            family = tiny.make(name, Path(folder))
            lines += (json.dumps({"family": name, **ask_transformers(family, *case)}) for case in CASES)
    print("\n".join(lines))
