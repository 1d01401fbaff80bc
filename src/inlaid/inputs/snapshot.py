"""Copies what a caller might change once its call has returned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image as pillow

from inlaid.parts import Embeds, Image, Video


def snapshot(value: Any) -> Any:
    copied = _copy(value)
    wait_for_callers_stream()
    return copied


def wait_for_callers_stream() -> None:
    """Intake reads a tensor on the default CUDA stream, which doesn't wait for work on another."""
    if torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream():
        torch.cuda.current_stream().synchronize()


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    # An image that is still in its file would have to be decoded here, on the caller's thread.
    if isinstance(value, np.ndarray | bytearray) or (isinstance(value, pillow.Image) and not getattr(value, "tile", 0)):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) is int else _copy(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Embeds):
        return replace(value, tensor=_copy(value.tensor))
    if isinstance(value, Image | Video):
        return replace(value, source=_copy(value.source))
    return value
