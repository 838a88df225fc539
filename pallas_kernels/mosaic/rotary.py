"""Head norms, RoPE and the KV write in one kernel. A block takes one KV head's share of a group of rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import HeadNorm, Heads, Projected
from pallas_kernels.mosaic.common import ROW_GROUP, Ref, grouped, load_as, store_to
from pallas_kernels.mosaic.launch import Instructions, call_kernel

Halves = list[jax.Array]  # of a head, for a group of rows, in float32


def rotate_and_store(
    projected: Projected, slots: jax.Array, cache: jax.Array, heads: Heads, uses: Instructions
) -> tuple[jax.Array, jax.Array]:
    """The queries are `grouped`, with anything in their padding."""
    half, page_size, dtype = heads.dim // 2, cache.shape[3], cache.dtype
    halves, shape = (pl.ds(0, half), pl.ds(half, half)), (ROW_GROUP, half)
    # Sixteen threads of one warp hold a row, so its sum needs no shared memory.
    tiling = plgpu.Tiling((shape, (2, half), (half // 16,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def load(ref: Ref) -> Halves:
        return [load_as(ref.at[:, part], layout).astype(jnp.float32) for part in halves]

    def store(ref: Ref, values: Halves) -> None:
        for part, value in zip(halves, values, strict=True):
            store_to(ref.at[:, part], value.astype(dtype))

    def spread(vector: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)

    def load_gains(ref: Ref) -> Halves:
        return [spread(load_as(ref.at[part], layout.reduce(0)).astype(jnp.float32), 1) for part in halves]

    def normed(head: Halves, gains: Halves, norm: HeadNorm) -> Halves:
        squares = (head[0] * head[0] + head[1] * head[1]).sum(axis=1)  # the squares of bfloat16 are exact
        scale = spread(lax.rsqrt(squares + heads.dim * norm.eps) * heads.dim**0.5, 0)
        return [
            (x * scale * gain).astype(dtype).astype(jnp.float32) for x, gain in zip(head, gains, strict=True)
        ]

    def rotary_kernel(
        qkv_ref: Ref, rope_ref: Ref, slots_ref: Ref, gain_refs: Any, cache_ref: Ref, q_ref: Ref, kv_smem: Ref
    ) -> None:
        uses.let_next_start()
        q_gains, k_gains = ([] if ref is None else load_gains(ref) for ref in gain_refs)
        uses.await_inputs()
        first_row, head = lax.axis_index("rows") * ROW_GROUP, lax.axis_index("head")
        rows = pl.ds(first_row, ROW_GROUP)
        slots, (cos, sin) = [slots_ref[first_row + i] for i in range(ROW_GROUP)], load(rope_ref.at[rows])
        queries = [load(qkv_ref.at[rows, head * heads.group + i]) for i in range(heads.group)]
        key, value = (load(qkv_ref.at[rows, heads.query + i * heads.kv + head]) for i in range(2))

        def rotated(head: Halves, gains: Halves, norm: HeadNorm | None) -> Halves:
            a, b = normed(head, gains, norm) if norm else head
            return [a * cos - b * sin, b * cos + a * sin]

        # As `kv_cache.store` explains, a value that is not finite leaves its mark in the key.
        key, finite = rotated(key, k_gains, projected.k_norm), [jnp.abs(x) < jnp.inf for x in value]
        store(kv_smem.at[:, 0], [jnp.where(ok, x, jnp.nan) for ok, x in zip(finite, key, strict=True)])
        store(kv_smem.at[:, 1], [jnp.where(ok, x, 0.0) for ok, x in zip(finite, value, strict=True)])
        uses.share_smem()  # all threads together store each row
        for i, query in enumerate(queries):
            store(q_ref.at[rows, head, i], rotated(query, q_gains, projected.q_norm))
        for i, slot in enumerate(slots):

            @pl.when(slot >= 0)
            def _(i: int = i, slot: jax.Array = slot) -> None:
                cache_ref[lax.div(slot, page_size), :, head, lax.rem(slot, page_size)] = kv_smem[i]

    gains, cache_ref = [norm and norm.weight for norm in projected[2:4]], jax.new_ref(cache)
    q = call_kernel(
        rotary_kernel,
        (projected.qkv, projected.rope, slots, gains, cache_ref),
        jax.eval_shape(lambda qkv: grouped(qkv[:, : heads.query], heads), projected.qkv),
        [plgpu.SMEM((ROW_GROUP, 2, heads.dim), dtype)],
        name="rotary",
        grid={"rows": len(slots) // ROW_GROUP, "head": heads.kv},
        unsafe_no_auto_barriers=True,
    )
    return q, jax.freeze(cache_ref)
