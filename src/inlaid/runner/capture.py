from collections.abc import Callable

import torch
from torch import Tensor

Replay = Callable[[], Tensor]  # its result holds until the next replay from the same pool


class GraphPool:
    """Makes CUDA graphs that share their memory."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Callable[[], Tensor]) -> Replay:
        work()  # nothing may compile during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
