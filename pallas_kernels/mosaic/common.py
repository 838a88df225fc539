"""Pieces that the GPU kernels share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads

Ref = Any  # Pallas has no public type for a kernel's references
THREADS = 128  # of a warpgroup
WGMMA_ROWS = 64
CONSUMERS = 2  # warpgroups that attend to the same keys, each for 64 rows of queries
ROW_GROUP = 8  # swizzled copies start at, and move, whole groups of rows


def grouped(x: jax.Array, heads: Heads) -> jax.Array:
    """`[rows, heads, n]` as `[rows, kv_heads, whole groups of rows, n]`."""
    by_group = x.reshape(len(x), heads.kv, heads.group, -1)
    return jnp.pad(by_group, [(0, 0), (0, 0), (0, -heads.group % ROW_GROUP), (0, 0)])


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the layout that the tensor cores and the copy engine both read."""
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * size * 8)
    transforms = plgpu.TilingTransform((ROW_GROUP, swizzle // size)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load_as(ref: Ref, layout: Any) -> jax.Array:
    """From global memory straight into a register layout."""
    index: list[Any] = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def store_to(ref: Ref, value: jax.Array) -> None:
    """From any register layout. JAX 0.12 refuses a plain store that is not of the fastest kind."""
    if jax.__version_info__ < (0, 12):
        ref[...] = value
    else:
        plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined]


def deal(items: jax.Array, sm: jax.Array, sms: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """How many items this SM gets, and a function that gives its nth.

    Items are dealt back and forth over the SMs, which balances the load if they are sorted by size.
    """

    def item_at(nth: jax.Array) -> jax.Array:
        return nth * sms + jnp.where(nth & 1, sms - 1 - sm, sm)

    whole_rounds = lax.div(items, sms)
    return whole_rounds + (item_at(whole_rounds) < items).astype(jnp.int32), item_at
