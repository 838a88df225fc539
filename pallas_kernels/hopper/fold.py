"""The kernels that fold the softmax states of a row's parts, first to last."""

import math
from collections.abc import Callable
from functools import partial, reduce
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


def _fold_in_order(
    state_refs: State,
    place: Callable[[jax.Array, int], tuple[Any, ...]],
    count: jax.Array,
    unroll: int,
    together: int,
) -> list[State]:
    """The fold of `count` parts, for several heads. `place` says where a part's state for a head is."""

    def spread(value: Any) -> jax.Array:
        layout = plgpu.Layout.WG_STRIDED((STATE_WIDTH,), vec_size=1)
        return plgpu.layout_cast(jnp.full((STATE_WIDTH,), value, jnp.float32), layout)

    def load(part: jax.Array, head: int) -> State:
        at = place(jnp.minimum(part, count - 1), head)
        acc, top, total = (ref[at] for ref in state_refs)
        # Past the last part, an empty maximum gives that part a weight of exactly zero.
        return State(acc, spread(jnp.where(part < count, top, EMPTY)), spread(total))

    def some_parts(lap: jax.Array, folded: list[State]) -> list[State]:
        loaded = [[load(lap * unroll + i, head) for i in range(unroll)] for head in range(together)]
        return [reduce(softmax.fold, own, state) for own, state in zip(loaded, folded, strict=True)]

    empty = [State(spread(0), spread(EMPTY), spread(0)) for _ in range(together)]
    return lax.fori_loop(0, lax.div(count + (unroll - 1), unroll), some_parts, empty)


def _for_rows_with_parts(
    name: str, body: Callable[..., None], inputs: Any, parts: jax.Array, heads: Heads, fewest: int
) -> None:
    """Calls `body(refs, row, KV head, first head of its group, first part, fold)` in blocks of its own."""
    # A block keeps several loads in flight: of one head's parts if rows are few, else of several heads.
    unroll, together = (16, 1) if len(parts) <= FEW_ROWS else (4, math.gcd(heads.group, 4))
    each = math.gcd(len(parts), max(1, len(parts) // 64))  # most rows need nothing, so a block checks several

    def fold_kernel(refs: Any, parts_ref: Ref, _: None) -> None:
        let_next_start()
        await_inputs()
        first_row, first_head = lax.axis_index("rows") * each, lax.axis_index("heads") * together
        kv_head, within = lax.div(first_head, heads.group), lax.rem(first_head, heads.group)

        @pl.loop(0, each)
        def one_row(i: jax.Array) -> None:
            first, count = parts_ref[first_row + i, 0], parts_ref[first_row + i, 1]
            fold = partial(_fold_in_order, count=count, unroll=unroll, together=together)
            pl.when(count >= fewest)(lambda: body(refs, first_row + i, kv_head, within, first, fold))

    grid: dict[str, Any] = {
        "grid": (len(parts) // each, heads.query // together),
        "grid_names": ("rows", "heads"),
    }
    call_kernel(fold_kernel, (inputs, parts), None, name=name, params=compiler_params(), **grid)


def fold_parts(states: State, parts: jax.Array, heads: Heads, out_ref: Ref, fewest: int) -> None:
    """Writes the results of the rows that have at least `fewest` parts."""

    def body(
        refs: Any, row: jax.Array, kv_head: jax.Array, within: jax.Array, first: jax.Array, fold: Any
    ) -> None:
        state_refs, out_ref = refs
        for head, state in enumerate(
            fold(state_refs, lambda part, head: (first + part, kv_head, within + head))
        ):
            out_ref[row, kv_head * heads.group + within + head] = softmax.normalise(state).astype(
                out_ref.dtype
            )

    _for_rows_with_parts("fold", body, (states, out_ref), parts, heads, fewest)


def fold_shared(states: State, listed: jax.Array, parts: jax.Array, resume: jax.Array, heads: Heads) -> State:
    """Adds, where `resume` expects it, the fold of each row that has several of the `listed` states."""

    def body(
        refs: Any, row: jax.Array, kv_head: jax.Array, within: jax.Array, first: jax.Array, fold: Any
    ) -> None:
        state_refs, listed_ref, resume_ref = refs
        target = resume_ref[row, 1] + within
        folded = fold(state_refs, lambda part, head: (kv_head, listed_ref[first + part] + within + head))
        for head, state in enumerate(folded):
            for ref, value in zip(state_refs, (state.acc, state.top.max(), state.total.max()), strict=True):
                ref[kv_head, target + head] = value

    state_refs = State(*map(jax.new_ref, states))
    _for_rows_with_parts("fold_shared", body, (state_refs, listed, resume), parts, heads, fewest=2)
    return State(*map(jax.freeze, state_refs))


def normalise(state: State, heads: Heads, dtype: Any) -> jax.Array:
    """Through the fold kernel, whose reciprocal is not XLA's."""
    acc, top, total = (grouped(field, heads) for field in state)
    acc = jnp.pad(acc, [(0, 0)] * 3 + [(0, STATE_WIDTH - heads.dim)])
    row = jnp.arange(len(acc))
    parts = jnp.stack([row, jnp.ones_like(row)], axis=1)
    out_ref = jax.new_ref(lax.empty((len(acc), heads.query, STATE_WIDTH), dtype))
    fold_parts(State(acc, top[..., 0], total[..., 0]), parts, heads, out_ref, fewest=1)
    return jax.freeze(out_ref)[:, :, : heads.dim]
