"""The kernel that folds the softmax states of a row's parts, first to last, into its result."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import EMPTY, Heads, State
from pallas_kernels.hopper import online_softmax as softmax
from pallas_kernels.hopper.common import (
    THREADS,
    Ref,
    await_inputs,
    call_kernel,
    compiler_params,
    grouped,
    let_next_start,
)

STATE_WIDTH = THREADS  # one value for each thread of the folding block
FEW_ROWS = 16  # up to here latency decides the time, and beyond it bandwidth


def fold_parts(states: State, parts: jax.Array, heads: Heads, out_ref: Ref, fewest: int) -> None:
    """Writes the results of the rows that have at least `fewest` parts."""
    # A block keeps several loads in flight: of one head's parts if rows are few, else of several heads.
    unroll, together = (16, 1) if len(parts) <= FEW_ROWS else (3, math.gcd(heads.group, 4))

    def fold_kernel(
        acc_ref: Ref, top_ref: Ref, total_ref: Ref, parts_ref: Ref, out_ref: Ref, _: None
    ) -> None:
        let_next_start()
        await_inputs()
        row, first_head = lax.axis_index("row"), lax.axis_index("heads") * together
        first, count = parts_ref[row, 0], parts_ref[row, 1]
        kv_head, within = lax.div(first_head, heads.group), lax.rem(first_head, heads.group)

        def spread(value: Any) -> jax.Array:
            layout = plgpu.Layout.WG_STRIDED((STATE_WIDTH,), vec_size=1)
            return plgpu.layout_cast(jnp.full((STATE_WIDTH,), value, jnp.float32), layout)

        def load(part: jax.Array, head: int) -> State:
            at = first + jnp.minimum(part, count - 1), kv_head, within + head
            # Past the last part, an empty maximum gives that part a weight of exactly zero.
            return State(
                acc_ref[at], spread(jnp.where(part < count, top_ref[at], EMPTY)), spread(total_ref[at])
            )

        def some_parts(lap: jax.Array, folded: list[State]) -> list[State]:
            loaded = [[load(lap * unroll + i, head) for i in range(unroll)] for head in range(together)]
            return [reduce(softmax.fold, own, state) for own, state in zip(loaded, folded, strict=True)]

        @pl.when(count >= fewest)
        def fold_row() -> None:
            empty = [State(spread(0), spread(EMPTY), spread(0)) for _ in range(together)]
            for head, state in enumerate(
                lax.fori_loop(0, lax.div(count + (unroll - 1), unroll), some_parts, empty)
            ):
                out_ref[row, first_head + head] = softmax.normalise(state).astype(out_ref.dtype)

    call_kernel(
        fold_kernel,
        (*states, parts, out_ref),
        None,
        grid=(len(parts), heads.query // together),
        grid_names=("row", "heads"),
        name="fold",
        params=compiler_params(),
    )


def normalise(state: State, heads: Heads, dtype: Any) -> jax.Array:
    """Through the fold kernel, whose reciprocal is not XLA's."""
    acc, top, total = (grouped(field, heads) for field in state)
    acc = jnp.pad(acc, [(0, 0)] * 3 + [(0, STATE_WIDTH - heads.dim)])
    row = jnp.arange(len(acc))
    parts = jnp.stack([row, jnp.ones_like(row)], axis=1)
    out_ref = jax.new_ref(lax.empty((len(acc), heads.query, STATE_WIDTH), dtype))
    fold_parts(State(acc, top[..., 0], total[..., 0]), parts, heads, out_ref, fewest=1)
    return jax.freeze(out_ref)[:, :, : heads.dim]
