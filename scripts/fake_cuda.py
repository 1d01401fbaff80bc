"""This module has Inlaid take PyTorch's meta device for a GPU, and notes what would go wrong on a real one.

Import it before Inlaid. No kernel runs and no tensor has values, so it can say nothing of results or of speed.
"""

import contextlib
import re
import traceback
from collections import Counter
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

SOURCE = str(Path(__file__).resolve().parents[1] / "src" / "inlaid")
REWRITES = {
    r'torch\.device\("cuda", int.*': 'torch.device("meta")',
    '"cuda"': '"meta"',
    r"\.is_cuda": ".is_meta",
    ", pin_memory=True": "",
    r"torch\.Generator\(device\)": "torch.Generator()",
}
HOST_VALUE = 5  # Whatever is copied from the device has this value, which is a valid token id.
OPS_OF_ONE_DTYPE = ("linear", "mm", "addmm", "addmm_", "_addmm_activation", "matmul", "index_copy_", "index_add_")


class FakeGpu(TorchDispatchMode):
    """Inside its `with` block, it counts each fault by its kind and place. Set `is_serving` once warm-up has ended."""

    def __init__(self):
        super().__init__()
        self.faults = Counter()
        self.is_serving = False
        self._is_capturing = False
        self._compiled = set()
        _stub_cuda(self._capture)
        triton.JITFunction.run = lambda kernel, *arguments, **options: self._launch(kernel, *arguments, **options)

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        name = op.__name__.split(".")[0]
        if not any(tensor.is_meta for tensor in tensors):
            if self._is_capturing and tensors and options.get("device") == torch.device("meta"):
                self._note("a copy from the host inside a graph")
            return op(*arguments, **options)
        if name in ("to", "item", "is_nonzero"):
            with self:
                return op.decompose(*arguments, **options)
        is_download = name == "_to_copy" and options.get("device") == torch.device("cpu")
        if is_download or name in ("_local_scalar_dense", "equal"):
            if self._is_capturing or (self.is_serving and not options.get("non_blocking")):
                self._note("a wait for the device")
            if is_download:
                return torch.full(tensors[0].shape, HOST_VALUE, dtype=options.get("dtype") or tensors[0].dtype)
            return name == "equal"
        is_upload = name == "copy_" and tensors[0].is_meta and not self._is_capturing
        if not is_upload and any(tensor.ndim and not tensor.is_meta for tensor in tensors):
            self._note(f"{name} on two devices")
        if name in OPS_OF_ONE_DTYPE and len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1:
            self._note(f"{name} on two dtypes")
        return op(*arguments, **options)

    def _launch(self, kernel, *arguments, grid, warmup, **options):
        name = kernel.fn.__name__
        if any(isinstance(value, torch.Tensor) and not value.is_meta for value in (*arguments, *options.values())):
            self._note(f"a host tensor for {name}")
        *_, bind = kernel.device_caches[0]
        _, specialization, launch_options = bind(*arguments, **options)
        key = name, str(specialization), str(launch_options)
        if key not in self._compiled and (self.is_serving or self._is_capturing):
            self._note(f"{name} compiled late")
        self._compiled.add(key)

    @contextlib.contextmanager
    def _capture(self, *_, **__):
        self._is_capturing = True
        try:
            yield
        finally:
            self._is_capturing = False

    def _note(self, fault):
        frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(SOURCE)]
        places = [f"{frame.filename.removeprefix(SOURCE)}:{frame.lineno}" for frame in reversed(frames[-3:])]
        self.faults[f"{fault}, at {' from '.join(places)}"] += 1


def _stub_cuda(capture):
    """Describe an H100 with nothing on it."""

    def returning(value):
        return lambda *_, **__: value

    event = SimpleNamespace(synchronize=returning(None), query=returning(False), elapsed_time=returning(0.0))
    results = {
        "device_count": 1,
        "is_current_stream_capturing": True,
        "mem_get_info": (80 << 30, 80 << 30),
        "get_per_process_memory_fraction": 1.0,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(multi_processor_count=132),
        "current_stream": SimpleNamespace(record_event=returning(event)),
        "Event": event,
        "CUDAGraph": SimpleNamespace(replay=returning(None)),
        **dict.fromkeys(("memory_reserved", "memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats", "graph_pool_handle", "Stream")),
    }
    for name, result in results.items():
        setattr(torch.cuda, name, returning(result))
    torch.cuda.graph = capture
    driver = SimpleNamespace(
        get_current_target=returning(GPUTarget("cuda", 90, 32)),
        get_current_device=returning(0),
        get_current_stream=returning(0),
    )
    triton.runtime.driver.set_active(driver)


def _rewritten_code(loader, name, get_code=SourceFileLoader.get_code):
    if not loader.path.startswith(SOURCE):
        return get_code(loader, name)
    source = loader.get_source(name)
    for pattern, replacement in REWRITES.items():
        source = re.sub(pattern, replacement, source)
    return compile(source, loader.path, "exec", dont_inherit=True)


SourceFileLoader.get_code = _rewritten_code
