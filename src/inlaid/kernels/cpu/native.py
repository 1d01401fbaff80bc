"""This module compiles C kernels on first use. Without a C compiler that has OpenMP, a CPU runs the PyTorch forms."""

import contextlib
import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inlaid.host.machine import cache_folder

SOURCE = Path(__file__).with_name("native.c")
FLAGS = ("-O3", "-march=native", "-fPIC")
KERNEL_FLAGS = ("-ffp-contract=fast", "-fopenmp")
CHECKSUM_BYTES = 32
TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_double}
# Each function of native.c has a letter from `TYPES` for each of its arguments.
SIGNATURES = {
    "panel_width": "",
    "gemm": "pppii",
    "gated_delta": "pi",
    "add_norm": "pppppiifi",
    "rotate": "ppppppiiiiiiiiifi",
    "decode_attention": "pppppiiiiiiiiffi",
    "self_attention": "ppiiiii",
}

_lock = threading.Lock()


def kernels_for(tensor: Tensor) -> Any:
    """Return the compiled library if there is one and it can take this tensor, or else None."""
    return library() if tensor.is_cpu and tensor.dtype == torch.float32 else None


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@cache
def library() -> Any:
    """Return native.c as a loaded library, or None if it can't be compiled."""
    return load_library(SOURCE, SIGNATURES, KERNEL_FLAGS)


def load_library(source: Path, signatures: Mapping[str, str], flags: Sequence[str]) -> Any:
    """Return a C file of this folder as a loaded library, or None if it can't be compiled."""
    try:
        with _lock:
            loaded = _load([*shlex.split(os.environ.get("CC") or "cc"), *FLAGS, *flags], source)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logging.getLogger("inlaid").info("%s can't be compiled, so slower code will run: %s", source.name, error)
        return None
    for name, letters in signatures.items():
        function = getattr(loaded, name)
        function.argtypes = [TYPES[letter] for letter in letters]
        function.restype = ctypes.c_int64
    return loaded


def _load(compiler: list[str], source: Path) -> ctypes.CDLL:
    """Load the library from the cache folder, or else compile it and keep it there if the folder is writable."""

    def run_compiler(*arguments: str | Path) -> bytes:
        return subprocess.run([*compiler, *arguments], input=b"", capture_output=True, check=True, timeout=120).stdout

    # Machines may share a home folder, so the name covers the predefined macros, which identify the compiler and this
    # processor's instructions.
    macros = sorted(run_compiler("-dM", "-E", "-x", "c", "-").splitlines())
    sources = [path.read_bytes() for path in sorted(source.parent.glob("*.c"))]
    digest = hashlib.sha256(repr((compiler, macros, source.name, sources)).encode()).hexdigest()
    name = f"kernels-{digest[:16]}-checked.so"
    folder = None
    with contextlib.suppress(OSError, RuntimeError):  # The library isn't there yet, or there is no cache folder.
        folder = cache_folder()
        if _is_whole(folder / name):
            return ctypes.CDLL(str(folder / name))
        logging.getLogger("inlaid").warning("%s is damaged, so the CPU's kernels are compiled again.", folder / name)
    writable_folder = folder if folder and os.access(folder, os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=writable_folder) as build_folder:
        path = Path(build_folder, name)
        run_compiler("-shared", source, "-o", path, "-lm")
        content = path.read_bytes()
        path.write_bytes(content + hashlib.sha256(content).digest())  # The loader ignores what follows a library.
        if writable_folder:
            path = path.replace(writable_folder / name)
        return ctypes.CDLL(str(path))


def _is_whole(path: Path) -> bool:
    """Return whether a cached library ends with its own hash. Loading a truncated one kills the process with SIGBUS."""
    content = path.read_bytes()
    return hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() == content[-CHECKSUM_BYTES:]
