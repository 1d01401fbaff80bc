"""Finds a checkpoint's family by its architecture string, and loads it."""

from typing import Any

import torch

from inlaid.config import EngineConfig
from inlaid.layers.weights import Weights
from inlaid.models.base import Model
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.qwen2_5_vl import Qwen25VL
from inlaid.models.smolvlm import SmolVLM
from inlaid.models.text import Llama, Qwen2, Qwen3

FAMILIES: dict[str, type[Model]] = {
    "Idefics3ForConditionalGeneration": SmolVLM,
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen2_5_VLForConditionalGeneration": Qwen25VL,
    "Qwen3ForCausalLM": Qwen3,
}
DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def find_family(checkpoint: Checkpoint) -> type[Model]:
    architectures = checkpoint.raw_config.get("architectures") or []
    if checkpoint.raw_config.get("quantization_config"):
        raise ValueError(f"{checkpoint.name} is quantised, which isn't supported.")
    for architecture in architectures:
        if architecture in FAMILIES:
            return FAMILIES[architecture]
    found = f"the architecture {', '.join(architectures)}" if architectures else "no architecture in its config.json"
    raise ValueError(f"{checkpoint.name} has {found}. Supported: {', '.join(FAMILIES)}.")


def choose_device(name: Any) -> torch.device:
    if name in ("auto", None):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_dtype(name: Any, checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if name in ("auto", None):
        stored = checkpoint.config.dtype or checkpoint.config.get_text_config().dtype
        name = stored if device.type == "cuda" and stored else "float32"
    if (dtype := DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise ValueError(f"dtype must be 'auto', 'bfloat16', 'float16' or 'float32', not {name!r}.")
    return dtype


def load_model(checkpoint: Checkpoint, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Model:
    family = find_family(checkpoint)
    readers = None
    if config.load_format != "dummy":
        renamed = ((family.tensor_name(name), read) for name, read in checkpoint.tensor_readers().items())
        readers = {name: read for name, read in renamed if name is not None}
    weights = Weights(readers, device, dtype)
    model = family(checkpoint, weights)
    weights.check_all_taken()
    return model
