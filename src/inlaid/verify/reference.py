"""Runs a model in `transformers`, in one pass with no cache."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from inlaid.models.checkpoint import Checkpoint
from inlaid.verify.trace import Trace


def load_reference(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """On `device` if it fits there, and otherwise on the CPU."""
    is_multimodal = hasattr(checkpoint.config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(checkpoint.folder, dtype=dtype)
    fits = device.type == "cuda" and 1.2 * model.get_memory_footprint() < torch.cuda.mem_get_info(device)[0]
    return model.to(device) if fits else model


@torch.no_grad()
def trace_reference(
    model: Any, inputs: Mapping[str, Any], output_ids: Sequence[int], *, with_prompt: bool = False
) -> Trace:
    """What it gives before each of `output_ids`. `inputs["rows"]` may map positions to rows that begin there."""
    prompt_ids = inputs["input_ids"].to(model.device)
    length, extras = (
        prompt_ids.shape[1],
        {name: inputs[name] for name in inputs if name.startswith(("pixel", "image", "video", "second"))},
    )
    token_ids = torch.cat((prompt_ids, prompt_ids.new_tensor([output_ids[:-1]])), 1)
    # It would take a generated placeholder for media, so only its embedding layer sees the generated ids.
    masked = token_ids * (torch.arange(token_ids.shape[1], device=model.device) < length)
    if any(name.endswith("grid_thw") for name in extras):
        extras["mm_token_type_ids"] = (masked == model.config.image_token_id) + 2 * (
            masked == model.config.video_token_id
        )
    if hasattr(model.model, "rope_deltas"):
        model.model.rope_deltas = None  # left over from the last prompt
    seen: dict[str, Any] = {}

    def embed(layer: Any, arguments: tuple[Tensor], _: Tensor) -> Tensor | None:
        if arguments[0] is not masked:
            return None
        seen["embedded"] = rows = layer.weight[token_ids]
        for start, own in inputs.get("rows", {}).items():
            rows[0, start : start + len(own)] = own
        return rows

    decoder = next(
        (getattr(model.model, name) for name in ("language_model", "text_model") if hasattr(model.model, name)),
        model.model,
    )
    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed))
        hooks.enter_context(
            decoder.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
        )
        hooks.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        on_device = {name: value.to(model.device) for name, value in extras.items()}
        logits = model(input_ids=masked, use_cache=False, **on_device).logits[0]

    pixels = [
        extras[name].to(model.dtype).flatten() for name in ("pixel_values", "pixel_values_videos") if name in extras
    ]
    positions = seen.get("position_ids")
    positions = torch.arange(length)[None] if positions is None else positions.flatten(0, -2)[-3:, :length]
    return Trace(
        prompt_ids[0].cpu().numpy(),
        as_array(torch.cat([torch.zeros(0), *pixels])),
        as_array(_decoder_rows(model, seen)[:length]),
        as_array(positions.expand(3, -1).T),
        as_array(logits[0 if with_prompt else length - 1 :].float().log_softmax(1)),
    )


def _decoder_rows(model: Any, seen: Mapping[str, Any]) -> Tensor:
    """The embeddings with, beside them, any features that the first layers add."""
    rows = (seen["embedded"] if seen.get("inputs_embeds") is None else seen["inputs_embeds"])[0]
    num_taps = len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", ()))
    features = rows.new_zeros(len(rows), num_taps * rows.shape[1])
    if tapped := seen.get("deepstack_visual_embeds"):
        features[seen["visual_pos_masks"][0]] = torch.cat(list(tapped), 1)
    return torch.cat((rows, features), 1)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy().copy()
