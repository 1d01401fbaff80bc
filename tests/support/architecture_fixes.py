"""Some default configs and processors in transformers don't fit each other. These are the settings that make them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Fix(NamedTuple):
    """A fix has what a published checkpoint's files would say, and the defaults don't."""

    start: Mapping = {}  # the arguments of the config that is then shrunk
    config: Mapping = {}
    processor: Mapping = {}
    processor_of: str = ""  # the model type whose processor this one uses
    tags: Sequence[str] = ()  # special tokens, which get the ids from 3 on
    plain_tags: Sequence[str] = ()  # added tokens that aren't special
    roles: Mapping[str, str] = {}  # the tokenizer's named tokens
    markers: Mapping[str, tuple[str, str]] = {}  # what the chat template puts around each modality's placeholder


def square(side):
    return {"height": side, "width": side}


def vision(**settings):
    return {"vision_config": settings}


def text(**settings):
    return {"text_config": settings}


def images(**settings):
    return {"image_processor": settings}


def grids(side):
    return {"image_grid_pinpoints": [[side, side], [side, 2 * side], [2 * side, side]]}


VISION_MARKERS = ("<|vision_start|>", "<|vision_end|>")
QWEN = Fix(
    roles={"vision_start_token": VISION_MARKERS[0], "vision_end_token": VISION_MARKERS[1]},
    markers={"image": VISION_MARKERS, "video": VISION_MARKERS},
)
AUDIO_MARKERS = ("<|audio_start|>", "<|audio_end|>")
OMNI = Fix(
    config={"vision_start_token_id": 0},
    roles={
        **QWEN.roles,
        "vision_bos_token": VISION_MARKERS[0],
        "vision_eos_token": VISION_MARKERS[1],
        "audio_start_token": AUDIO_MARKERS[0],
        "audio_bos_token": AUDIO_MARKERS[0],
        "audio_eos_token": AUDIO_MARKERS[1],
    },
    markers={**QWEN.markers, "audio": AUDIO_MARKERS},
)
GLM_MARKERS = {name: (f"<|begin_of_{name}|>", f"<|end_of_{name}|>") for name in ("image", "video")}
GLM = Fix(
    config=text(rope_parameters={"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}),
    roles={
        f"{name}_{edge}_token": token
        for name, markers in GLM_MARKERS.items()
        for edge, token in zip(("start", "end"), markers, strict=True)
    },
    markers=GLM_MARKERS,
)
HYBRID = text(linear_num_key_heads=2, linear_num_value_heads=2, rope_parameters={"mrope_section": [6, 5, 5]})
SMALL_TILES = {"size": {"longest_edge": 448}, "max_image_size": {"longest_edge": 224}}
SMOL = Fix(
    config=vision(patch_size=16),
    processor={"image_seq_len": 49, **images(**SMALL_TILES), "video_processor": SMALL_TILES},
)
NEXT = Fix(config=grids(224), processor=images(**grids(224)))
LATENT = text(num_key_value_heads=2)
GEMMA_ROLES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
MOLMO = Fix(config={"adapter_config": {"vision_feature_layer": [1, 0]}, "image_patch_id": 3}, tags=["<im_patch>"])

FIXES = {
    "aria": Fix(config=vision(patch_size=14)),
    "aya_vision": Fix(processor={"patch_size": 28, **images(size=square(364), max_patches=2)}),
    "cosmos3_edge": QWEN._replace(processor={"return_mm_token_type_ids": True}),
    "cosmos3_omni": QWEN._replace(processor_of="qwen3_vl"),
    "deepseek_ocr2": Fix(config=text(num_experts_per_tok=2, mlp_layer_types=["dense", "sparse"])),
    "dots3_note": Fix(config=LATENT),
    "ernie4_5_vl_moe": Fix(config=text(moe_intermediate_size=[64, 32], moe_num_experts=4, moe_k=2)),
    "exaone4_5": QWEN,
    "fast_vlm": Fix(processor_of="llava"),
    "fun_asr_nano": Fix(config={"adaptor_config": {"hidden_size": 256, "intermediate_size": 64}}),
    "gemma3": Fix(config={"mm_tokens_per_image": 49}, processor={"image_seq_length": 49}, roles=GEMMA_ROLES),
    "glm46v": GLM,
    "glm4v": GLM,
    "glm4v_moe": GLM._replace(processor_of="glm4v"),
    "glm5_next": GLM._replace(config=LATENT),
    "glm_ocr": GLM._replace(config=text(rope_parameters={"mrope_section": [16, 24, 24]}), processor_of="glm46v"),
    "glmga": GLM._replace(processor_of="glm46v"),
    "got_ocr2": Fix(processor=images(size=square(1024))),
    "hunyuan_vl": Fix(
        config=text(head_dim=128, rope_parameters={"mrope_section": [16] * 4}),
        markers={"image": ("<image_start_token>", "<image_end_token>")},
    ),
    "idefics3": SMOL,
    "instructblip": Fix(processor={"num_query_tokens": 32}),
    "internvl": Fix(processor={**images(size=square(448), max_patches=4), "video_processor": {"size": square(448)}}),
    "lfm2_vl": Fix(config=text(layer_types=["conv", "full_attention"])),
    "llava_next": NEXT,
    "llava_next_video": NEXT,
    "llava_onevision": Fix(config=grids(384), processor={"num_image_tokens": 729, **images(**grids(384))}),
    "llava_onevision1_5": QWEN._replace(
        processor={**images(temporal_patch_size=1), "video_processor": {"temporal_patch_size": 1}}
    ),
    "minicpmv4_6": Fix(config=HYBRID | {"insert_layer_id": 0}),
    "minicpmv4_7": Fix(config=HYBRID | {"insert_layer_id": 0}),
    "molmo2": MOLMO,
    "molmo3": MOLMO,
    "musicflamingo": Fix(processor={"feature_extractor": {"feature_extractor_type": "WhisperFeatureExtractor"}}),
    "ovis2": Fix(config={"hidden_size": 256}, processor=images(size=square(224))),
    "paddleocr_vl": QWEN._replace(markers={"image": VISION_MARKERS}),
    "paligemma": Fix(processor=images(image_seq_length=256)),
    "qianfan_ocr": Fix(processor=images(size=square(448), max_patches=4)),
    "qwen2_5_omni_thinker": OMNI._replace(processor_of="qwen2_5_omni"),
    "qwen2_5_vl": QWEN,
    "qwen2_vl": QWEN._replace(config=vision(hidden_size=256)),
    "qwen3_5": QWEN._replace(config=HYBRID),
    "qwen3_5_moe": QWEN._replace(config=HYBRID),
    "qwen3_asr": Fix(plain_tags=["<asr_text>"], roles=OMNI.roles, markers={"audio": AUDIO_MARKERS}),
    "qwen3_omni_moe_thinker": OMNI._replace(processor_of="qwen3_omni_moe"),
    "qwen3_vl": QWEN,
    "qwen3_vl_moe": QWEN._replace(processor_of="qwen3_vl"),
    "qwen4": QWEN,
    "qwen4_moe": QWEN,
    "smolvlm": SMOL,
    "vipllava": Fix(config={"vision_feature_layer": [-2, -1]}, processor={"vision_feature_select_strategy": "default"}),
    "voxtral": Fix(
        tags=[
            *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TRANSCRIBE]"),
            *(f"[SPECIAL_{index}]" for index in range(8, 24)),
            *("[AUDIO]", "[BEGIN_AUDIO]"),
        ]
    ),
}
