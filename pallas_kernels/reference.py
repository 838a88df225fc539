"""Each op in plain `jax.numpy`: the specification that the backends are tested against.

These make no promise about their bits. Everything is computed in float32 and rounded once.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads


def linear(x: jax.Array, weights: Sequence[jax.Array], out_dtype: DTypeLike) -> jax.Array:
    weight = jnp.concatenate(weights).astype(jnp.float32)
    return jnp.matmul(x.astype(jnp.float32), weight.T, precision="highest").astype(out_dtype)


def swiglu(x: jax.Array, gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.silu(linear(x, [gate], jnp.float32)) * linear(x, [up], jnp.float32)).astype(x.dtype)


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, eps: float
) -> tuple[jax.Array, jax.Array]:
    total = x + residual
    wide = total.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype), total


def attention(qkv: jax.Array, rope: jax.Array, heads: Heads) -> jax.Array:
    """Causal attention over one whole sequence. A row of `rope` is its cosines, then its sines."""
    length = len(qkv)
    by_head = qkv.astype(jnp.float32).reshape(length, -1, heads.dim)
    q, k, v = jnp.split(by_head, [heads.query, heads.query + heads.kv], axis=1)
    cos, sin = jnp.split(rope.astype(jnp.float32)[:, None], 2, axis=-1)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, axis=-1)
        turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        return turned.astype(qkv.dtype).astype(jnp.float32)

    k, v = (jnp.repeat(x, heads.group, axis=1) for x in (rotate(k), v))
    scores = jnp.einsum("qhd,khd->hqk", rotate(q), k, precision="highest") * heads.dim**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    out = jnp.einsum("hqk,khd->qhd", weights, v, precision="highest")
    return out.reshape(length, -1).astype(qkv.dtype)
