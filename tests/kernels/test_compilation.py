"""Kernels compile side by side before their first launch. Triton's real compiler runs, for a GPU that isn't there."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from inlaid.kernels import compilation
from tests.support.harness import ROOT

PROGRAM = """
import threading
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from inlaid.kernels import backend, compilation
from inlaid.kernels.activation import activate

loading_threads = []
launches = []
both_are_loading = threading.Barrier(2, timeout=60)


def build_launcher(source, metadata):
    loading_threads.append(threading.current_thread())
    both_are_loading.wait()
    return lambda *arguments: launches.append(metadata.name)


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=build_launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
            load_binary=lambda *arguments: (1, 1, 32, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
)
backend.TRITON_DEVICES.add("cpu")
torch.cuda.set_device = lambda device: None
compilation.NUM_CORES = 2
x = torch.zeros(2, 64)

with compilation.compiling_in_parallel(torch.device("cuda")):
    with compilation.compile_only():
        for activation in ("gelu", "swiglu", "gelu"):
            activate(x, activation)
    compilation.wait_for_kernels()
    assert len(set(loading_threads) - {threading.current_thread()}) == 2
    assert launches == []
    activate(x, "gelu")
activate(x, "swiglu")
assert launches == ["activate_kernel"] * 2
assert len(loading_threads) == 2
"""


def test_kernels_compile_and_load_together_and_run_only_when_asked(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, cwd=ROOT / "src", check=True)


LAUNCHER = """
#include <Python.h>
static PyObject *launch(PyObject *module, PyObject *arguments) { return PyLong_FromLong(NUMBER); }
static PyMethodDef methods[] = {{"launch", launch, METH_VARARGS, ""}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, methods};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }
"""


def test_each_kernel_keeps_its_own_launcher_when_others_are_loaded(tmp_path, monkeypatch):
    """Kernels with the same arguments share a launcher's file, so a file is loaded many times, by many threads."""
    pytest.importorskip("triton")
    if not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("needs gcc and Python's headers")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def load(number):
        source = LAUNCHER.replace("NUMBER", str(number))
        return compilation.triton.runtime.build.compile_module_from_src(source, "launcher")

    numbers = [1, 2, 3] * 20
    with ThreadPoolExecutor(3) as threads:
        launchers = list(threads.map(load, numbers))
    assert [launcher.launch() for launcher in launchers] == numbers
