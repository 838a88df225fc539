"""The kernels that fold the stored softmax states of a row's parts, first to last."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import EMPTY, Heads, State
from pallas_kernels.mosaic import online_softmax as softmax
from pallas_kernels.mosaic.common import THREADS, Ref, grouped
from pallas_kernels.mosaic.head_sizes import acc_width
from pallas_kernels.mosaic.launch import Instructions, call_kernel
from pallas_kernels.mosaic.stored_state import TOP, TOTAL, packed

FEW_ROWS = 16  # up to here latency decides the time, and beyond it bandwidth
BLOCKS_OF_ROWS = 64  # most rows need no fold, so beyond this many a block looks at several


def _spread(value: Any) -> jax.Array:
    layout = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
    return plgpu.layout_cast(jnp.full((THREADS,), value, jnp.float32), layout)


def _own_columns(heads: Heads) -> Any:
    """A block folds one column of a head for each of its threads."""
    return pl.ds(lax.axis_index("columns") * THREADS if heads.dim > THREADS else 0, THREADS)


def _fold_rows(
    name: str,
    find: Callable[..., Ref],
    finish: Callable[..., None],
    inputs: Any,
    parts: jax.Array,
    heads: Heads,
    fewest: int,
    uses: Instructions,
    at_once: int = 3,
) -> None:
    """Folds the rows that have at least `fewest` parts. A head is a KV head and a place in its group.

    `find(refs, part, *head)` is a stored state, and `finish(refs, row, *head, state)` takes a fold.
    Where rows are many, a block loads `at_once` parts of each of its heads.
    """
    # A block keeps several loads in flight: of one head's parts if rows are few, else of several heads.
    unroll, together = (16, 1) if len(parts) <= FEW_ROWS else (at_once, math.gcd(heads.group, 4))
    each, width = math.gcd(len(parts), max(1, len(parts) // BLOCKS_OF_ROWS)), acc_width(heads.dim)

    def fold_row(refs: Any, row: jax.Array, first: jax.Array, count: jax.Array) -> None:
        first_head = lax.axis_index("heads") * together
        kv_head, within = lax.div(first_head, heads.group), lax.rem(first_head, heads.group)

        def load(part: jax.Array, head: int) -> State:
            ref = find(refs, first + jnp.minimum(part, count - 1), kv_head, within + head)
            # Past the last part, an empty maximum gives that part a weight of exactly zero.
            top = jnp.where(part < count, ref[width + TOP], EMPTY)
            return State(ref[_own_columns(heads)], _spread(top), _spread(ref[width + TOTAL]))

        def some_parts(nth: jax.Array, folded: list[State]) -> list[State]:
            loaded = [[load(nth * unroll + i, head) for i in range(unroll)] for head in range(together)]
            return [reduce(softmax.fold, own, state) for own, state in zip(loaded, folded, strict=True)]

        empty = [State(_spread(0), _spread(EMPTY), _spread(0)) for _ in range(together)]
        folds = lax.fori_loop(0, lax.div(count + (unroll - 1), unroll), some_parts, empty)
        for head, state in enumerate(folds):
            finish(refs, row, kv_head, within + head, state)

    def fold_kernel(refs: Any, parts_ref: Ref, _: None) -> None:
        uses.let_next_start()
        uses.await_inputs()

        @pl.loop(0, each)
        def one_row(i: jax.Array) -> None:
            row = lax.axis_index("rows") * each + i
            first, count = parts_ref[row, 0], parts_ref[row, 1]
            pl.when(count >= fewest)(lambda: fold_row(refs, row, first, count))

    grid = {"rows": len(parts) // each, "heads": heads.query // together, "columns": width // THREADS}
    call_kernel(fold_kernel, (inputs, parts), None, name=name, grid=grid)


def fold_parts(
    states: jax.Array,
    parts: jax.Array,
    heads: Heads,
    out_ref: Ref,
    sinks: jax.Array | None,
    fewest: int,
    uses: Instructions,
) -> None:
    """Writes the results of the rows that have at least `fewest` parts."""

    def find(refs: Any, *at: jax.Array) -> Ref:
        return refs[0].at[at]

    def finish(refs: Any, row: jax.Array, kv_head: jax.Array, within: jax.Array, state: State) -> None:
        (_, out_ref, sinks_ref), head = refs, kv_head * heads.group + within
        sink = None if sinks_ref is None else _spread(sinks_ref[head].astype(jnp.float32))
        out_ref[row, head, _own_columns(heads)] = softmax.normalise(state, sink).astype(out_ref.dtype)

    _fold_rows("fold", find, finish, (states, out_ref, sinks), parts, heads, fewest, uses)


def fold_shared(
    states: jax.Array,
    listed: jax.Array,
    parts: jax.Array,
    resume: jax.Array,
    heads: Heads,
    uses: Instructions,
) -> jax.Array:
    """Adds, where `resume` expects it, the fold of each row that has several of the `listed` states."""

    def find(refs: Any, part: jax.Array, kv_head: jax.Array, within: jax.Array) -> Ref:
        states_ref, listed_ref, _ = refs
        return states_ref.at[kv_head, listed_ref[part] + within]

    def finish(refs: Any, row: jax.Array, kv_head: jax.Array, within: jax.Array, state: State) -> None:
        states_ref, _, resume_ref = refs
        ref, width = states_ref.at[kv_head, resume_ref[row, 1] + within], acc_width(heads.dim)
        ref[_own_columns(heads)] = state.acc
        ref[width + TOP], ref[width + TOTAL] = state.top.max(), state.total.max()

    states_ref = jax.new_ref(states)
    inputs = states_ref, listed, resume
    _fold_rows("fold_shared", find, finish, inputs, parts, heads, fewest=2, uses=uses, at_once=6)
    return jax.freeze(states_ref)


def normalise(
    state: State, heads: Heads, dtype: Any, sinks: jax.Array | None, uses: Instructions
) -> jax.Array:
    """Through the fold kernel, whose reciprocal is not XLA's."""
    row = jnp.arange(len(state.acc))
    parts = jnp.stack([row, jnp.ones_like(row)], axis=1)
    out_ref = jax.new_ref(lax.empty((len(row), heads.query, acc_width(heads.dim)), dtype))
    fold_parts(grouped(packed(state), heads), parts, heads, out_ref, sinks, fewest=1, uses=uses)
    return jax.freeze(out_ref)[:, :, : heads.dim]
