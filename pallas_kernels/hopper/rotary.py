"""RoPE and the KV write in one pass. A block takes one row, and gives the bits that `kv_cache.py` does."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import kv_cache
from pallas_kernels.backend import Heads, Projected
from pallas_kernels.hopper.common import THREADS, Ref, await_inputs, call_kernel, grouped, let_next_start


def rotate_and_store(
    projected: Projected, slots: jax.Array, cache: jax.Array, heads: Heads
) -> tuple[jax.Array, jax.Array]:
    """The queries are `grouped`, with anything in their padding."""
    half, page_size = heads.dim // 2, cache.shape[3]
    share, spare = divmod(heads.kv * half, THREADS)
    if projected.q_norm or projected.k_norm or spare or share == 3:  # Mosaic cannot load vectors of three
        q, cache = kv_cache.rotate_and_store(projected, slots, cache, heads)
        return grouped(q, heads), cache
    halves, cache_ref = (pl.ds(0, half), pl.ds(half, half)), jax.new_ref(cache)

    def rotary_kernel(qkv_ref: Ref, rope_ref: Ref, slots_ref: Ref, cache_ref: Ref, q_ref: Ref) -> None:
        let_next_start()
        await_inputs()
        row = lax.axis_index("row")

        def load(ref: Ref) -> list[jax.Array]:
            return [ref[:, part].astype(jnp.float32) for part in halves]

        slot, (cos, sin) = slots_ref[row], load(rope_ref.at[row])
        by_group = qkv_ref.at[row, : heads.query].reshape(heads.kv, heads.group, heads.dim)
        queries = [load(by_group.at[:, i]) for i in range(heads.group)]
        key, value = (load(qkv_ref.at[row, pl.ds(heads.query + i * heads.kv, heads.kv)]) for i in range(2))

        def store(target: Ref, pair: list[jax.Array]) -> None:
            for part, values in zip(halves, pair, strict=True):
                target[:, part] = values.astype(cache.dtype)

        def rotated(a: jax.Array, b: jax.Array) -> list[jax.Array]:
            return [a * cos - b * sin, b * cos + a * sin]

        for i, query in enumerate(queries):
            store(q_ref.at[row, :, i], rotated(*query))

        @pl.when(slot >= 0)
        def _() -> None:
            line = cache_ref.at[lax.div(slot, page_size), :, :, lax.rem(slot, page_size)]
            store(line.at[0], rotated(*key))
            store(line.at[1], [jnp.where(jnp.abs(x) < jnp.inf, x, 0.0) for x in value])

    # A thread's values cannot be broadcast across heads. The layers of a program share this copy.
    rope = jnp.repeat(projected.rope[:, None], heads.kv, axis=1)
    q = call_kernel(
        rotary_kernel,
        (projected.qkv, rope, slots, cache_ref),
        jax.eval_shape(lambda qkv: grouped(qkv[:, : heads.query], heads), projected.qkv),
        grid=(len(slots),),
        grid_names=("row",),
        name="rotary",
        params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),  # no thread reads another's
    )
    return q, jax.freeze(cache_ref)
