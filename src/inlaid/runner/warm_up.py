"""Warm-up sizes the KV cache from the free memory, and makes a runner that is ready for its first request."""

from collections.abc import Mapping, Sequence

import numpy as np
import psutil
import torch

from inlaid.config import EngineConfig
from inlaid.core.capacity import Capacity
from inlaid.core.prompt import Media, Prompt
from inlaid.core.sampling import ResolvedSampling, pack_logit_bias
from inlaid.core.speculation import MAX_SPECULATING_REQUESTS, MAX_STEP_DRAFTS
from inlaid.core.step import Chunk, NewRequestData, Step
from inlaid.core.token_filter import TokenFilter
from inlaid.host.machine import memory_limit
from inlaid.host.memory import collect_once
from inlaid.kernels.backend import cdiv, uses_triton
from inlaid.kernels.compilation import compile_only, wait_for_kernels
from inlaid.kernels.fp8 import quantize
from inlaid.kernels.sampling.logprobs import MAX_TILE_TOP
from inlaid.layers.caches.kv_cache import layout_of
from inlaid.models.base import Model
from inlaid.models.encoder import EncoderProcessor
from inlaid.models.processing import AudioProcessor, ImageProcessor, MultiModalProcessor, options_by_processor
from inlaid.runner.cache_size import with_blocks
from inlaid.runner.cuda_graphs import CudaGraphRunner, compile_for_graphs
from inlaid.runner.model_runner import ModelRunner

Processors = Mapping[str, MultiModalProcessor]

GIB = 2**30
# On a CPU, the KV cache takes by default this share of the available memory, up to a limit.
CPU_CACHE_SHARE = 0.25
MAX_CPU_CACHE_BYTES = 4 * GIB
GPU_HEADROOM_BYTES = GIB // 2  # This is left for the CUDA graphs and small allocations.
FRAGMENTATION_FACTOR = 1.3  # This allows for the gaps between a step's tensors.


def gpu_budget(device: torch.device, utilization: float) -> int:
    """Return how many bytes torch may have reserved once the engine is running. Ask before loading the weights."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    reserved = torch.cuda.memory_reserved(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(reserved + utilization * allowed, reserved + free - GPU_HEADROOM_BYTES, allowed))


def spare_bytes(device: torch.device, budget: int) -> int:
    """Return how much more this process may take of the device's memory. On a GPU, `budget` is from `gpu_budget`."""
    if device.type == "cuda":
        return budget - torch.cuda.memory_reserved(device)
    return min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)


def start_runner(
    model: Model,
    mm_processors: Processors,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    budget: int,
    min_rank_spare_bytes: int | None = None,
) -> tuple[ModelRunner, Capacity]:
    """Size the KV cache, and return a warmed-up runner with its capacity.

    On a GPU, `budget` is from `gpu_budget`. Every tensor-parallel rank gets a cache of this size, so it must also fit
    in `min_rank_spare_bytes`, which is the least that any other rank has left beside its weights.
    """
    capacity = capacity_without_blocks(model, mm_processors, config, device, dtype)
    rank_limits = [] if min_rank_spare_bytes is None else [min_rank_spare_bytes]
    if device.type == "cuda":
        encoder_calls = _heaviest_encoder_calls(mm_processors, capacity) if config.has_towers else []
        with compile_only():  # A step takes the same memory whether or not its kernels run.
            runner_bytes, step_bytes = _measure_memory(model, config, capacity, device, dtype, encoder_calls)
        wait_for_kernels()
        _capture_tower_graphs(model, config, capacity, device)
        torch.cuda.empty_cache()
        resting_bytes = torch.cuda.memory_reserved(device) + runner_bytes
        free_bytes = min([budget - resting_bytes, *rank_limits]) - step_bytes - GPU_HEADROOM_BYTES
    else:
        free_bytes = min([spare_bytes(device, budget), *rank_limits])
        if config.kv_cache_tokens is None:
            free_bytes = int(min(free_bytes * CPU_CACHE_SHARE, MAX_CPU_CACHE_BYTES))
    max_item_embeds = max((processor.max_paged_embeds for processor in mm_processors.values()), default=0)
    capacity = with_blocks(capacity, config, free_bytes, max_item_embeds)

    runner = ModelRunner(model, capacity, device, dtype)
    if device.type == "cuda":
        if _uses_graphs(config, device) and model.can_capture:
            runner.graphs = CudaGraphRunner(model, runner.batch_builder, runner.kv_cache)
            runner.sampler.capture_graphs()
        # torch's allocator keeps this one segment and carves every step from it. Left alone, it keeps one of each size.
        torch.empty(step_bytes, dtype=torch.uint8, device=device)
        _profile_run(runner, capacity, encoder_calls)  # This proves that the heaviest step fits beside the KV cache.
        collect_once()
    return runner, capacity


