"""Qwen3.5 and Gemma 4 are subjects whose layers keep more than one kind of cache."""

from pathlib import Path
from typing import Any

import torch
import transformers

from inlaid.tools.bench.floor import gemma4_tower_flops, qwen3_tower_flops
from inlaid.tools.bench.shapes import (
    QWEN3_IMAGE_SETTINGS,
    QWEN3_VIDEO_SETTINGS,
    QWEN_ROLES,
    write_settings,
    write_tokenizer,
)
from inlaid.tools.bench.subjects import IMAGE_SIDE, QwenVL, Subject
from inlaid.tools.bench.work import DecoderWork, gemma4_work, qwen3_5_work

QWEN3_5_TOKENS = {
    "<|endoftext|>": 248044,
    "<|im_start|>": 248045,
    "<|im_end|>": 248046,
    "<|vision_start|>": 248053,
    "<|vision_end|>": 248054,
    "<|image_pad|>": 248056,
    "<|video_pad|>": 248057,
}
QWEN3_5_DECODER = {
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
QWEN3_5_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
QWEN3_5_9B: dict[str, Any] = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "transformers_version": "4.57.0.dev0",
    "text_config": {
        **QWEN3_5_DECODER,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    "vision_config": {**QWEN3_5_TOWER, "out_hidden_size": 4096},
}
QWEN3_5_27B: dict[str, Any] = {
    **QWEN3_5_9B,
    "text_config": {
        **QWEN3_5_DECODER,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "vision_config": {**QWEN3_5_TOWER, "out_hidden_size": 5120},
}
QWEN3_5_35B: dict[str, Any] = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "transformers_version": "4.57.0.dev0",
    "text_config": {
        **QWEN3_5_DECODER,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "vision_config": {**QWEN3_5_TOWER, "out_hidden_size": 2048},
}
QWEN3_5_GENERATION = {"eos_token_id": [248046, 248044], "do_sample": True, "top_k": 20, "top_p": 0.95}

GEMMA4_TOKENS = {
    "<pad>": 0,
    "<eos>": 1,
    "<bos>": 2,
    "<|image>": 255999,
    "<|audio>": 256000,
    "<|image|>": 258880,
    "<|audio|>": 258881,
    "<image|>": 258882,
    "<audio|>": 258883,
    "<|video|>": 258884,
}
GEMMA4_26B: dict[str, Any] = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "dtype": "bfloat16",
    "transformers_version": "5.5.0.dev0",
    "audio_config": None,
    "tie_word_embeddings": True,
    "text_config": {
        "vocab_size": 262144,
        "max_position_embeddings": 262144,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
    },
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "standardize": True,
        "use_clipped_linears": False,
    },
}
GEMMA4_IMAGE_SETTINGS = {"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3}
GEMMA4_GENERATION = {"eos_token_id": 1, "pad_token_id": 0, "do_sample": True, "top_k": 64, "top_p": 0.95}


class Qwen35(QwenVL):
    """This subject is Qwen3.5-9B."""

    published_config = QWEN3_5_9B
    has_draft_head = True
    grid_side = 32
    tower_flops = staticmethod(qwen3_tower_flops)
    opening = tuple(QWEN3_5_TOKENS[f"<|{name}|>"] for name in ("vision_start", "image_pad", "vision_end"))
    num_opening_tokens = grid_side**2 + 2
    text_architecture: str | None = "Qwen3_5ForCausalLM"

    def write(self, folder: Path) -> None:
        write_settings(folder, self.published_config, QWEN3_IMAGE_SETTINGS, QWEN3_5_GENERATION, QWEN3_VIDEO_SETTINGS)
        # Without an `auto_map`, this model's own tokenizer class would be used, and would cut up the made-up words.
        vocab_size = self.published_config["text_config"]["vocab_size"]
        write_tokenizer(folder, vocab_size, QWEN3_5_TOKENS, auto_map={}, **QWEN_ROLES)

    def work(self) -> tuple[DecoderWork, float]:
        return qwen3_5_work(self.config.text_config), self.image_work(IMAGE_SIDE, IMAGE_SIDE).tower_flops


class LargeQwen35(Qwen35):
    """This subject is Qwen3.5-27B, which fits a card of 24 GB only in 4 bits."""

    published_config = QWEN3_5_27B
    num_requests = 32


class Qwen35Moe(Qwen35):
    """This subject is Qwen3.5-35B-A3B."""

    published_config = QWEN3_5_35B
    num_requests = 128
    text_architecture = "Qwen3_5MoeForCausalLM"


class Gemma4(Subject):
    """This subject is Gemma 4 26B-A4B."""

    published_config = GEMMA4_26B
    grid_side = 16  # of an image, in pooled patches
    num_requests = 128
    opening = tuple(GEMMA4_TOKENS[name] for name in ("<bos>", "<|image>", "<|image|>", "<image|>"))
    num_opening_tokens = grid_side**2 + 3

    def write(self, folder: Path) -> None:
        write_settings(folder, self.published_config, GEMMA4_IMAGE_SETTINGS, GEMMA4_GENERATION)
        write_tokenizer(folder, self.published_config["text_config"]["vocab_size"], GEMMA4_TOKENS, bos_token="<bos>")

    def work(self) -> tuple[DecoderWork, float]:
        tower_flops = gemma4_tower_flops(self.config, self.grid_side**2)
        return gemma4_work(self.published_config["text_config"]), tower_flops

    def load_reference(self) -> Any:
        config = transformers.AutoConfig.from_pretrained(self.folder)  # Inlaid has rearranged `self.config`.
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
