"""The shared-memory ring through which a producer warpgroup feeds blocks of paged K and V to consumers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.common import Ref, swizzled
from pallas_kernels.hopper.online_softmax import BLOCK

SLOTS = 2


class Ring(NamedTuple):
    smem: Ref
    full: Ref
    free: Ref

    def open(self) -> None:
        """Each consumer starts by declaring every slot free."""
        for slot in range(SLOTS):
            plgpu.barrier_arrive(self.free.at[slot])

    def close(self) -> None:
        """The producer ends by awaiting the last arrivals, as a block must."""
        for slot in range(SLOTS):
            plgpu.barrier_wait(self.free.at[slot])


def ring_type(shape: tuple[int, ...], dtype: Any, copies: int, consumers: int) -> Ring:
    return Ring(
        swizzled((SLOTS, *shape), dtype),
        plgpu.Barrier(num_arrivals=copies, num_barriers=SLOTS),
        plgpu.Barrier(num_arrivals=consumers, num_barriers=SLOTS),
    )


def kv_ring_types(cache: jax.Array, run: int, consumers: int) -> list[Ring]:
    return [ring_type((BLOCK, cache.shape[-1]), cache.dtype, BLOCK // run, consumers) for _ in "kv"]


def fetch_block(
    cache: Ref,
    pages: Ref,
    head: jax.Array,
    block: jax.Array,
    last: jax.Array,
    rings: list[Ring],
    slot: jax.Array,
    run: int,
    skips: bool = False,
) -> None:
    """Copies `run` keys at a time. Past position `last` it repeats the last run, whose values are finite.

    If it `skips` those runs instead, the ring's values must have been cleared, and so be finite too.
    """
    count, per_page, last_run = BLOCK // run, cache.shape[3] // run, lax.div(last, run)
    runs = [jnp.minimum(block * count + i, last_run) for i in range(count)]
    places = [(pages[lax.div(at, per_page)], pl.ds(lax.rem(at, per_page) * run, run)) for at in runs]
    for kind, ring in enumerate(rings):
        plgpu.barrier_wait(ring.free.at[slot])
        for i, (page, keys) in enumerate(places):
            copy = (
                cache.at[page, kind, head, keys],
                ring.smem.at[slot, pl.ds(i * run, run)],
                ring.full.at[slot],
            )
            if skips and i:
                copy_if(block * count + i <= last_run, *copy)
            else:
                plgpu.copy_gmem_to_smem(*copy)


def copy_if(wanted: jax.Array, source: Ref, target: Ref, barrier: Ref) -> None:
    """The barrier gets its arrival either way."""
    lax.cond(
        wanted,
        lambda: plgpu.copy_gmem_to_smem(source, target, barrier),
        lambda: plgpu.barrier_arrive(barrier),
    )
