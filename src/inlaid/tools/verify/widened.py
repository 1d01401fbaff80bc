"""A quantised model's reference is `transformers` on the wide numbers that its weights stand for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from inlaid.config import EngineConfig
from inlaid.layers.quantization.loader import QuantizedLoader
from inlaid.layers.quantization.matrix import Rounding
from inlaid.layers.quantization.registry import ROUNDINGS
from inlaid.models.base import Model
from inlaid.models.checkpoint import Checkpoint


class WidenedWeights:
    """This class gives a checkpoint's tensors as the engine's model has them, but wide and by their stored names."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, model: Model) -> None:
        self._checkpoint = checkpoint
        self._rounding = ROUNDINGS[config.quantization] if config.quantization else None
        self._rounded_tensors: Mapping[str, bool] = model.rounded_tensors
        self._tensor_name = model.tensor_name

    def load_into(self, auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
        """Return the model that one of `transformers`' classes builds from these weights."""
        for section in (config, config.get_text_config()):
            for name in ("quantization_config", "compression_config"):
                vars(section).pop(name, None)
        # An auto class needs a folder, from which it would read the quantised tensors.
        model_class = auto_class._model_mapping[type(config)] if hasattr(auto_class, "_model_mapping") else auto_class
        if model_class.config_class is not type(config):
            config = config.get_text_config()
        return model_class.from_pretrained(
            None, config=config, state_dict=self._state_dict(dtype), dtype=dtype, use_kernels=False
        )

    def _state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        loaders = self._checkpoint.tensor_loaders()
        if self._checkpoint.stored_format:
            loaders = self._checkpoint.stored_format.join(loaders)
        state = {}
        for name, load in loaders.items():
            is_transposed = self._rounded_tensors.get(self._tensor_name(name) or "")
            if self._rounding and is_transposed is not None:
                state[name] = _rounded(load(), self._rounding, is_transposed).to(dtype)
            elif isinstance(load, QuantizedLoader):
                state[name] = load().to(dtype)
            else:
                state[name] = load()
        return state


def _rounded(tensor: Tensor, rounding: Rounding, is_transposed: bool) -> Tensor:
    weight = tensor.mT if is_transposed else tensor
    rounded = rounding.quantize(weight.flatten(0, -2)).dequantize().reshape(weight.shape)
    return rounded.mT.contiguous() if is_transposed else rounded
