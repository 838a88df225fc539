"""Every static size of an engine, settled once at start-up: buckets, lengths and the KV pool."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from jaxinfer.config import EngineOptions
from jaxinfer.engine.scheduler import Limits
from jaxinfer.models.config import ModelConfig
from pallas_kernels.backend import Backend

logger = logging.getLogger("jaxinfer")

CPU_POOL_BYTES = 2**30
CPU_POOL_LIMIT = 4 * 10**9  # reached only if one request of max_model_len needs it
MAX_POOL_TOKENS = 2**22  # a small model need not fill a large card
MAX_SAMPLED_ROWS = 256
MAX_SCORED_ROWS = 1024


@dataclass(frozen=True)
class Layout:
    limits: Limits
    max_length: int
    length_set_by_pool: bool
    max_logprobs: int
    decode_buckets: tuple[int, ...]
    prefill_buckets: tuple[int, ...]
    sample_buckets: tuple[int, ...]
    scored_rows: int  # rows in a slice whose logits are only read, which takes less memory than sampling

    # The seat tables are rounded up, so that engines of similar sizes share their compiled programs.
    @property
    def table_rows(self) -> int:
        return max(64, self.decode_buckets[-1])

    @property
    def table_length(self) -> int:
        return self.max_length + -self.max_length % 2048


def smallest_fit(buckets: tuple[int, ...], rows: int) -> int:
    return next(bucket for bucket in buckets if bucket >= rows)


def _ladder(first: int, top: int, extra: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Doubles from `first` until it covers `top`."""
    sizes = sorted({first << shift for shift in range(32)} | set(extra))
    return tuple(sizes[: sizes.index(smallest_fit(tuple(sizes), top)) + 1])


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"


def plan_layout(
    options: EngineOptions, config: ModelConfig, dtype: np.dtype, backend: Backend, on_cpu: bool, memory: int
) -> Layout:
    """Refuses what does not fit in `memory` bytes, before anything is loaded."""
    asked_length = options.max_model_len if options.max_model_len != -1 else None
    if asked_length and asked_length > config.max_length:
        raise ValueError(
            f"max_model_len={asked_length} is more than the model's limit of {config.max_length}. Lower it."
        )
    length = asked_length or config.max_length
    page_size = options.block_size or (16 if on_cpu else 64)
    step_rows = options.max_num_batched_tokens or (512 if on_cpu else 8192)
    seats = min(options.max_num_seqs or (64 if on_cpu else 256), step_rows)
    step_rows = min(step_rows, seats * (length + backend.chunk_alignment))

    smallest = 2 if on_cpu else 8
    decode_buckets = _ladder(smallest, seats, (192,) if backend.name == "hopper" else ())
    prefill_buckets = _ladder(16 if on_cpu else 64, step_rows)
    sampled_rows = min(64 if on_cpu else MAX_SAMPLED_ROWS, max(step_rows, smallest))
    sample_buckets = _ladder(smallest, sampled_rows)
    scored_rows = sample_buckets[-1] if on_cpu else min(MAX_SCORED_ROWS, prefill_buckets[-1])

    weight_bytes = sum(map(math.prod, config.tensor_shapes().values())) * dtype.itemsize
    activation_bytes = dtype.itemsize if backend.name == "hopper" else 8
    working_bytes = (
        prefill_buckets[-1] * (10 * config.hidden_size + config.intermediate_size) * activation_bytes
        + max(2 * scored_rows, 6 * sample_buckets[-1]) * config.vocab_size * 4
        + (2 * seats + 64 + config.head_dim) * length * 4
        + 2**28
    )
    page_bytes = 2 * config.num_layers * config.num_kv_heads * config.head_dim * page_size * dtype.itemsize
    room = (memory - weight_bytes - working_bytes) // page_bytes
    more_memory = "Free some memory" if on_cpu else "Raise gpu_memory_utilization"
    if room < 1:
        raise ValueError(
            f"The model does not fit: it needs {_gigabytes(weight_bytes)} for {dtype} weights and "
            f"{_gigabytes(working_bytes)} to work in, and {_gigabytes(memory)} is available. "
            f"{more_memory}, lower max_num_batched_tokens, or use a smaller model."
        )

    pages = options.num_gpu_blocks_override
    if pages is None:
        one_request = -(-length // page_size)
        pages = min(room, max(MAX_POOL_TOKENS // page_size, one_request))
        # Programs are compiled for the pool's size, which should not follow every change in free memory.
        pages = max(pages - pages % (1 << max(0, pages.bit_length() - 6)), min(pages, one_request))
        if on_cpu:
            useful = min(CPU_POOL_BYTES // page_bytes, max(seats, 16) * one_request)
            pages = min(pages, max(useful, one_request), CPU_POOL_LIMIT // page_bytes)
    elif pages > room:
        raise ValueError(
            f"A KV pool of {pages} blocks ({_gigabytes(pages * page_bytes)}) does not fit beside the model. "
            f"Set num_gpu_blocks_override to {room} or less."
        )

    capacity = pages * page_size
    if capacity < length:
        cure = "Raise num_gpu_blocks_override" if on_cpu or options.num_gpu_blocks_override else more_memory
        if asked_length:
            raise ValueError(
                f"The KV pool holds {capacity} tokens, too few for one request of max_model_len={length}. "
                f"{cure}, or lower max_model_len."
            )
        logger.warning(f"max_model_len is {capacity}, all that the KV pool holds. {cure} to get {length}.")

    return Layout(
        limits=Limits(
            seats, step_rows, pages, page_size, backend.chunk_alignment, options.enable_prefix_caching
        ),
        max_length=min(length, capacity),
        length_set_by_pool=capacity < length,
        max_logprobs=config.vocab_size if options.max_logprobs == -1 else options.max_logprobs,
        decode_buckets=decode_buckets,
        prefill_buckets=prefill_buckets,
        sample_buckets=sample_buckets,
        scored_rows=max(scored_rows, sample_buckets[-1]),
    )
