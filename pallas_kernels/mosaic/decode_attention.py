"""Paged attention for rows of one token, whose segments are dealt out to the blocks."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Heads, State
from pallas_kernels.mosaic import online_softmax as softmax
from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.common import WGMMA_ROWS, Ref, deal
from pallas_kernels.mosaic.key_walk import (
    KeyWalk,
    load_state,
    masked,
    store_state,
    tail_places,
    walk_bytes,
    walk_memory,
)
from pallas_kernels.mosaic.online_softmax import BLOCK
from pallas_kernels.mosaic.operands import MMA_ROWS
from pallas_kernels.mosaic.stored_state import STATE_WIDTH
from pallas_kernels.mosaic.threads import Places, barrier, indices, launch

WARPS = 4
SCORES = MMA_ROWS, BLOCK + 8  # the spare columns keep rows apart in the memory banks


def resident_blocks(heads: Heads, card: Card) -> int:
    """On one SM. Two keep its memory busy, and more could run out of registers."""
    return min(2, card.blocks_that_fit(sum(walk_bytes(heads, MMA_ROWS)) + SCORES[0] * SCORES[1] * 4))


def _quarters(width: int) -> tuple[jax.Array, jax.Array]:
    """Each element's head and column, where each warp holds 16 heads and a quarter of `width` columns."""
    row, column = indices((WGMMA_ROWS, width // WARPS))
    return row & (MMA_ROWS - 1), (row >> 4) * (width // WARPS) + column


@dataclass(frozen=True)
class _SplitWalk(KeyWalk):
    """For 16 queries. Each warp scores a quarter of the keys, and sums a quarter of the values' columns.

    Between the two, every warp weighs all the scores, so that their sum has the same order as in a chunk.
    """

    scores: Ref

    def fresh(self) -> State:
        return softmax.fresh(self.heads.dim // WARPS)

    def _score(self, warp: jax.Array) -> jax.Array:
        Places(*_quarters(BLOCK)).write(
            self.scores, self._products(0, warp * (BLOCK // WARPS), BLOCK // WARPS)
        )
        barrier()
        return Places(softmax.index(0) & (MMA_ROWS - 1), softmax.index(1)).read(self.scores)

    def _first_column(self, warp: jax.Array) -> Any:
        return warp * (self.heads.dim // WARPS)


def attend_parts(
    q: jax.Array,
    cache: jax.Array,
    page_table: jax.Array,
    work: jax.Array,
    heads: Heads,
    workers: int,
    out_ref: Ref = None,
    shared: jax.Array | None = None,
) -> jax.Array:
    """Each part's stored state. A part that has none writes its row's result to `out_ref`."""
    height, packs = q.shape[2], -(-heads.group // MMA_ROWS)  # a pack is up to 16 heads of one KV head
    each = heads.kv * packs
    workers = min(workers, len(work) * each)

    def decode_kernel(
        q_ref: Ref, cache_ref: Ref, table_ref: Ref, work_ref: Ref, out_ref: Ref, *refs: Any
    ) -> None:
        shared_ref, states_ref, scores_ref, *memory = refs
        walk, worker = _SplitWalk(heads, cache_ref, table_ref, memory, scores_ref), lax.axis_index("worker")
        # The count is read from this block's first entry, so one memory access brings both.
        own_items, item_at = deal(work_ref[lax.div(worker, each), 5] * each, worker, workers)

        @pl.loop(0, own_items)
        def _(nth: jax.Array) -> None:
            part, within = lax.div(item_at(nth), each), lax.rem(item_at(nth), each)
            head, first_head = lax.div(within, packs), lax.rem(within, packs) * MMA_ROWS
            row, sequence, first, last, target = (work_ref[part, i] for i in range(5))

            def line_of(start: jax.Array, at: jax.Array) -> jax.Array:
                """For one of the pack's heads, if the KV head's first is in line `start`."""
                return jnp.where(first_head + at < heads.group, start + first_head + at, -1)

            def places(start: jax.Array) -> tuple[Places, Places]:
                at, column = _quarters(heads.dim)
                tail = tail_places(lambda row: line_of(start, row & (MMA_ROWS - 1)))
                return Places(line_of(start, at), column), tail

            def resume(place: jax.Array) -> State:
                start = head * shared_ref.shape[1] + place
                return lax.cond(place < 0, walk.fresh, lambda: load_state(shared_ref, *places(start)))

            def mask(block: jax.Array, scores: jax.Array) -> jax.Array:
                scores = masked(scores, first - block * BLOCK, last - block * BLOCK)
                # Rows 8 to 15 are often padding. As constants, they cost little.
                return jnp.where(softmax.index(0) & 8 == 0, scores, 0.0) if heads.group <= 8 else scores

            lines = [line_of((row * heads.kv + head) * height, at) for at in walk.queries.own_rows()]
            walk.queries.gather(q_ref, lines, [line >= 0 for line in lines])
            states = None if shared is None else (resume(work_ref[part, 6]), resume(work_ref[part, 7]))
            state = walk.attend(sequence, head, first, last, mask, states)

            def store_own_state() -> None:
                store_state(states_ref, state, *places((target * heads.kv + head) * height))

            def store_result() -> None:
                places(row * heads.query + head * heads.group)[0].write(out_ref, softmax.normalise(state))

            if out_ref is None:
                store_own_state()
            else:
                lax.cond(target < 0, store_result, store_own_state)

    return launch(
        decode_kernel,
        (q, cache, page_table, work, out_ref, shared),
        jax.ShapeDtypeStruct((len(work), heads.kv, height, STATE_WIDTH), jnp.float32),
        [plgpu.SMEM(SCORES, jnp.float32), *walk_memory(heads, MMA_ROWS)],
        name="decode",
        grid={"worker": workers},
    )
