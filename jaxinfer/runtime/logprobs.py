"""One log-softmax for every backend and bucket, with ranks and the likeliest tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.runtime.forward import Targets

_GROUP = 64  # logits that the first round of top-k stands for by their maximum


class Report(NamedTuple):
    value: jax.Array
    rank: jax.Array
    top_ids: jax.Array
    top_values: jax.Array


def total_weight(weights: jax.Array) -> jax.Array:
    """Row sums of values in [0, 1], as three fixed-point digits: integers add up in any order."""
    base = 2.0 ** (30 - weights.shape[1].bit_length())
    total, rest, unit = jnp.zeros((len(weights), 1), jnp.float32), weights, 1.0
    for _ in range(3):
        digit, unit = jnp.floor(rest * base), unit / base
        rest = rest * base - digit
        total += digit.astype(jnp.int32).sum(1, keepdims=True).astype(jnp.float32) * unit
    return total


def _best(values: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """The ids of the largest values. Unlike `lax.top_k` on a GPU, ties surely go to the lowest id."""
    return lax.sort((-values, ids), num_keys=2)[1][:, :count]


def report(logits: jax.Array, tokens: jax.Array, targets: Targets, *, top: int, normalise: bool) -> Report:
    """Reports on the token that each row's seat holds at its target position, drawn or given."""
    rows, vocab_size = logits.shape
    groups = jnp.pad(logits, [(0, 0), (0, -vocab_size % _GROUP)], constant_values=-jnp.inf).reshape(
        rows, -1, _GROUP
    )
    peaks = groups.max(2)
    # The best `top` tokens lie in the best `top` groups.
    chosen = _best(peaks, lax.broadcasted_iota(jnp.int32, peaks.shape, 1), top)
    ids = (chosen[:, :, None] * _GROUP + jnp.arange(_GROUP)).reshape(rows, -1)
    top_ids = _best(jnp.take_along_axis(groups, chosen[:, :, None], 1).reshape(rows, -1), ids, top)

    token = tokens.at[targets.seat, targets.position].get(mode="clip")[:, None]
    values = jnp.take_along_axis(logits, jnp.hstack([token, top_ids]), 1, mode="clip")
    rank = (logits >= values[:, :1]).sum(1)
    if normalise:
        peak = peaks.max(1, keepdims=True)
        # The barrier keeps the logarithm's last multiply from fusing with the subtraction.
        values = (values - peak) - lax.optimization_barrier(jnp.log(total_weight(jnp.exp(logits - peak))))
    return Report(values[:, 0], rank, top_ids, values[:, 1:])
