"""Paged causal attention in XLA, with one arithmetic for prefill and decode.

Keys are cut at absolute positions into blocks, and blocks into segments. Each segment runs its own online
softmax, and segments are folded first to last. The running maximum is a whole number in log2 units, so
every rescale is exact, and a block that is wholly masked changes nothing.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import elementary
from pallas_kernels.backend import EMPTY, SEGMENT, Heads, State
from pallas_kernels.kv_cache import FP8
from pallas_kernels.portable.dense import matmul, row_sum
from pallas_kernels.quantize import unfused
from pallas_kernels.spans import KeyRanges, QueryTiles

BLOCK = 64
TOKENS = 16  # in a tile of queries
LANES = 16  # tiles that are worked on at once


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """XLA's `exp2` is not exact on whole numbers."""
    return (jnp.maximum(exponent + 127, 0).astype(jnp.int32) << 23).view(jnp.float32)


def fold(state: State, part: State) -> State:
    top = jnp.maximum(state.top, part.top)
    old, new = _power_of_two(state.top - top), _power_of_two(part.top - top)
    return State(state.acc * old + part.acc * new, top, state.total * old + part.total * new)


def normalise(state: State, sinks: jax.Array | None = None) -> jax.Array:
    """The state's last two axes are the query heads and their values."""
    total = state.total
    if sinks is not None:
        total += unfused(
            elementary.exp2(unfused(sinks.astype(jnp.float32) * math.log2(math.e))[:, None] - state.top)
        )
    return state.acc * (1 / total)


def attend(
    q: jax.Array,
    cache: jax.Array,
    page_table: jax.Array,
    tiles: QueryTiles,
    out: jax.Array,
    heads: Heads,
    finish: Callable[[State], jax.Array],
) -> jax.Array:
    """Fill the rows of `out` that `tiles` cover."""
    (rows, _, dim), window = q.shape, heads.window
    _, _, kv_heads, page_size, _ = cache.shape
    group, piece_keys = heads.group, min(page_size, BLOCK)
    scaled = q.astype(jnp.float32) * heads.log2_scale
    pieces, dtype = cache.reshape(-1, piece_keys, dim), FP8 if cache.dtype.itemsize == 1 else q.dtype
    column = jnp.zeros((LANES, kv_heads, TOKENS * group, 1), jnp.float32)
    fresh = State(jnp.zeros((LANES, kv_heads, TOKENS * group, dim), jnp.float32), column + EMPTY, column)

    def some_tiles(nth: jax.Array, out: jax.Array) -> jax.Array:
        tile = jnp.minimum(nth * LANES + jnp.arange(LANES), tiles.used - 1)
        sequence, row, first, last, first_key = (field[tile][:, None] for field in tiles[:5])
        row, position = row + jnp.arange(TOKENS), first + jnp.arange(TOKENS)
        queries = scaled.at[row].get(mode="clip").reshape(LANES, TOKENS, kv_heads, group, dim)
        queries = queries.swapaxes(1, 2).reshape(LANES, kv_heads, -1, dim)
        own = jnp.repeat(position, group, axis=1)[:, None, :, None]
        lowest = first_key[:, None, :, None]
        if window:
            lowest = jnp.maximum(lowest, own - window + 1)
        first_block, blocks = first_key.min() // BLOCK, last.max() // BLOCK + 1

        def load(block: jax.Array, kind: int) -> jax.Array:
            at = jnp.minimum(block * BLOCK + jnp.arange(0, BLOCK, piece_keys), last)[:, None]
            page = page_table[sequence[:, None], at // page_size]
            head = (page * 2 + kind) * kv_heads + jnp.arange(kv_heads)[:, None]
            piece = head * (page_size // piece_keys) + at % page_size // piece_keys
            stored = pieces.at[piece].get(mode="clip")
            return stored.view(dtype).astype(jnp.float32).reshape(LANES, kv_heads, BLOCK, dim)

        def one_block(block: jax.Array, state: State) -> State:
            key = block * BLOCK + jnp.arange(BLOCK)
            visible = (lowest <= key) & (key <= own)
            scores = jnp.where(visible, matmul(queries, load(block, 0), on_cpu=False), -jnp.inf)
            top = jnp.maximum(state.top, jnp.ceil(scores.max(-1, keepdims=True)))
            weights = elementary.exp2(scores - top)
            return fold(
                state,
                State(matmul(weights, load(block, 1).mT, on_cpu=False), top, row_sum(weights, on_cpu=False)),
            )

        def one_segment(segment: jax.Array, state: State) -> State:
            start = segment * (SEGMENT // BLOCK)
            end = jnp.minimum(blocks, start + SEGMENT // BLOCK)
            return fold(state, lax.fori_loop(jnp.maximum(start, first_block), end, one_block, fresh))

        state = lax.fori_loop(first_key.min() // SEGMENT, last.max() // SEGMENT + 1, one_segment, fresh)
        by_token = (x.reshape(LANES, kv_heads, TOKENS, group, -1).swapaxes(1, 2) for x in state)
        result = finish(State(*(x.reshape(LANES, TOKENS, heads.query, -1) for x in by_token)))
        target = jnp.where(position <= last, row, rows)
        return out.at[target].set(result, mode="drop")

    return lax.fori_loop(0, (tiles.used + LANES - 1) // LANES, some_tiles, out)


def attend_ranges(
    q: jax.Array, cache: jax.Array, page_table: jax.Array, ranges: KeyRanges, heads: Heads
) -> State:
    real = ranges.first <= ranges.last
    order = jnp.argsort(jnp.where(real, -ranges.last, 1))
    last = ranges.last[order]
    tiles = QueryTiles(ranges.sequence[order], order, last, last, ranges.first[order], real.sum())
    out = jnp.zeros((len(order), heads.query, heads.dim + 2), jnp.float32)
    whole_state = partial(jnp.concatenate, axis=-1)
    out = attend(q[ranges.row], cache, page_table, tiles, out, replace(heads, window=None), whole_state)
    return State(*jnp.split(out, [heads.dim, heads.dim + 1], axis=-1))
