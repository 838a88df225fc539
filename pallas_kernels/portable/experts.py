"""Experts in XLA: a loop over tiles of pairs that chose the same one, so that no other is read."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import elementary
from pallas_kernels.portable.dense import by_row_tile, row_sum
from pallas_kernels.quantize import Rows, multiplied, unfused
from pallas_kernels.routing import NOWHERE, Routing, best


class PairTiles(NamedTuple):
    pairs: jax.Array  # [tiles, height]. An empty place has the number of pairs.
    expert: jax.Array  # of each tile
    used: jax.Array  # how many tiles hold any pair


def choose(logits: jax.Array, routing: Routing, live: jax.Array, on_cpu: bool) -> tuple[jax.Array, jax.Array]:
    """The ids and the weights."""
    logits = logits[:, : routing.experts]
    ids = best(logits, routing.k)
    chosen = jnp.take_along_axis(logits, ids, axis=1)

    def softmax(logits: jax.Array) -> jax.Array:
        powers = elementary.exp(logits - logits[:, :1])
        total = row_sum(powers if routing.renormalise else powers[:, routing.k :], on_cpu)
        return powers[:, : routing.k] * (1 / total)

    weights = by_row_tile(
        softmax, chosen if routing.renormalise else jnp.hstack([chosen, logits]), live, on_cpu
    )
    return jnp.where(jnp.arange(len(ids))[:, None] < live, ids, NOWHERE), weights


def pair_tiles(ids: jax.Array, experts: int, height: int) -> PairTiles:
    count = ids.size
    in_order, pairs = lax.sort_key_val(ids.ravel(), jnp.arange(count))
    edges = jnp.searchsorted(in_order, jnp.arange(experts + 1), method="compare_all")
    tiles = (jnp.diff(edges) + height - 1) // height
    ends, tile = jnp.cumsum(tiles), jnp.arange(min(count, count // height + experts))
    expert = jnp.minimum(jnp.searchsorted(ends, tile, side="right", method="compare_all"), experts - 1)
    places = (edges[expert] + (tile - (ends - tiles)[expert]) * height)[:, None] + jnp.arange(height)
    own = jnp.where(places < edges[expert + 1, None], pairs.at[places].get(mode="clip"), count)
    return PairTiles(own, expert, ends[-1])


def of_expert(stacked: jax.Array, expert: jax.Array) -> jax.Array:
    """Sliced as integers, since a CPU would first widen all of a narrow float array."""
    stacked, expert = lax.optimization_barrier((stacked, expert))  # or XLA copies all before the loop
    bits = lax.bitcast_convert_type(stacked, f"u{stacked.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.dynamic_index_in_dim(bits, expert, keepdims=False), stacked.dtype)


def by_expert(f: Callable[..., jax.Array], x: Rows, weights: Any, tiles: PairTiles, count: int) -> jax.Array:
    """`f(some rows, an expert's weights)` for `count` pairs. A row of `x` serves a pair, or a row's pairs."""
    pairs_to_a_row = count // len(jax.tree.leaves(x)[0])

    def of_tile(i: jax.Array) -> jax.Array:
        rows = jax.tree.map(lambda leaf: leaf.at[tiles.pairs[i] // pairs_to_a_row].get(mode="clip"), x)
        return f(rows, jax.tree.map(lambda leaf: of_expert(leaf, tiles.expert[i]), weights))

    def step(i: jax.Array, out: jax.Array) -> jax.Array:
        return out.at[tiles.pairs[i]].set(of_tile(i).astype(jnp.float32), mode="drop")

    tile = jax.eval_shape(of_tile, tiles.used)
    out = jnp.zeros((count, tile.shape[1]), jnp.float32)  # a CPU cannot update bfloat16 in place
    return lax.fori_loop(0, tiles.used, step, out).astype(tile.dtype)


def weighted_sum(results: jax.Array, weights: jax.Array, multiplier: float) -> jax.Array:
    by_row = results.reshape(*weights.shape, -1).astype(jnp.float32)
    terms = unfused(by_row * multiplied(weights, multiplier)[:, :, None])
    return reduce(jnp.add, jnp.unstack(terms, axis=1)).astype(results.dtype)
