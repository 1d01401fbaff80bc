"""Reads a caller's embeddings as the rows that the model will see."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inlaid.errors import InvalidRequest


def read_rows(value: Any, width: int, dtype: torch.dtype, *, stacked: bool = False) -> np.ndarray:
    """A copy in `dtype`, as integers of the same bits, since NumPy has no bfloat16.

    `value` is [rows, width], perhaps in a batch of one. With `stacked`, it may be [tiles or frames, rows, width].
    """
    tensor = _as_tensor(value)
    shape = list(tensor.shape)
    if tensor.ndim == 3 and (stacked or len(tensor) == 1):
        tensor = tensor.flatten(0, 1)
    if tensor.ndim != 2 or not len(tensor):
        raise InvalidRequest(f"it must be [rows, {width}] with at least one row, not {shape}")
    if tensor.shape[1] != width:
        raise InvalidRequest(f"its rows have a width of {tensor.shape[1]}, but this model needs {width}")
    rows = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if not all(bound.isfinite() for bound in rows.aminmax()):
        row, column = (~rows.isfinite()).nonzero()[0].tolist()
        found = tensor[row, column].item()
        raise InvalidRequest(f"row {row}, column {column} is {found}, which isn't a finite {dtype}")
    return rows.view(torch.int16 if dtype.itemsize == 2 else torch.int32).numpy()


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, np.ndarray) and "float" in value.dtype.name:
        usual = value.dtype.name in ("float16", "float32")
        value = torch.from_numpy(value.astype(value.dtype.name if usual else "float64", order="C"))
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.layout != torch.strided or value.is_meta:
        found = f"{type(value).__name__} of {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
        raise InvalidRequest(f"it must be a dense NumPy or torch array of floats, not a {found}")
    return value.detach()


def split_joined(name: str, entry: Any, merge: int) -> list[Any]:
    """vLLM's form for the Qwen family has every item in one dict: rows end to end, and a grid for each."""
    grids = entry.get(f"{name}_grid_thw") if isinstance(entry, Mapping) else None
    rows = entry.get(f"{name}_embeds") if grids is not None else None
    if not isinstance(grids, np.ndarray | Tensor) or grids.ndim != 2 or len(grids) < 2 or not hasattr(rows, "shape"):
        return [entry]
    ends = np.cumsum(np.prod(grids.tolist(), 1) // merge**2).astype(int).tolist()
    if ends[-1] != len(rows):  # type: ignore[arg-type]
        raise InvalidRequest(f"{name}_embeds has {len(rows)} rows, but its grids call for {ends[-1]}.")  # type: ignore[arg-type]
    each = {**entry, f"{name}_embeds": [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]}  # type: ignore[index]
    for field, values in each.items():
        if not hasattr(values, "__len__") or len(values) != len(grids):
            raise InvalidRequest(f"{field} must have an entry for each of the {len(grids)} grids.")
    return [{field: values[index] for field, values in each.items()} for index in range(len(grids))]
