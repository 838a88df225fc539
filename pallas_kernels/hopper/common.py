"""Pieces that the Hopper kernels share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

Ref = Any  # Pallas has no public type for a kernel's references
WGMMA_ROWS = 64
ROW_GROUP = 8  # swizzled copies start at, and move, whole groups of rows
SKIP_PADDING_FROM = 512  # below this many rows, reading the live count costs more than the padding does


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the layout that the tensor cores and the copy engine both read."""
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(shape[-1] * size * 8)
    transforms = plgpu.TilingTransform((ROW_GROUP, swizzle // size)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def compiler_params(**options: Any) -> plgpu.CompilerParams:
    # approx_math selects the hardware's exp2, which is exact on whole numbers.
    return plgpu.CompilerParams(approx_math=True, **options)


def deal(items: jax.Array, sm: jax.Array, sms: int) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """How many items this SM gets, and its item for each lap. Back and forth, sorted items balance well."""

    def item_at(lap: jax.Array) -> jax.Array:
        return lap * sms + jnp.where(lap & 1, sms - 1 - sm, sm)

    whole_laps = lax.div(items, sms)
    return whole_laps + (item_at(whole_laps) < items).astype(jnp.int32), item_at