def capacity_without_blocks(
    model: Model, mm_processors: Processors, config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> Capacity:
    """Return the limits that don't depend on free memory, with `num_blocks` left at 0."""
    if (config.max_model_len or 0) > model.max_positions:
        raise ValueError(f"max_model_len is {config.max_model_len}, but the model has {model.max_positions} positions.")

    max_item_patches = config.max_encoder_patches
    for processor, overrides in options_by_processor(mm_processors, config.mm_processor_kwargs).items():
        options = processor.resolve_options(overrides)
        if isinstance(processor, ImageProcessor):
            max_item_patches = max(max_item_patches, processor.max_patches(options))
    for processor in mm_processors.values():
        max_item_patches = max(max_item_patches, processor.max_paged_embeds)

    # A decode worker is sent no media, and some models keep their items in the KV cache.
    needs_encoder_cache = config.role != "decode" and any(
        not processor.max_paged_embeds for processor in mm_processors.values()
    )
    has_fp8_kv_cache = config.kv_cache_dtype == "fp8"

    return Capacity(
        max_model_len=config.max_model_len or model.max_positions,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or (8192 if device.type == "cuda" else 2048),
        max_encoder_patches=config.max_encoder_patches,
        max_item_patches=max_item_patches,
        encoder_cache_tokens=config.encoder_cache_tokens if needs_encoder_cache else 0,
        num_blocks=0,
        layout=layout_of(model.cache_specs, config.block_size, dtype, has_fp8_kv_cache),
        has_fp8_kv_cache=has_fp8_kv_cache,
        is_deterministic=config.deterministic,
        max_positions=model.max_positions,
        can_generate=model.can_generate,
        max_loras=config.max_loras if model.adapter_slots else 0,
        adapter_targets=model.adapter_slots.targets() if model.adapter_slots else None,
    )


def prepare_towers(
    model: Model, mm_processors: Processors, config: EngineConfig, capacity: Capacity, device: torch.device
) -> list[list[Media]]:
    """For an encoder worker on a GPU, capture the towers' CUDA graphs, and return the calls that warm it up."""
    if device.type != "cuda" or not config.has_towers:
        return []
    _capture_tower_graphs(model, config, capacity, device)
    return _heaviest_encoder_calls(mm_processors, capacity)


def _capture_tower_graphs(model: Model, config: EngineConfig, capacity: Capacity, device: torch.device) -> None:
    # Padding changes the order of cuBLAS's sums, so deterministic mode has none of these graphs.
    if config.has_towers and _uses_graphs(config, device) and not config.deterministic:
        model.capture_tower_graphs(capacity.max_item_patches)


def _uses_graphs(config: EngineConfig, device: torch.device) -> bool:
    return not config.enforce_eager and config.tensor_parallel_size == 1 and uses_triton(device)


def _heaviest_encoder_calls(mm_processors: Processors, capacity: Capacity) -> list[list[Media]]:
    """Return dummy items for the heaviest call of each encoder. A slice of video costs no more than an image."""
    calls = []
    for processor in mm_processors.values():
        if isinstance(processor, ImageProcessor | AudioProcessor):
            media = processor.dummy_input(capacity.max_item_patches)
            calls.append([media] * cdiv(capacity.max_item_patches, media.num_patches))
        elif isinstance(processor, EncoderProcessor):
            examples = processor.encoder.examples()
            if examples:
                media = processor.media(b"", examples[0])
                max_embeds = min(capacity.max_encoder_patches, capacity.max_num_batched_tokens)
                calls.append([media] * max(1, max_embeds // media.num_embeds))
    return calls


def _measure_memory(
    model: Model,
    config: EngineConfig,
    capacity: Capacity,
    device: torch.device,
    dtype: torch.dtype,
    encoder_calls: Sequence[Sequence[Media]],
) -> tuple[int, int]:
    """Return the bytes that a runner with no KV cache holds, and the bytes to set aside for the heaviest step."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    try:
        runner = ModelRunner(model, capacity, device, dtype)
        # A tiny step comes first, so that cuBLAS's workspace doesn't pin one of the allocator's large segments.
        _dummy_run(runner, ResolvedSampling(max_tokens=1, pooling=None if model.can_generate else "last"), [1])
        _profile_run(runner, capacity, encoder_calls)
        if _uses_graphs(config, device) and model.can_capture:
            compile_for_graphs(model, runner.batch_builder, capacity)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "The GPU has no room for the largest step. Lower max_num_batched_tokens, max_num_seqs, "
            "max_encoder_patches or the largest image (mm_processor_kwargs)."
        ) from error
    torch.cuda.empty_cache()
    resting_bytes = torch.cuda.memory_reserved(device)
    peak_bytes = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    del runner
    torch.cuda.empty_cache()
    return resting_bytes - torch.cuda.memory_reserved(device), int(peak_bytes * FRAGMENTATION_FACTOR)


def _profile_run(runner: ModelRunner, capacity: Capacity, encoder_calls: Sequence[Sequence[Media]]) -> None:
    """Run the heaviest work that admission allows, on the spare block. This also meets nearly every kernel."""
    for items in encoder_calls:
        embeds = runner.encoder_runner.run(items)
        if runner.kv_cache.holds_items and not items[0].encoder:
            for kv in runner.model.project_item_kv(embeds):
                if capacity.has_fp8_kv_cache:
                    quantize(kv)
        del embeds

    # A large top_k and many log-probabilities each sort the vocabulary.
    vocab_size = runner.model.vocab_size
    costliest_sampling = ResolvedSampling(
        max_tokens=1,
        temperature=1,
        top_k=vocab_size - 1,
        repetition_penalty=2,
        logit_bias=pack_logit_bias({0: 1}),
        logprobs=min(vocab_size, MAX_TILE_TOP + 1),
    )
    # As many requests as possible get one token each, and the first of them share the rest of the token budget.
    num_requests = min(capacity.max_num_seqs, capacity.max_num_batched_tokens)
    num_spare_tokens = capacity.max_num_batched_tokens - num_requests
    lengths = []
    for _ in range(num_requests):
        length = min(1 + num_spare_tokens, capacity.max_model_len)
        lengths.append(length)
        num_spare_tokens -= length - 1
    spec = runner.model.pooling_spec
    if spec.is_for_search and not spec.refusal:
        _dummy_run(
            runner, ResolvedSampling(max_tokens=1, pooling="score" if spec.is_reranker else spec.embeds), lengths
        )
    if not capacity.can_generate:
        return
    _warm_up_draft_head(runner, capacity)
    _dummy_run(runner, costliest_sampling, lengths)
    masked_top_p = ResolvedSampling(
        max_tokens=1, temperature=1, top_p=0.5, token_filter=TokenFilter.of(None, (), vocab_size)
    )
    _dummy_run(runner, masked_top_p, [1] * num_requests)
    if runner.graphs is None:  # Attention's kernel depends on the batch's size, and no graph has compiled each.
        for exponent in range(2, num_requests.bit_length()):
            _dummy_run(runner, ResolvedSampling(max_tokens=1), [1] * 2**exponent)
    # With few request slots, a step with drafts has the most samples.
    num_drafts = min(MAX_STEP_DRAFTS, capacity.max_num_batched_tokens - 1, capacity.max_model_len - 1)
    for sampling in (costliest_sampling, masked_top_p):
        _dummy_run(runner, sampling, [1 + num_drafts], num_drafts)


def _warm_up_draft_head(runner: ModelRunner, capacity: Capacity) -> None:
    """Compile the head's attention, which differs from the model's, for the smallest and the largest batch."""
    draft_head = runner.model.draft_head
    if draft_head is None:
        return
    max_requests = min(MAX_SPECULATING_REQUESTS, capacity.max_num_seqs, capacity.max_num_batched_tokens)
    for num_requests in (1, max_requests):
        chunks = _dummy_chunks(runner, ResolvedSampling(max_tokens=1), [1] * num_requests)
        draft_head.draft_logits(runner.batch_builder.build(chunks))


def _dummy_run(runner: ModelRunner, sampling: ResolvedSampling, lengths: Sequence[int], num_drafts: int = 0) -> None:
    """Run one step of dummy chunks, and wait for it."""
    chunks = _dummy_chunks(runner, sampling, lengths, num_drafts)
    new_requests = [NewRequestData(chunk.request_slot, chunk.prompt, sampling, output_ids=[]) for chunk in chunks]
    launched = runner.launch(Step(chunks, new_requests))
    if sampling.token_filter:
        samples = range(len(chunks) * (1 + num_drafts))
        runner.sample(launched, {index: sampling.token_filter.masks((), (), None)[0] for index in samples})
    launched.results()


def _dummy_chunks(
    runner: ModelRunner, sampling: ResolvedSampling, lengths: Sequence[int], num_drafts: int = 0
) -> list[Chunk]:
    """Return chunks of those lengths, drafts included, all on the spare block."""
    return [
        Chunk(
            request_id=index,
            request_name="",
            request_slot=index,
            prompt=Prompt(b"", np.zeros(length, np.int32)),
            sampling=sampling,
            start=0,
            end=length,
            token_ids=[0] * (length - num_drafts),
            tables=runner.kv_cache.dummy_tables(length),
            samples=sampling.pooling is None,
            scored=range(0),
            draft_ids=[0] * num_drafts,
            pooled=range(sampling.first_pooled(length), length if sampling.pooling else 0),
        )
        for index, length in enumerate(lengths)
    ]
