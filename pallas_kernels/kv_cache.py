"""RoPE and the write into the paged cache, `[pages, 2, kv_heads, page_size, dim]`."""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Heads


def rotate(x: jax.Array, rope: jax.Array) -> jax.Array:
    """Turn `x[rows, heads, dim]`. Products of bfloat16 are exact in float32, so an FMA changes nothing."""
    cos, sin = jnp.split(rope.astype(jnp.float32)[:, None], 2, axis=-1)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def rotate_and_store(
    qkv: jax.Array, rope: jax.Array, slots: jax.Array, cache: jax.Array, heads: Heads
) -> tuple[jax.Array, jax.Array]:
    """Returns the rotated queries, `[rows, heads.query, dim]`, and the cache."""
    by_head = qkv.reshape(len(qkv), -1, heads.dim)
    q, k, v = jnp.split(by_head, [heads.query, heads.query + heads.kv], axis=1)
    # A masked key has weight 0, but 0 x NaN is NaN: with finite values only, a page's last owner cannot
    # harm its next. The key keeps its NaN, so the request at fault still shows it.
    kv = jnp.concatenate([rotate(k, rope), jnp.where(jnp.isfinite(v), v, 0)], axis=1)

    page_size, slot = cache.shape[3], slots[:, None]
    lines = cache.reshape(-1, heads.dim)
    line = (slot // page_size * 2 * heads.kv + jnp.arange(2 * heads.kv)) * page_size + slot % page_size
    line = jnp.where(slot < 0, len(lines), line)
    lines = lines.at[line].set(kv.view(cache.dtype), mode="drop", unique_indices=True)
    return rotate(q, rope), lines.reshape(cache.shape)
