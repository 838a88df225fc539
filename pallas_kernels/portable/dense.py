"""Matmuls and row sums whose bits do not depend on the number of rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

ROW_TILE = 64
STABLE_WIDTH = 32  # on a CPU, columns past the last multiple of this are summed in an order that varies


def matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x[..., m, k]` times `w[..., n, k]`, in float32."""
    width = w.shape[-2]
    w = jnp.pad(w, [(0, 0)] * (w.ndim - 2) + [(0, -width % STABLE_WIDTH), (0, 0)])
    product = jnp.einsum("...mk,...nk->...mn", x, w, precision="highest", preferred_element_type=jnp.float32)
    return product[..., :width]


def row_sum(x: jax.Array) -> jax.Array:
    ones = jnp.ones((STABLE_WIDTH, x.shape[-1]), x.dtype)
    return matmul(x.reshape(-1, x.shape[-1]), ones)[:, 0].reshape(*x.shape[:-1], 1)


def by_row_tile(
    f: Callable[[jax.Array], jax.Array], x: jax.Array, live: jax.Array, on_cpu: bool
) -> jax.Array:
    """Apply `f` to the tiles that hold live rows. The trip count is data, so XLA cannot merge the tiles."""
    rows = len(x)
    if on_cpu and rows <= ROW_TILE:
        return f(x)
    x = jnp.pad(x, [(0, -rows % ROW_TILE), (0, 0)])
    tile = jax.eval_shape(f, x[:ROW_TILE])

    def step(i: jax.Array, out: jax.Array) -> jax.Array:
        result = f(lax.dynamic_slice_in_dim(x, i * ROW_TILE, ROW_TILE))
        return lax.dynamic_update_slice_in_dim(out, result.astype(jnp.float32), i * ROW_TILE, 0)

    out = jnp.zeros((len(x), tile.shape[1]), jnp.float32)  # a CPU cannot update bfloat16 in place
    return lax.fori_loop(0, (live + ROW_TILE - 1) // ROW_TILE, step, out)[:rows].astype(tile.dtype)
