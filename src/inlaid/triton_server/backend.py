"""The class that Triton's Python backend loads. `execute` only hands requests over, so they share batches."""

import asyncio
import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import aclosing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb_utils

from inlaid.errors import EngineError, InvalidRequest
from inlaid.triton_server.answers import TensorLLM
from inlaid.triton_server.repository import read_settings
from inlaid.triton_server.tensors import OUTPUTS, Tensors

CANCEL_CHECK_SECONDS = 0.1  # Triton can only be asked


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        _check_numpy()
        self._is_decoupled = pb_utils.using_decoupled_model_transaction_policy(json.loads(arguments["model_config"]))
        self._llm = TensorLLM(*read_settings(Path(arguments["model_repository"])))
        self._open: set[Future[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="inlaid-triton", daemon=True)
        self._thread.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            # Copies, since Triton takes its memory back once this returns.
            arrays = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            serving = self._serve(Tensors(arrays), request.get_response_sender())
            self._open.add(future := asyncio.run_coroutine_threadsafe(serving, self._loop))
            future.add_done_callback(self._open.discard)

    def is_ready(self) -> bool:
        return self._llm.is_running

    def finalize(self) -> None:
        self._llm.close()  # which ends each open request with an error
        wait(self._open.copy())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _serve(self, tensors: Tensors, sender: Any) -> None:
        task = asyncio.ensure_future(self._answer(tensors, sender))
        while not (await asyncio.wait([task], timeout=CANCEL_CHECK_SECONDS))[0]:
            if sender.is_cancelled():
                task.cancel()
        last = _failure("The request was cancelled.", "CANCELLED") if task.cancelled() else task.result()
        sender.send(last, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def _answer(self, tensors: Tensors, sender: Any) -> Any:
        """Sends all but the last response, and returns that."""
        is_streaming, held, reason = self._is_decoupled and tensors.scalar("stream"), "", ""
        try:
            async with aclosing(self._llm.answer(tensors)) as pieces:
                async for text, reason in pieces:
                    held += text
                    if is_streaming and held and not reason:
                        sender.send(_response(held, reason))
                        held = ""
            return _response(held, reason)
        except InvalidRequest as error:
            return _failure(str(error), "INVALID_ARG")
        except EngineError as error:
            return _failure(str(error), "INTERNAL" if self._llm.is_running else "UNAVAILABLE")
        except Exception as error:  # Triton would wait for a response for ever
            pb_utils.Logger.log_error(f"A request failed: {error!r}")
            return _failure("The backend failed.", "INTERNAL")


def _response(*texts: str) -> Any:
    arrays = (np.array([text.encode(errors="replace")], object) for text in texts)
    return pb_utils.InferenceResponse([pb_utils.Tensor(*pair) for pair in zip(OUTPUTS, arrays, strict=True)])


def _failure(message: str, code: str) -> Any:
    error = pb_utils.TritonError(message.encode(errors="replace").decode(), getattr(pb_utils.TritonError, code))
    return pb_utils.InferenceResponse([], error)


def _check_numpy() -> None:
    """A stub that was built for NumPy 1 misreads NumPy 2's arrays, and then every output is empty."""
    probe = torch.arange(3, dtype=torch.int32)
    if pb_utils.Tensor.from_dlpack("probe", probe).as_numpy().tolist() != probe.tolist():
        raise RuntimeError(f"This build of Triton can't pass NumPy {np.__version__}'s arrays. Install 'numpy<2'.")
