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


def kv_ring_types(cache: jax.Array, consumers: int) -> list[Ring]:
    *_, page_size, dim = cache.shape
    return [ring_type((BLOCK, dim), cache.dtype, BLOCK // page_size, consumers) for _ in "kv"]


def fetch_block(
    cache: Ref,
    pages: Ref,
    head: jax.Array,
    block: jax.Array,
    last: jax.Array,
    rings: list[Ring],
    slot: jax.Array,
) -> None:
    """Past position `last`, the last page is repeated: its keys are masked, and its values finite."""
    page_size = cache.shape[3]
    count, last_page = BLOCK // page_size, lax.div(last, page_size)
    ids = [pages[jnp.minimum(block * count + i, last_page)] for i in range(count)]
    for kind, ring in enumerate(rings):
        plgpu.barrier_wait(ring.free.at[slot])
        for i, page in enumerate(ids):
            target = ring.smem.at[slot, pl.ds(i * page_size, page_size)]
            plgpu.copy_gmem_to_smem(cache.at[page, kind, head], target, ring.full.at[slot])
