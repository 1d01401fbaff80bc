"""The reference is the model in `transformers`, run in one forward pass with no KV cache."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from inlaid.models.checkpoint import Checkpoint
from inlaid.models.fallback.items import PIXEL_NAMES, pixels_of
from inlaid.models.mllama.model import intermediate_layers
from inlaid.tools.verify.gemma4_inputs import GEMMA4_TYPES, tracing_gemma4
from inlaid.tools.verify.reference_inputs import QWEN_OMNI
from inlaid.tools.verify.trace import Trace
from inlaid.tools.verify.widened import WidenedWeights


def load_reference(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    widened: WidenedWeights | None = None,
    model_class: Any = None,
) -> Any:
    """Load the model in `transformers`, on `device` if it fits there and otherwise on the CPU."""
    if model_class:
        loader = model_class
    elif checkpoint.config.is_encoder_decoder:
        loader = transformers.AutoModelForSpeechSeq2Seq
    elif checkpoint.config.model_type == QWEN_OMNI:
        loader = transformers.Qwen3OmniMoeThinkerForConditionalGeneration
    elif hasattr(checkpoint.config, "vision_config"):
        loader = transformers.AutoModelForImageTextToText
    else:
        loader = transformers.AutoModelForCausalLM
    config = checkpoint.load_config()  # It has the hf_overrides, and none of the family's changes.
    config = getattr(config, "thinker_config", config)
    if widened:
        model = widened.load_into(loader, config, dtype)
    else:
        model = loader.from_pretrained(checkpoint.folder, config=config, dtype=dtype, use_kernels=False)
    if checkpoint.config.model_type == "mllama":
        follow_meta(model, intermediate_layers(checkpoint))
    fits = device.type == "cuda" and 1.2 * model.get_memory_footprint() < torch.cuda.mem_get_info(device)[0]
    return model.to(device) if fits else model


def follow_meta(model: Any, intermediate_indices: Sequence[int]) -> None:
    """Make Mllama run as Meta's code does, where docs/models.md says that `transformers` doesn't."""

    def remember_mask(layer: Any, _: Any, kwargs: Mapping[str, Any]) -> None:
        layer.cross_attn.sees_any = kwargs["full_text_row_masked_out_mask"][:, 0]

    def mask_output(cross_attn: Any, _: Any, output: Sequence[Any]) -> tuple[Any, ...]:
        return output[0] * cross_attn.sees_any, *output[1:]

    for index in model.config.text_config.cross_attention_layers:
        layer = model.model.language_model.layers[index]
        layer.register_forward_pre_hook(remember_mask, with_kwargs=True)
        layer.cross_attn.register_forward_hook(mask_output)
    model.model.vision_model.intermediate_layers_indices = [index - 1 for index in intermediate_indices]


@torch.no_grad()
def trace_reference(
    model: Any, inputs: Mapping[str, Any], output_ids: Sequence[int], *, with_prompt: bool = False
) -> Trace:
    """Trace a prompt, with the log-probabilities before each of `output_ids` and, if asked, at the prompt's tokens.

    `inputs["rows"]` may map token indices to embeddings that replace the tokens from there on.
    """
    prompt_ids = inputs["input_ids"].to(model.device)  # [1, prompt_len]
    prompt_len = prompt_ids.shape[1]
    token_ids = torch.cat((prompt_ids, prompt_ids.new_tensor([output_ids[:-1]])), 1)
    num_scored = token_ids.shape[1] - (0 if with_prompt else prompt_len - 1)
    # The model would take a generated placeholder for media, so only its embedding layer sees the generated ids.
    masked_ids = token_ids * (torch.arange(token_ids.shape[1], device=model.device) < prompt_len)
    mm_inputs = _multimodal_inputs(model, inputs, masked_ids)
    for module in model.modules():
        if "rope_deltas" in vars(module):
            module.rope_deltas = None  # It is left over from the last prompt.
    captured: dict[str, Any] = {}  # the decoder's keyword arguments, and the embedding layer's output

    def embed_real_ids(layer: Any, args: tuple[Tensor], _: Tensor) -> Tensor | None:
        if args[0].shape != masked_ids.shape:  # Some families also embed their placeholders' ids.
            return None
        token_embeds = layer.forward(token_ids)  # Some families scale it. This call skips the hooks.
        for start, embeds in inputs.get("rows", {}).items():
            token_embeds[0, start : start + len(embeds)] = embeds
        captured["token_embeds"] = token_embeds
        return token_embeds

    def capture_kwargs(_module: Any, _args: Any, kwargs: Mapping[str, Any]) -> None:
        captured.update(kwargs)

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed_real_ids))
        hooks.enter_context(_find_decoder(model).register_forward_pre_hook(capture_kwargs, with_kwargs=True))
        hooks.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        if model.config.model_type in GEMMA4_TYPES:
            hooks.enter_context(tracing_gemma4(model, inputs, token_ids))
        model_inputs = {name: value.to(model.device) for name, value in mm_inputs.items()}
        model_inputs |= {name: model_inputs[name].to(model.dtype) for name in PIXEL_NAMES if name in model_inputs}
        model_inputs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"] = masked_ids
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            model_inputs["logits_to_keep"] = num_scored  # A long prompt's logits would take gigabytes.
        logits = model(use_cache=False, **model_inputs).logits[0]  # [tokens, vocab]

    cross_embeds = []
    if captured.get("encoder_hidden_states") is not None:
        cross_embeds.append(captured["encoder_hidden_states"].flatten(0, 1))
    if mm_inputs.get("aspect_ratio_mask") is not None:  # Mllama pads each image with tiles that Inlaid doesn't have.
        is_real_tile = mm_inputs["aspect_ratio_mask"].bool()
        mm_inputs["pixel_values"] = mm_inputs["pixel_values"][is_real_tile]
        cross_embeds.append(captured["cross_attention_states"][is_real_tile.flatten()].flatten(0, 1))

    if captured.get("position_ids") is None:
        positions = torch.arange(prompt_len)[None]
    else:
        positions = captured["position_ids"].flatten(0, -2)[-3:, :prompt_len]  # [1 or 3, prompt_len]
    return Trace(
        tokens=prompt_ids[0].cpu().numpy(),
        pixels=as_array(pixels_of(mm_inputs).to(model.dtype)),
        embeds=as_array(torch.cat([_decoder_inputs(model, captured)[:prompt_len], *cross_embeds])),
        positions=as_array(positions.expand(3, -1).T),
        logprobs=as_array(logits[-num_scored:].float().log_softmax(1)),
    )


def _multimodal_inputs(model: Any, inputs: Mapping[str, Any], token_ids: Tensor) -> dict[str, Any]:
    """Return the model's inputs other than the token ids, extended from the prompt to all of `token_ids`."""
    prompt_len = inputs["input_ids"].shape[1]
    mm_inputs = {name: inputs[name] for name in inputs.keys() - {"input_ids", "rows"}}
    if mm_inputs.get("cross_attention_mask") is not None:
        # The output tokens attend to what the prompt's last token attends to.
        mask_indices = torch.arange(token_ids.shape[1]).clamp(max=prompt_len - 1)
        mm_inputs["cross_attention_mask"] = mm_inputs["cross_attention_mask"][:, mask_indices]
    if "attention_mask" in mm_inputs:  # These come from a whole processor, so each token's inputs are there already.
        for name, value in inputs.items():
            if name == "attention_mask" or name.endswith("token_type_ids"):
                padding = (0, token_ids.shape[1] - prompt_len)
                mm_inputs[name] = F.pad(value, padding, value=int(name == "attention_mask"))
        return mm_inputs
    if "token_type_ids" in mm_inputs:  # Gemma 3 finds its bidirectional spans by these.
        mm_inputs["token_type_ids"] = (token_ids == model.config.image_token_id).long()
    if model.config.model_type == QWEN_OMNI:
        # Without a mask, the model gives media the positions of text.
        mm_inputs["attention_mask"] = torch.ones_like(token_ids)
    elif any(name.endswith("grid_thw") for name in mm_inputs):
        is_image = token_ids == model.config.image_token_id
        is_video = token_ids == model.config.video_token_id
        mm_inputs["mm_token_type_ids"] = is_image + 2 * is_video
    return mm_inputs


def _find_decoder(model: Any) -> Any:
    """Return the innermost model that holds the token embeddings."""
    embedding = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
    return [inner for inner in models if embedding in inner.modules()][-1]


def _decoder_inputs(model: Any, captured: Mapping[str, Any]) -> Tensor:
    """Return the decoder's input embeddings with, beside them, any deepstack features that its first layers add."""
    inputs_embeds = captured.get("inputs_embeds")
    if inputs_embeds is None:
        inputs_embeds = captured["token_embeds"]
    embeds = inputs_embeds[0]  # [tokens, hidden]
    vision_config = getattr(model.config, "vision_config", None)
    num_deepstack_layers = len(getattr(vision_config, "deepstack_visual_indexes", ()))
    features = embeds.new_zeros(len(embeds), num_deepstack_layers * embeds.shape[1])
    deepstack_embeds = captured.get("deepstack_visual_embeds")
    if deepstack_embeds:
        features[captured["visual_pos_masks"][0]] = torch.cat(list(deepstack_embeds), 1)
    return torch.cat((embeds, features), 1)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a float32 copy of the tensor on the host."""
    return tensor.float().cpu().numpy().copy()
