"""This module writes checkpoints with a published model's dimensions and no weights, for `load_format="dummy"`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN_SPECIAL_TOKENS = {
    "<|endoftext|>": 151643,
    "<|im_start|>": 151644,
    "<|im_end|>": 151645,
    "<|vision_start|>": 151652,
    "<|vision_end|>": 151653,
    "<|image_pad|>": 151655,
    "<|video_pad|>": 151656,
}
QWEN_ROLES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
QWEN2_5_VL_7B: dict[str, Any] = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "torch_dtype": "bfloat16",
    "transformers_version": "4.41.2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "tie_word_embeddings": False,
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "out_hidden_size": 3584,
        "num_heads": 16,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "window_size": 112,
        "tokens_per_second": 2,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
}
# This template adds no tokens of its own, so a chat is the same work as a prompt.
BARE_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}{% endfor %}"
)
CHATML_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ 'video' if 'video' in part.type else 'image' }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_IMAGE_SETTINGS = {"min_pixels": 3136, "max_pixels": 12845056}
QWEN_GENERATION = {"eos_token_id": [151645, 151643], "repetition_penalty": 1.05, "temperature": 1e-6, "do_sample": True}

QWEN3_DECODER = {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936, "dtype": "bfloat16"}
QWEN3_8B: dict[str, Any] = {
    **QWEN3_DECODER,
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "transformers_version": "4.51.0",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
QWEN3_VL_2B: dict[str, Any] = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "transformers_version": "4.57.0.dev0",
    "tie_word_embeddings": True,
    "text_config": {
        **QWEN3_DECODER,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "max_position_embeddings": 262144,
        "rope_theta": 5e6,
    },
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2048,
        "num_heads": 16,
        "patch_size": 16,
        "deepstack_visual_indexes": [5, 11, 17],
    },
}
QWEN3_VL_8B: dict[str, Any] = {
    **QWEN3_VL_2B,
    "tie_word_embeddings": False,
    "text_config": {
        **QWEN3_VL_2B["text_config"],
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {
        **QWEN3_VL_2B["vision_config"],
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "out_hidden_size": 4096,
        "deepstack_visual_indexes": [8, 16, 24],
    },
}
QWEN3_PROCESSOR = {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
QWEN3_IMAGE_SETTINGS = {**QWEN3_PROCESSOR, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
QWEN3_VIDEO_SETTINGS = {**QWEN3_PROCESSOR, "size": {"shortest_edge": 4096, "longest_edge": 25165824}}
QWEN3_GENERATION = {"eos_token_id": [151645, 151643], "temperature": 0.7, "top_k": 20, "top_p": 0.8, "do_sample": True}

LLAMA_SPECIAL_TOKENS = {"<|begin_of_text|>": 128000, "<|end_of_text|>": 128001, "<|image|>": 128256}
LLAMA_3_2_11B_VISION: dict[str, Any] = {
    "architectures": ["MllamaForConditionalGeneration"],
    "model_type": "mllama",
    "torch_dtype": "bfloat16",
    "transformers_version": "4.45.0.dev0",
    "image_token_index": 128256,
    "text_config": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 40,
        "cross_attention_layers": [3, 8, 13, 18, 23, 28, 33, 38],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "vision_config": {
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "attention_heads": 16,
        "num_hidden_layers": 32,
        "num_global_layers": 8,
        "intermediate_layers_indices": [3, 7, 15, 23, 30],
        "vision_output_dim": 7680,
        "image_size": 560,
        "patch_size": 14,
        "max_num_tiles": 4,
    },
}
LLAMA_IMAGE_SETTINGS = {"size": {"height": 560, "width": 560}, "max_image_tiles": 4}
LLAMA_GENERATION = {"eos_token_id": 128001, "pad_token_id": 128004, "do_sample": False}


def write_qwen2_5_vl_7b(folder: Path) -> None:
    write_settings(folder, QWEN2_5_VL_7B, QWEN_IMAGE_SETTINGS, QWEN_GENERATION)
    (folder / "chat_template.jinja").write_text(BARE_TEMPLATE)
    write_tokenizer(folder, QWEN2_5_VL_7B["vocab_size"], QWEN_SPECIAL_TOKENS, **QWEN_ROLES)


def write_qwen3(folder: Path, config: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
    write_settings(folder, config, QWEN3_IMAGE_SETTINGS, generation, QWEN3_VIDEO_SETTINGS)
    write_tokenizer(folder, 151936, QWEN_SPECIAL_TOKENS, **QWEN_ROLES)


def write_llama_3_2_11b_vision(folder: Path) -> None:
    write_settings(folder, LLAMA_3_2_11B_VISION, LLAMA_IMAGE_SETTINGS, LLAMA_GENERATION)
    write_tokenizer(folder, 128257, LLAMA_SPECIAL_TOKENS, bos_token="<|begin_of_text|>")


def write_settings(
    folder: Path,
    config: Mapping[str, Any],
    preprocessor: Mapping[str, Any],
    generation: Mapping[str, Any],
    video_preprocessor: Mapping[str, Any] | None = None,
) -> None:
    """Write a checkpoint's config files."""
    if video_preprocessor:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video_preprocessor))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    (folder / "generation_config.json").write_text(json.dumps(generation))


def write_tokenizer(folder: Path, vocab_size: int, special_tokens: Mapping[str, int], **roles: Any) -> None:
    """Write a byte-level tokenizer: the 256 bytes, the special tokens at their ids, and a made-up word at every other.

    `roles` go into its config, as in `bos_token="<s>"`.
    """
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"\u0120w{index}" for index in range(256, vocab_size)]
    for token, token_id in special_tokens.items():
        tokens[token_id] = token
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    # Each word is read back as its one token, so that an answer can be given as a prediction.
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "merged_with_next"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **roles}))
