"""The three attention kernels that use the tensor cores, as a backend chooses them for one shape of heads."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax

from pallas_kernels.backend import Heads
from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.decode_attention import attend_parts, resident_blocks
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.prefill_attention import plan_prefill, prefill_attention
from pallas_kernels.mosaic.shared_attention import attend_shared


class AttentionKernels(NamedTuple):
    """The last two take the queries, the cache and the page table first."""

    sharers: int  # how many blocks of `attend_slabs` run at once
    plan_chunks: Callable[..., jax.Array]  # (spans, rows)
    attend_chunks: Callable[..., jax.Array]  # (work, sinks): rows outside the work may hold anything
    attend_slabs: Callable[..., jax.Array]  # (placed): the states of a shared plan's slabs


class DecodeKernel(NamedTuple):
    workers: int  # how many of its blocks run at once
    attend_parts: Callable[..., jax.Array]  # (q, cache, page table, work, out_ref, shared, sinks): the states


def mma_attention(heads: Heads, card: Card, uses: Instructions) -> AttentionKernels:
    return AttentionKernels(
        card.sms * resident_blocks(heads, card),
        partial(plan_prefill, heads=heads),
        partial(prefill_attention, heads=heads, uses=uses),
        partial(attend_shared, uses=uses),
    )


def mma_decode(heads: Heads, card: Card, uses: Instructions) -> DecodeKernel:
    workers = card.sms * resident_blocks(heads, card)
    return DecodeKernel(workers, partial(attend_parts, heads=heads, workers=workers, uses=uses))
