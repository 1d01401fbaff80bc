"""Tensors that arrive as base64."""

import io
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from inlaid.errors import InvalidRequest
from inlaid.inputs.sources import decode_base64

TORCH_MAGIC = (b"PK\x03\x04", b"\x80\x02\x8a")


def read_tensor(payload: Any, *, allow_torch: bool) -> Tensor | np.ndarray:
    """From safetensors with one tensor, `.npy` or, if allowed, what `torch.save` writes."""
    if not isinstance(payload, str):
        raise InvalidRequest(f"it must be base64 text, not {type(payload).__name__}")
    content = decode_base64(payload)
    is_torch = content.startswith(TORCH_MAGIC)
    if is_torch and not allow_torch:
        raise InvalidRequest("it is from torch.save, which needs --allow-torch-tensors. Send safetensors or .npy")
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return _read_npy(content)
        if is_torch:
            return _read_torch(content)
        [tensor] = safetensors.torch.load(content).values()
        return tensor
    except Exception as error:  # three parsers, with many types each
        reason = str(error).partition("\n")[0]
        raise InvalidRequest(f"it must be one tensor, as safetensors or .npy: {reason}") from error


def _read_npy(content: bytes) -> np.ndarray:
    """Unlike `np.load`, this allocates nothing on the header's word."""
    file, npy = io.BytesIO(content), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    return np.frombuffer(content, dtype, offset=file.tell()).reshape(shape, order="F" if is_fortran else "C")


def _read_torch(content: bytes) -> Tensor:
    with torch.sparse.check_sparse_tensor_invariants():
        tensor = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.nbytes > len(content):
        raise ValueError("it isn't a dense tensor")
    return tensor
