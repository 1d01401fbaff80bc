"""These helpers choose between a kernel's Triton and CPU implementations, and move host data to the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from inlaid.kernels import compilation

try:
    import triton
    import triton.language as tl
except ImportError:  # CPU builds of torch come without Triton.
    triton = None
    tl = None

# Tests add "cpu" to run the kernels in Triton's interpreter.
TRITON_DEVICES = {"cuda"} if triton else set()
# CUDA queues this many bytes along with the copy command, which costs less than a pinned buffer.
MAX_INLINE_BYTES = 2**16


def uses_triton(device: torch.device) -> bool:
    return device.type in TRITON_DEVICES


def jit(*do_not_specialize: str) -> Callable[[Callable[..., Any]], Any]:
    """Return the `triton.jit` decorator, or one that does nothing if Triton is missing.

    Name the integer arguments that vary between calls, so that no request triggers a compilation.
    """
    if triton is None:
        return lambda kernel: kernel
    decorator = triton.jit if triton.knobs.runtime.interpret else compilation.Kernel
    return partial(decorator, do_not_specialize=list(do_not_specialize))


@cache
def is_hopper(device: torch.device) -> bool:
    """Return whether the device is a Hopper GPU.

    Later GPUs don't count: the tilings were measured on Hopper, and some later cards have less shared memory.
    A kernel that calls `pdl_wait` may be launched with this result as its `launch_pdl`.
    """
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@jit()
def pdl_wait() -> None:
    """Wait for the previous kernel to end, under programmatic dependent launch (PDL).

    With PDL, a kernel may start before the previous one has ended. Until it calls this, it may touch only weights.
    """
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


@cache
def num_multiprocessors(device: torch.device) -> int:
    """Return the GPU's number of SMs, or a nominal number for Triton's interpreter."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def stage(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the array as a host tensor that `device` can copy from without making the host wait."""
    if device.type == "cpu" or array.nbytes <= MAX_INLINE_BYTES:
        return torch.from_numpy(np.require(array, requirements=("C", "W")))
    # torch keeps a pinned buffer out of reuse until the copies that read it have ended.
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    staged.numpy()[...] = array
    return staged


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy the array to the device without making the host wait."""
    return stage(array, device).to(device, non_blocking=True)
