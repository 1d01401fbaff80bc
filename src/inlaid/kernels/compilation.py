"""Triton compiles a kernel at its first launch, and so one at a time. With these contexts, a start uses every core."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from inlaid.host.machine import NUM_CORES

try:
    import triton
    import triton.runtime.build
except ImportError:  # CPU builds of torch come without Triton.
    triton = None

_is_compile_only = ContextVar("is_compile_only", default=False)
_pending_kernels: ContextVar[set[Any] | None] = ContextVar("pending_kernels", default=None)


@contextmanager
def compiling_in_parallel(device: torch.device) -> Iterator[None]:
    """Compile this thread's kernels for a GPU in a pool of threads, and wait for them at the end."""
    if device.type != "cuda" or triton is None:
        yield
        return
    pool = _CompilerPool(NUM_CORES, "inlaid-compiler", torch.cuda.set_device, (device,))
    token = _pending_kernels.set(set())
    try:
        with pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _pending_kernels.reset(token)


@contextmanager
def compile_only(enabled: bool = True) -> Iterator[None]:
    """Have this thread's launches compile their kernels, and run nothing. Their outputs keep whatever they held."""
    token = _is_compile_only.set(enabled)
    try:
        yield
    finally:
        _is_compile_only.reset(token)


def wait_for_kernels() -> None:
    """Wait until `compiling_in_parallel` has compiled all that it has been given."""
    pending = _pending_kernels.get()
    while pending:
        pending.pop().result()


class _CompilerPool(ThreadPoolExecutor):
    def submit(self, compile_kernel: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return super().submit(lambda: _loaded(compile_kernel(*arguments, **options)))


def _loaded(compiled: Any) -> Any:
    """Load a compiled kernel, which may take as long again: some versions of Triton build a launcher in C for it."""
    compiled.run  # noqa: B018
    return compiled


def _with_private_result(load_module: Callable[[str, str], Any]) -> Callable[[str, str], Any]:
    """Make Triton's loader of C extensions safe for threads.

    All its launchers have one module name, and when Python loads an extension again, it refills the module that has
    the name. A thread could therefore take the launcher that another thread had just loaded for a different kernel.
    """
    lock = threading.Lock()

    def load_copy(name: str, path: str) -> Any:
        with lock:
            return SimpleNamespace(**vars(load_module(name, path)))

    return load_copy


# The loader is private to Triton. Recent versions have one launcher for all kernels, and can do without this.
if triton and hasattr(triton.runtime.build, "_load_module_from_path"):
    triton.runtime.build._load_module_from_path = _with_private_result(triton.runtime.build._load_module_from_path)

if triton:

    class Kernel(triton.JITFunction):
        """This Triton function heeds `compile_only`."""

        def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
            if _is_compile_only.get():
                return partial(self._compile_only, grid)
            return partial(self.run, grid=grid, warmup=False)

        def _compile_only(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
            compiled = self.run(*arguments, grid=grid, warmup=True, **options)
            pending = _pending_kernels.get()
            if isinstance(compiled, triton.FutureKernel) and pending is not None:
                pending.add(compiled)
            elif compiled is not None:
                _loaded(compiled)
