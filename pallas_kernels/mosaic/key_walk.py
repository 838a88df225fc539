"""The walk through a sequence's paged keys that all three attention kernels take.

Shared memory holds one block of keys and one of values. Each is fetched while the other is in use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import SEGMENT, Heads, State
from pallas_kernels.mosaic import online_softmax as softmax
from pallas_kernels.mosaic.common import WGMMA_ROWS, Ref
from pallas_kernels.mosaic.online_softmax import BLOCK
from pallas_kernels.mosaic.operands import Tile, as_left, await_copies, commit_copies, tile_memory
from pallas_kernels.mosaic.stored_state import TOP, TOTAL
from pallas_kernels.mosaic.threads import Places, barrier, indices, thread_index

DEPTH = 16  # of one instruction
Mask = Callable[[jax.Array, jax.Array], jax.Array]  # from a block's number and scores to those scores masked


def walk_bytes(heads: Heads, query_rows: int) -> list[int]:
    return [rows * heads.dim * 2 for rows in (query_rows, BLOCK, BLOCK)]


def walk_memory(heads: Heads, query_rows: int) -> list[Any]:
    return [tile_memory(size) for size in walk_bytes(heads, query_rows)]


@dataclass(frozen=True)
class KeyWalk:
    """For 64 rows of queries, of which each warp takes 16."""

    heads: Heads
    cache: Ref
    page_table: Ref
    memory: list[Ref]  # a `walk_memory`

    def _tile(self, index: int) -> Tile:
        memory, dim = self.memory[index], self.heads.dim
        return Tile(memory, memory.shape[0] // (2 * dim), dim, self.cache.dtype)

    @property
    def queries(self) -> Tile:
        """Gather into it before each `attend`."""
        return self._tile(0)

    def fresh(self) -> State:
        return softmax.fresh(self.heads.dim)

    def _products(self, query_row: Any, key_row: Any, keys: int) -> jax.Array:
        scores = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, keys), jnp.float32), softmax.WGMMA)
        for at in range(0, self.heads.dim, DEPTH):
            part = range(at, at + DEPTH)
            left = self.queries.left(query_row, WGMMA_ROWS, part)
            scores = plgpu.mma(scores, left, self._tile(1).right_transposed(key_row, keys, part))
        return scores

    def _score(self, warp: jax.Array) -> jax.Array:
        """It ends with a `barrier`."""
        scores = self._products(warp * 16, 0, BLOCK)
        barrier()
        return scores

    def _first_column(self, warp: jax.Array) -> Any:
        """Of the values that this warp sums."""
        return 0

    def attend(
        self,
        sequence: jax.Array,
        head: jax.Array,
        first: jax.Array,
        last: jax.Array,
        mask: Mask,
        states: tuple[State, State] | None = None,
        after_segment: Callable[[jax.Array, State], State] = lambda segment, folded: folded,
    ) -> State:
        """The fold of the blocks that hold the keys from `first` to `last`. Later keys are read as zeros.

        `states` are the fold of the earlier segments, and the state with which the first one begins.
        `after_segment` is given the fold so far, and returns the one to go on with.
        """
        keys, values, warp = self._tile(1), self._tile(2), thread_index() >> 5
        _, _, kv_heads, page_size, _ = self.cache.shape

        def locate(block: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            """The lines of the cache that hold this thread's keys of a block, and which of them exist."""
            positions = [block * BLOCK + row for row in keys.own_rows()]
            shift = page_size.bit_length() - 1
            pages = [self.page_table[sequence, jnp.minimum(at, last) >> shift] for at in positions]
            lines = [
                (page * 2 * kv_heads + head) * page_size + (at & (page_size - 1))
                for page, at in zip(pages, positions, strict=True)
            ]
            return lines, [at <= last for at in positions]

        def fetch(tile: Tile, lines: list[jax.Array], wanted: list[jax.Array]) -> None:
            further = kv_heads * page_size if tile is values else 0
            tile.gather(self.cache, lines, wanted, further)
            commit_copies()

        def one_block(block: jax.Array, state: State) -> State:
            following = locate(block + 1)
            await_copies(1)
            scores = self._score(warp)
            fetch(keys, *following)
            weights, state = softmax.weigh(state, mask(block, scores), self.heads.log2_scale, keys.dtype)
            await_copies(1)
            acc, left = state.acc, as_left(weights)
            for at in range(0, BLOCK, DEPTH):
                right = values.right(range(at, at + DEPTH), self._first_column(warp), acc.shape[1])
                acc = plgpu.mma(acc, left[:, at : at + DEPTH], right)
            barrier()
            fetch(values, *following)
            return state._replace(acc=acc)

        def one_segment(segment: jax.Array, states: tuple[State, State]) -> tuple[State, State]:
            start, (folded, state) = segment * (SEGMENT // BLOCK), states
            blocks = jnp.maximum(start, begin), jnp.minimum(start + SEGMENT // BLOCK, end)
            folded = softmax.fold(folded, lax.fori_loop(*blocks, one_block, state))
            return after_segment(segment, folded), self.fresh()

        begin, end = lax.div(first, BLOCK), lax.div(last, BLOCK) + 1
        places = locate(begin)
        fetch(keys, *places)
        fetch(values, *places)
        segments = lax.div(first, SEGMENT), lax.div(last, SEGMENT) + 1
        folded, _ = lax.fori_loop(*segments, one_segment, states or (self.fresh(), self.fresh()))
        await_copies(0)
        return folded


def masked(scores: jax.Array, low: Any = None, high: Any = None) -> jax.Array:
    """Keeps the scores of a block's keys from `low` to `high`."""
    # A thread's own part of each key's number moves to the bounds, so that the rest are constants.
    own, key = softmax.index(1) & 6, softmax.index(1) & ~6
    if low is not None:
        scores = jnp.where(key >= low - own, scores, -jnp.inf)
    return scores if high is None else jnp.where(key <= high - own, scores, -jnp.inf)


def tail_places(line_of: Callable[[jax.Array], jax.Array]) -> Places:
    """Of the columns of stored states that hold their maxima and totals."""
    row, column = indices((WGMMA_ROWS, 8))
    return Places(line_of(row), TOP + column)


def store_state(ref: Ref, state: State, acc: Places, tail: Places) -> None:
    acc.write(ref, state.acc)
    top, total = (softmax.per_row(x, tail.lines) for x in state[1:])
    tail.write(ref, jnp.where(tail.columns == TOP, top, total))


def load_state(ref: Ref, acc: Places, tail: Places) -> State:
    values = tail.read(ref)
    top, total = (jnp.where(tail.columns == wanted, values, 0.0).sum(axis=1) for wanted in (TOP, TOTAL))
    return State(acc.read(ref), top, total)
