"""Every static size of an engine, settled once at start-up: buckets, lengths and the KV pool."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinfer.engine.limits import Limits
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.eagle_config import EagleConfig
from jaxinfer.options.engine import EngineOptions
from jaxinfer.runtime.budget import Budget
from jaxinfer.runtime.footprint import Footprint, adapter_bytes
from jaxinfer.runtime.placement import Placement, place_layers
from pallas_kernels.adapters import RANK_MULTIPLE
from pallas_kernels.backend import SEGMENT, Backend

MAX_SAMPLED_ROWS = 256
MAX_SCORED_ROWS = 1024
ADAPTER_PIECE_BYTES = 2**23  # about as much of an adapter as one step loads, beside running requests
USEFUL_VERIFY_ROWS = {"cpu": 32, "gpu": 256}  # beyond these, rows cost too much for drafts to pay


class Bucket(NamedTuple):
    """A size and kind of step, which has programs of its own."""

    rows: int
    decode_only: bool
    chunks_only: bool = False  # it has no one-token rows in front, and no kernels for them


@dataclass(frozen=True)
class Layout:
    limits: Limits
    placement: Placement  # of the model's layers
    max_length: int
    length_set_by_pool: bool
    max_logprobs: int
    shares_prefixes: bool  # whether rows read a common prefix together
    decode_buckets: tuple[int, ...]
    prefill_buckets: tuple[int, ...]
    sample_buckets: tuple[int, ...]
    scored_rows: int  # rows in a slice whose logits are only read, which takes less memory than sampling
    adapter_rank: int = 0  # of each slot

    # The seat tables are rounded up, so that engines of similar sizes share their compiled programs.
    @property
    def table_rows(self) -> int:
        return max(64, smallest_fit(self.decode_buckets, self.limits.seats))

    @property
    def table_length(self) -> int:
        return self.max_length + -self.max_length % 2048

    @property
    def buckets(self) -> list[Bucket]:
        decodes = [Bucket(rows, decode_only=True) for rows in self.decode_buckets]
        return decodes + [Bucket(rows, decode_only=False) for rows in self.prefill_buckets]

    @property
    def draft_buckets(self) -> tuple[int, ...]:
        """For a drafter's pass, which has a row for each request."""
        top = min(self.limits.seats, self.sample_buckets[-1])
        return _ladder(self.sample_buckets[0], top)

    def bucket_for(self, rows: int, decode_only: bool) -> Bucket:
        sizes = self.decode_buckets if decode_only else self.prefill_buckets
        return Bucket(smallest_fit(sizes, rows), decode_only)

    def span_capacity(self, bucket: Bucket) -> int:
        return bucket.rows if bucket.decode_only else min(bucket.rows, self.table_rows)


def smallest_fit(buckets: tuple[int, ...], rows: int) -> int:
    return next(bucket for bucket in buckets if bucket >= rows)


