"""CUDA graphs replay work whose kernels would take longer to launch than to run."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import le

import torch
from torch import Tensor

from inlaid.host.memory import gc_paused

Replay = Callable[[], Tensor]  # its result is valid until the next replay from the same pool
Lengths = tuple[int, ...]  # the length of each input


class GraphPool:
    """A graph pool captures CUDA graphs that share their memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, forward: Callable[[], Tensor]) -> Replay:
        """Capture `forward` in a graph, and return a function that replays it."""
        forward()  # Warm up first, since nothing may compile during a capture.
        graph = torch.cuda.CUDAGraph()
        # A collection could free an earlier engine's graphs, and that would invalidate this capture.
        with gc_paused(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            output = forward()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class PaddedGraphs:
    """Padded graphs run one function on inputs of any length, by padding them with zeros to a captured length."""

    def __init__(self, forward: Callable[..., Tensor], examples: Sequence[Tensor], shapes: Iterable[Lengths]) -> None:
        """Capture `forward` at each of `shapes`. `examples` give each input's dtype, device and other dimensions."""
        pool = GraphPool()
        shapes = sorted(shapes)
        self._input_buffers = [
            example.new_zeros((max_length, *example.shape[1:]))
            for example, max_length in zip(examples, shapes[-1], strict=True)
        ]
        # The graphs share one output buffer. Otherwise each would keep an output of its own.
        output_buffer = torch.empty_like(forward(*self._input_buffers))

        def run(lengths: Lengths) -> Tensor:
            output = forward(*(buffer[:length] for buffer, length in zip(self._input_buffers, lengths, strict=True)))
            return output_buffer[: len(output)].copy_(output)

        # Capture the largest first, so that the rest fit in its memory.
        self._replays = [(lengths, pool.capture(partial(run, lengths))) for lengths in reversed(shapes)]
        self._replays.reverse()

    def run(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """Replay the smallest graph that fits the inputs, or return None if they are too long for all.

        The result is padded too, and is valid until the next run.
        """
        input_lengths = [len(tensor) for tensor in inputs]
        for padded_lengths, replay in self._replays:
            if all(map(le, input_lengths, padded_lengths)):
                for tensor, buffer, padded_length in zip(inputs, self._input_buffers, padded_lengths, strict=True):
                    buffer[: len(tensor)] = tensor
                    buffer[len(tensor) : padded_length].zero_()
                return replay()
        return None
