"""One log-softmax for every backend and bucket, with ranks and the likeliest tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.engine.engine import NOT_FINITE
from jaxinfer.runtime.step_rows import Targets
from pallas_kernels import elementary

_GROUP = 64  # top-k first compares the maxima of groups of this many logits


class Report(NamedTuple):
    value: jax.Array
    rank: jax.Array  # or NOT_FINITE, if the logits hold NaN or +inf, or nothing but -inf
    top_ids: jax.Array
    top_values: jax.Array


def row_sums(terms: Sequence[jax.Array]) -> list[jax.Array]:
    """The sums of several integer arrays, as columns. Asked for together, they take a GPU one kernel."""
    if jax.default_backend() == "cpu":
        return [term.sum(1, keepdims=True) for term in terms]
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    totals = lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (1,))
    return [total[:, None] for total in totals]


def total_weight(weights: jax.Array) -> jax.Array:
    """Row sums of values in [0, 1], as three fixed-point digits: integers add up in any order."""
    base = 2.0 ** (30 - weights.shape[1].bit_length())
    digits, rest = [], weights
    for _ in range(3):
        digit = jnp.floor(rest * base)
        digits.append(digit.astype(jnp.int32))
        rest = rest * base - digit
    high, middle, low = (total.astype(jnp.float32) for total in row_sums(digits))
    return (high + (middle + low * (1 / base)) * (1 / base)) * (1 / base)


def _best(values: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """The ids of the largest values. Unlike `lax.top_k` on a GPU, ties surely go to the lowest id."""
    return lax.sort((-values, ids), num_keys=2)[1][:, :count]


def _likeliest(logits: jax.Array, count: int) -> jax.Array:
    """The best `count` tokens lie in the best `count` groups, so no whole row is sorted."""
    if count == 1:
        return jnp.argmax(logits, 1, keepdims=True)
    rows, vocab_size = logits.shape
    padded = jnp.pad(logits, [(0, 0), (0, -vocab_size % _GROUP)], constant_values=-jnp.inf)
    groups = padded.reshape(rows, -1, _GROUP)
    chosen = _best(groups.max(2), lax.broadcasted_iota(jnp.int32, groups.shape[:2], 1), count)[:, :, None]
    ids = chosen * _GROUP + jnp.arange(_GROUP)
    return _best(jnp.take_along_axis(groups, chosen, 1).reshape(rows, -1), ids.reshape(rows, -1), count)


def report(logits: jax.Array, tokens: jax.Array, targets: Targets, *, top: int, normalise: bool) -> Report:
    """Reports on the token that each row's seat holds at its target position, drawn or given."""
    top_ids = _likeliest(logits, top)
    token = tokens.at[targets.seat, targets.position].get(mode="clip")[:, None]
    values = jnp.take_along_axis(logits, jnp.hstack([token, top_ids]), 1, mode="clip")
    rank, faults = row_sums([x.astype(jnp.int32) for x in (logits >= values[:, :1], ~(logits < jnp.inf))])
    rank = jnp.where((faults == 0) & jnp.isfinite(values[:, 1:2]), rank, NOT_FINITE)[:, 0]
    if normalise:
        peak = values[:, 1:2]
        # The barrier keeps the logarithm's last multiply from fusing with the subtraction.
        values -= peak
        values -= lax.optimization_barrier(elementary.log(total_weight(elementary.exp(logits - peak))))
    return Report(values[:, 0], rank, top_ids, values[:, 1:])