def _ladder(first: int, top: int, extra: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Doubles from `first` until it covers `top`."""
    sizes = sorted({first << shift for shift in range(32)} | set(extra))
    return tuple(sizes[: sizes.index(smallest_fit(tuple(sizes), top)) + 1])


class _Steps(NamedTuple):
    """The sizes that follow from the number of seats."""

    seats: int
    rows: int
    decode_buckets: tuple[int, ...]
    prefill_buckets: tuple[int, ...]
    sample_buckets: tuple[int, ...]
    scored_rows: int


def plan_layout(
    options: EngineOptions,
    config: ModelConfig,
    dtype: np.dtype,
    backend: Backend,
    on_cpu: bool,
    memory: int,
    drafts: int = 0,
    drafter: ModelConfig | EagleConfig | None = None,
) -> Layout:
    """Refuses what does not fit in `memory` bytes on each device, before anything is loaded."""
    sizes = _footprint(options, config, dtype, backend, on_cpu, drafts, drafter)
    shares_prefixes = bool(backend.shared_block) and sizes.ranks == 1 and not options.disable_cascade_attn

    def with_seats(seats: int) -> tuple[_Steps, Budget]:
        steps = _plan_steps(options, backend, on_cpu, sizes.length, drafts, seats)
        logit_rows = max(2 * steps.scored_rows, 6 * steps.sample_buckets[-1])
        working = sizes.working(steps.seats, steps.prefill_buckets[-1], logit_rows, shares_prefixes)
        return steps, Budget(options, sizes, steps.seats, working, memory, on_cpu)

    steps, budget = with_seats(options.max_num_seqs or (64 if on_cpu else 256))
    while not options.max_num_seqs and steps.seats > 1 and budget.seats_take_too_much():
        steps, budget = with_seats(steps.seats // 2)
    limits = budget.with_pools(_limits_with_no_pools(options, backend, on_cpu, sizes, steps))
    return Layout(
        limits=limits,
        placement=sizes.placement,
        max_length=min(sizes.length, limits.longest),
        length_set_by_pool=limits.longest < sizes.length,
        max_logprobs=config.vocab_size if options.max_logprobs == -1 else options.max_logprobs,
        shares_prefixes=shares_prefixes,
        decode_buckets=steps.decode_buckets,
        prefill_buckets=steps.prefill_buckets,
        sample_buckets=steps.sample_buckets,
        scored_rows=max(steps.scored_rows, steps.sample_buckets[-1]),
        adapter_rank=sizes.adapter_rank,
    )


def _footprint(
    options: EngineOptions,
    config: ModelConfig,
    dtype: np.dtype,
    backend: Backend,
    on_cpu: bool,
    drafts: int,
    drafter: ModelConfig | EagleConfig | None,
) -> Footprint:
    asked_length = options.max_model_len if options.max_model_len != -1 else None
    if (length := asked_length or config.max_length) > config.max_length:
        raise ValueError(
            f"max_model_len={length} is more than the model's limit of {config.max_length}. Lower it."
        )
    return Footprint(
        config,
        drafter,
        drafts,
        dtype,
        backend,
        shards=options.tensor_parallel_size,
        ranks=options.decode_context_parallel_size,
        length=length,
        page_size=options.block_size or (16 if on_cpu else 64),
        placement=place_layers(config.states, length),
        adapter_slots=options.max_loras * options.enable_lora,
        adapter_rank=(options.max_lora_rank + -options.max_lora_rank % RANK_MULTIPLE) * options.enable_lora,
    )


def _plan_steps(
    options: EngineOptions, backend: Backend, on_cpu: bool, length: int, drafts: int, seats: int
) -> _Steps:
    rows = options.max_num_batched_tokens or (512 if on_cpu else 8192)
    seats = min(seats, rows)
    rows = min(rows, seats * (length + backend.chunk_alignment))

    decode_rows = min(seats * (drafts + 1), rows)
    if options.speculative_config and options.speculative_config.adaptive:
        decode_rows = max(seats, min(decode_rows, USEFUL_VERIFY_ROWS["cpu" if on_cpu else "gpu"]))
    smallest, between = 2 if on_cpu else 8, backend.extra_buckets
    decode_buckets = _ladder(smallest, decode_rows, between)
    prefill_buckets = _ladder(16 if on_cpu else 64, rows)
    sampled_rows = min(64 if on_cpu else MAX_SAMPLED_ROWS, max(rows, smallest))
    sample_buckets = _ladder(smallest, sampled_rows, between if sampled_rows == MAX_SAMPLED_ROWS else ())
    scored_rows = sample_buckets[-1] if on_cpu else min(MAX_SCORED_ROWS, prefill_buckets[-1])
    return _Steps(seats, rows, decode_buckets, prefill_buckets, sample_buckets, scored_rows)


def _limits_with_no_pools(
    options: EngineOptions, backend: Backend, on_cpu: bool, sizes: Footprint, steps: _Steps
) -> Limits:
    whole_adapter = adapter_bytes(sizes.config, sizes.dtype, sizes.adapter_rank)
    return Limits(
        seats=steps.seats,
        step_rows=steps.rows,
        pages=0,
        page_size=sizes.page_size,
        chunk_alignment=backend.chunk_alignment,
        prefix_caching=options.enable_prefix_caching,
        ranks=sizes.ranks,
        segment_pages=SEGMENT // sizes.page_size,
        # A request gets no drafts for a step or two before each, so with a drafter they are rarer.
        snapshot_interval=max(sizes.page_size, (16 if on_cpu else 64) * (4 if sizes.drafts else 1)),
        adapter_slots=sizes.adapter_slots,
        adapter_pieces=min(1 + whole_adapter // ADAPTER_PIECE_BYTES, sizes.config.num_layers),
    )
