"""The least time that the hardware allows: its measured ceilings, and a model's work from its dimensions."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from inlaid.kernels.matmul import prepare_product

WEIGHT_BYTES = 2


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


def measure_ceilings(device: torch.device) -> Ceilings:
    on_gpu = device.type == "cuda"
    size, dtype = (8192, torch.bfloat16) if on_gpu else (2048, torch.float32)
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)  # zeros would run faster than real data
    tuned = prepare_product(right, None, dtype, few_rows=False)
    flops = 2 * size**3 / min(_time(lambda: left @ right.T, on_gpu), _time(lambda: tuned(left), on_gpu))
    data = torch.rand(2**17 if on_gpu else 2**15, 8192, device=device)
    read_time = min(_time(data.sum, on_gpu), _time(lambda: data @ data[0], on_gpu))
    return Ceilings(flops, data.nbytes / read_time)


def _time(work: Callable[[], object], on_gpu: bool) -> float:
    times = []
    for _ in range(11):
        if on_gpu:
            work()  # keeps the device busy while the timed call is launched
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        else:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


class DecoderWork:
    """For a Llama-style config, with 16-bit weights."""

    def __init__(self, config: Any, cache_item_bytes: int) -> None:
        width, layers = config.hidden_size, config.num_hidden_layers
        head_size = getattr(config, "head_dim", None) or width // config.num_attention_heads
        q_width, kv_width = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
        self._body = layers * width * (2 * q_width + 2 * kv_width + 3 * config.intermediate_size)
        self._head = width * config.vocab_size
        self._flops_per_key = 4 * layers * q_width
        self._bytes_per_key = 2 * layers * kv_width * cache_item_bytes
        self.weight_bytes = WEIGHT_BYTES * (self._body + self._head)

    def flops(self, num_prompt: int, num_output: int) -> float:
        num_rows = num_prompt + num_output - 1  # the last token is never fed back
        return (
            2 * self._body * num_rows
            + 2 * self._head * num_output
            + self._flops_per_key * num_rows * (num_rows + 1) / 2
        )

    def cache_bytes(self, num_prompt: int, num_output: int) -> float:
        """What all of a request's decode steps read from the KV cache."""
        return self._bytes_per_key * (num_output - 1) * (num_prompt + num_output / 2)

    def lone_token_time(self, ceilings: Ceilings, num_prompt: int, num_output: int) -> float:
        return (
            self.weight_bytes + self.cache_bytes(num_prompt, num_output) / (num_output - 1)
        ) / ceilings.bytes_per_second

    def request_time(self, ceilings: Ceilings, tower_flops: float, num_prompt: int, num_output: int) -> float:
        arithmetic = (tower_flops + self.flops(num_prompt, num_output)) / ceilings.flops_per_second
        return arithmetic + self.cache_bytes(num_prompt, num_output) / ceilings.bytes_per_second


def qwen_tower_flops(config: Any, side_cells: int) -> float:
    """For a square image."""
    width, merge = config.hidden_size, config.spatial_merge_size
    num_patches, window = (side_cells * merge) ** 2, config.window_size // config.patch_size
    block = width * (4 * width + 3 * config.intermediate_size)
    embedding = width * 3 * config.temporal_patch_size * config.patch_size**2
    merger = width * (width * merge**2 + config.out_hidden_size)  # for each patch
    num_whole, rest = divmod(side_cells * merge, window)
    num_full = len(config.fullatt_block_indexes)
    pairs = num_full * num_patches**2 + (config.depth - num_full) * (num_whole * window**2 + rest**2) ** 2
    return 2 * num_patches * (config.depth * block + embedding + merger) + 4 * width * pairs


def smolvlm_tile_flops(config: Any) -> float:
    vision = config.vision_config
    width, num_patches = vision.hidden_size, (vision.image_size // vision.patch_size) ** 2
    block = width * (4 * width + 2 * vision.intermediate_size + 2 * num_patches)
    ends = width * (3 * vision.patch_size**2 + config.text_config.hidden_size)
    return 2 * num_patches * (vision.num_hidden_layers * block + ends)
