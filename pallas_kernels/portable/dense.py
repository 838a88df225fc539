"""Matmuls and row sums whose bits do not depend on the number of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import elementary
from pallas_kernels.backend import Weight
from pallas_kernels.cpu.matmul import matmul as cpu_matmul
from pallas_kernels.four_bit import FourBit, expanded
from pallas_kernels.quantize import Quantized, Rows, times_scales, unfused

ROW_TILE = 64
STABLE_WIDTH = 32  # XLA's matmuls get whole multiples of this many columns

# Each activation is x times the sigmoid of this. GELU's numbers are sqrt(8 / pi), and 0.044715 times that.
_SIGMOID_INPUTS = {
    "silu": lambda x: x,
    "gelu": lambda x: x * (1.5957691216 + unfused(x * x * 0.0713548163)),
    "clamped": lambda x: unfused(x * 1.702),
}


def matmul(x: jax.Array, w: jax.Array, on_cpu: bool) -> jax.Array:
    """`x[..., m, k]` times `w[..., n, k]`, in float32."""
    if on_cpu:
        return cpu_matmul(x, w)
    width = w.shape[-2]
    w = jnp.pad(w, [(0, 0)] * (w.ndim - 2) + [(0, -width % STABLE_WIDTH), (0, 0)])
    product = jnp.einsum("...mk,...nk->...mn", x, w, precision="highest", preferred_element_type=jnp.float32)
    return product[..., :width]


def project(x: Rows, projection: Weight, on_cpu: bool) -> jax.Array:
    """In float32."""
    product, bias = _product(x, projection, on_cpu), projection.bias
    return product if bias is None else product + bias.astype(jnp.float32)


def _product(x: Rows, projection: Weight, on_cpu: bool) -> jax.Array:
    if not isinstance(x, Quantized):
        values = expanded(projection, x.dtype) if isinstance(projection, FourBit) else projection.weight
        return matmul(x, values, on_cpu)
    assert not isinstance(projection, FourBit)
    weight, _, scale, sums = projection
    assert scale is not None
    if scale.ndim == 2:
        return matmul(times_scales(x.values, x.scale), times_scales(weight, scale), on_cpu)
    if weight.dtype == jnp.int8:  # exact, so in any order
        total = jnp.einsum("mk,nk->mn", x.values, weight, preferred_element_type=jnp.int32)
        if x.zero is not None and sums is not None:
            total -= x.zero.astype(jnp.int32)[:, None] * sums
    else:
        # Or XLA would find the FP8 behind both operands, and use tensor cores whose sums keep fewer bits.
        total = matmul(
            lax.optimization_barrier(x.values.astype(jnp.float32)), weight.astype(jnp.float32), on_cpu
        )
    return unfused(total.astype(jnp.float32) * x.scale[:, None] * scale)


def gated(gate: jax.Array, up: jax.Array, activation: str) -> jax.Array:
    if activation == "clamped":
        gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7) + 1
    return gate * up / (1 + elementary.exp(-_SIGMOID_INPUTS[activation](gate)))


def row_sum(x: jax.Array, on_cpu: bool) -> jax.Array:
    ones = jnp.ones((1 if on_cpu else STABLE_WIDTH, x.shape[-1]), x.dtype)
    return matmul(x.reshape(-1, x.shape[-1]), ones, on_cpu)[:, 0].reshape(*x.shape[:-1], 1)


def by_row_tile(f: Callable[[Any], jax.Array], x: Any, live: jax.Array, on_cpu: bool) -> jax.Array:
    """Apply `f` to the tiles that hold live rows. The trip count is data, so XLA cannot merge the tiles."""
    rows = len(jax.tree.leaves(x)[0])
    if on_cpu and rows <= ROW_TILE:
        return f(x)
    spare = -rows % ROW_TILE
    x = jax.tree.map(lambda leaf: jnp.pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1)), x)

    def of_tile(i: jax.Array) -> jax.Array:
        return f(jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, i * ROW_TILE, ROW_TILE), x))

    def step(i: jax.Array, out: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(out, of_tile(i).astype(jnp.float32), i * ROW_TILE, 0)

    tile = jax.eval_shape(of_tile, live)
    out = jnp.zeros((rows + spare, tile.shape[1]), jnp.float32)  # a CPU cannot update bfloat16 in place
    return lax.fori_loop(0, (live + ROW_TILE - 1) // ROW_TILE, step, out)[:rows].astype(tile.dtype)
