"""Inlaid: a multimodal inference engine. The names here are its whole public API; every submodule is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from inlaid.errors import EngineError, InvalidRequest
from inlaid.gc_pause import gc_paused
from inlaid.outputs import CompletionOutput, Logprob, RequestOutput
from inlaid.sampling_params import SamplingParams

if TYPE_CHECKING:
    from inlaid.async_llm import AsyncLLM
    from inlaid.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineError",
    "InvalidRequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
]

_NEED_TORCH = {"LLM": "inlaid.llm", "AsyncLLM": "inlaid.async_llm"}  # imported on first use, which takes seconds


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'inlaid' has no attribute {name!r}")
    with gc_paused():
        return getattr(import_module(_NEED_TORCH[name]), name)
