"""Checkpoints with a published model's dimensions and no weights, for `load_format="dummy"`."""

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
BARE_TEMPLATE = (  # it adds no tokens of its own, so a chat is the same work as a prompt
    "{% for part in messages[0].content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
)
QWEN_IMAGE_SETTINGS = {"min_pixels": 3136, "max_pixels": 12845056}
QWEN_GENERATION = {"eos_token_id": [151645, 151643], "repetition_penalty": 1.05, "temperature": 1e-6, "do_sample": True}


def write_qwen2_5_vl_7b(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(QWEN2_5_VL_7B))
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_IMAGE_SETTINGS))
    (folder / "generation_config.json").write_text(json.dumps(QWEN_GENERATION))
    (folder / "chat_template.jinja").write_text(BARE_TEMPLATE)
    write_tokenizer(folder, QWEN2_5_VL_7B["vocab_size"], QWEN_SPECIAL_TOKENS)


def write_tokenizer(folder: Path, vocab_size: int, special_tokens: Mapping[str, int]) -> None:
    """A byte-level tokenizer: the 256 bytes, the special tokens at their ids, and a made-up word at every other."""
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"\u0120w{index}" for index in range(256, vocab_size)]
    for spelling, token_id in special_tokens.items():
        spellings[token_id] = spelling
    tokenizer = Tokenizer(models.BPE({spelling: index for index, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
