"""Tiny random checkpoints, built and saved by transformers, and its answers for them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from inlaid.bench.shapes import write_tokenizer

VISION_FAMILIES = ("smolvlm", "qwen2_5_vl")
FAMILIES = ("llama", "qwen2", "qwen3", *VISION_FAMILIES)
VOCAB_SIZE = 320
SPELLINGS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    *("<|video_pad|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
SPECIAL = {spelling: 256 + index for index, spelling in enumerate(SPELLINGS)}
EOS = SPECIAL["<|im_end|>"]
MARKERS = {"smolvlm": "<image>", "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>"}

TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\nCONTENT"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
PARTS = "{% for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}"

DECODER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN_ROPE = {"factor": 4.0, "original_max_position_embeddings": 256}


def make_config(name):
    if name == "llama":
        rope = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3_ROPE}
        return transformers.LlamaConfig(**DECODER, rope_parameters=rope, attention_bias=True, mlp_bias=True)
    if name == "qwen2":
        return transformers.Qwen2Config(
            **DECODER, rope_parameters={"rope_type": "yarn", "rope_theta": 1e3, **YARN_ROPE}
        )
    if name == "qwen3":
        return transformers.Qwen3Config(**DECODER, head_dim=24, tie_word_embeddings=True)
    if name == "smolvlm":
        vision = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        return transformers.Idefics3Config(
            text_config={"model_type": "llama", **DECODER},
            vision_config={**vision, "image_size": 32, "patch_size": 4},
            scale_factor=2,
            image_token_id=SPECIAL["<image>"],
            pad_token_id=None,
        )
    vision = {"depth": 3, "hidden_size": 48, "intermediate_size": 52, "num_heads": 2, "out_hidden_size": 96}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    return transformers.Qwen2_5_VLConfig(
        text_config={**DECODER, "rope_parameters": rope},
        vision_config={**vision, "window_size": 56, "fullatt_block_indexes": [1]},
        image_token_id=SPECIAL["<|image_pad|>"],
        video_token_id=SPECIAL["<|video_pad|>"],
        vision_start_token_id=SPECIAL["<|vision_start|>"],
        vision_end_token_id=SPECIAL["<|vision_end|>"],
    )


@torch.no_grad()
def randomise(model, scale=1.0):
    """A freshly initialised model barely looks at its input, and its gains and biases would hide mistakes."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 1 if "embed_tokens" in name else scale * parameter[0].numel() ** -0.5)
        else:
            parameter.normal_(float(name.endswith("weight")), 0.2)


def make(name, folder):
    torch.manual_seed(0)
    is_vision = name in VISION_FAMILIES
    builder = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    model = builder.from_config(make_config(name)).eval()
    randomise(model)
    if name == "qwen3":
        model.get_input_embeddings().weight.data *= 0.1  # it is the output layer too
    model.save_pretrained(folder, max_shard_size="200KB")
    write_tokenizer(folder, VOCAB_SIZE, SPECIAL)
    content = PARTS.replace("MARKER", MARKERS[name]) if is_vision else "{{ '' + message.content }}"
    (folder / "chat_template.jinja").write_text(TURNS.replace("CONTENT", content))
    images = None
    if name == "smolvlm":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    elif name == "qwen2_5_vl":
        images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 64})
    if images:
        images.save_pretrained(folder)
    return Family(name, folder, model, transformers.AutoTokenizer.from_pretrained(folder), images)


@dataclass
class Family:
    name: str
    folder: Path
    model: transformers.PreTrainedModel
    tokenizer: object
    images: object

    def prompt(self, *parts, **fields):
        """A prompt for `generate` from strings and pictures. A text model gets a word in a picture's place."""
        marker = MARKERS.get(self.name, "picture")
        text = "".join(part if isinstance(part, str) else marker for part in parts)
        pictures = [part for part in parts if not isinstance(part, str) and self.images]
        return {"prompt": text, "multi_modal_data": {"image": pictures}, **fields}

    def reference_inputs(self, prompt):
        text, pictures = prompt["prompt"], prompt["multi_modal_data"]["image"]
        options = prompt.get("mm_processor_kwargs", {})
        if not pictures:
            return dict(self.tokenizer(text, return_tensors="pt"))
        if self.name == "smolvlm":
            processor = transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=16)
            return dict(processor(text=text, images=[pictures], return_tensors="pt", **options))
        # Qwen's whole processor needs torchvision, for video, so the placeholders are repeated here.
        pixels = self.images(pictures, return_tensors="pt", **options)
        first, *rest = text.split("<|image_pad|>")
        counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
        text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        return {**self.tokenizer(text, return_tensors="pt"), **pixels}


@torch.no_grad()
def reference_logprobs(model, inputs, output_ids, *, with_prompt=False):
    """What transformers gives before each of `output_ids`, in one pass with no cache."""
    prompt_ids = inputs["input_ids"]
    token_ids = torch.cat((prompt_ids, torch.tensor([output_ids[:-1]], dtype=torch.long)), 1)
    extras = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    if "image_grid_thw" in extras:
        extras["mm_token_type_ids"] = torch.zeros_like(token_ids)
        extras["mm_token_type_ids"][:, : prompt_ids.shape[1]] = prompt_ids == model.config.image_token_id
    if hasattr(model.model, "rope_deltas"):
        model.model.rope_deltas = None  # left over from the last prompt
    extras = {name: value.to(model.device) for name, value in extras.items()}
    # It would take a generated placeholder for an image, so only its embedding layer sees the generated ids.
    token_ids = token_ids.to(model.device)
    masked = token_ids * (torch.arange(token_ids.shape[1], device=model.device) < prompt_ids.shape[1])
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: token_ids if ids[0] is masked else None):
        logits = model(input_ids=masked, use_cache=False, **extras).logits[0]
    return logits[0 if with_prompt else prompt_ids.shape[1] - 1 :].float().log_softmax(1).cpu().numpy()


def picture(seed, width=84, height=56):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
