"""The gated delta net, a token at a time. Sums are halved by hand, and no product is fused with one."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import elementary
from pallas_kernels.delta import CARRIED, UNIT_EPS, DeltaHeads, DeltaInputs, DeltaState, DeltaWeights, Runs
from pallas_kernels.norms import halved_sum
from pallas_kernels.quantize import unfused


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    return halved_sum(unfused(x * y))


def times_sigmoid(x: jax.Array | float, gate: jax.Array) -> jax.Array:
    return x / (1 + elementary.exp(-gate))


def _convolved(
    channels: jax.Array, conv: jax.Array, recent: jax.Array, runs: Runs, heads: DeltaHeads
) -> tuple[jax.Array, jax.Array]:
    """In float32, as `[rows, key heads, n]`, and `recent` with each run's last inputs."""
    x, taps = (jnp.concatenate(heads.split(part), axis=-1) for part in (channels, conv.T))
    rows, kept, first = len(x), heads.taps - 1, runs.firsts()
    source, start = runs.source[first], runs.row[first]
    before = jnp.where(source[:, None, None, None] >= 0, recent[jnp.maximum(source, 0)], 0)
    lines = jnp.concatenate([x.view(recent.dtype), before.swapaxes(1, 2).reshape(-1, *x.shape[1:])])

    def input_at(row: jax.Array, run: jax.Array) -> jax.Array:
        """Rows before the start of the run's chain stand for what its slot holds."""
        line = jnp.where(row >= start[run], row, rows + (run + 1) * kept + row - start[run])
        return lines.at[line].get(mode="clip")

    row = jnp.arange(rows)
    run = ((runs.row <= row[:, None]) & (row[:, None] < runs.row + runs.count)).argmax(1)
    inputs = (input_at(row - kept + tap, run).view(x.dtype).astype(jnp.float32) for tap in range(heads.taps))
    total = reduce(
        jnp.add, (unfused(x * tap) for x, tap in zip(inputs, taps.astype(jnp.float32), strict=True))
    )
    last = input_at((runs.row + runs.count)[:, None] + jnp.arange(-kept, 0), jnp.arange(len(first))[:, None])
    target = jnp.where((runs.count > 0) & (runs.target >= 0), runs.target, len(recent))
    return times_sigmoid(total, total), recent.at[target].set(last.swapaxes(1, 2), mode="drop")


def _recur(tokens: tuple[jax.Array, ...], pool: jax.Array, runs: Runs) -> tuple[jax.Array, jax.Array]:
    """A token's q, k, v, decay and beta each broadcast against a slot's matrices."""

    def one_token(row: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (state, out), (q, k, v, decay, beta) = carry, (x[row] for x in tokens)
        state = unfused(state * decay)
        state += unfused(beta * (v - _dot(state, k)) * k)
        return state, out.at[row].set(_dot(state, q))

    def one_run(run: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        state, out, pool = carry
        row, count, source, target = runs.row[run], runs.count[run], runs.source[run], runs.target[run]
        stored = jnp.where(source >= 0, pool[jnp.maximum(source, 0)], 0)
        state, out = lax.fori_loop(
            row, row + count, one_token, (jnp.where(source == CARRIED, state, stored), out)
        )
        return state, out, pool.at[jnp.where(target >= 0, target, len(pool))].set(state, mode="drop")

    start = jnp.zeros(pool.shape[1:], pool.dtype), jnp.zeros_like(tokens[2]), pool
    return lax.fori_loop(0, (runs.count > 0).sum(), one_run, start)[1:]


def delta_net(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, plan: Runs, heads: DeltaHeads
) -> tuple[jax.Array, DeltaState]:
    channels, *gates = inputs.parts(heads)
    rows, (z, b, a, a_log, dt_bias, gain) = (
        len(channels),
        (x.astype(jnp.float32) for x in (*gates, *weights[1:])),
    )
    mixed, recent = _convolved(channels, weights.conv, state.recent, plan, heads)
    q, k, v = jnp.split(mixed, [heads.key_dim, 2 * heads.key_dim], axis=-1)
    q, k = (x * jnp.sqrt(scale / (_dot(x, x) + UNIT_EPS)) for x, scale in ((q, 1 / heads.key_dim), (k, 1)))
    decay = elementary.exp(unfused(-elementary.exp(a_log) * elementary.softplus(a + dt_bias)))
    beta = times_sigmoid(1, b)
    tokens = (
        *(jnp.repeat(x, heads.group, axis=1)[:, :, None] for x in (q, k)),
        *(x.reshape(rows, heads.value, -1, 1) for x in (v, decay, beta)),
    )
    out, matrices = _recur(tokens, state.matrices, plan)
    out, dim = out[..., 0], heads.value_dim
    normed = (out * jnp.sqrt(dim / (_dot(out, out) + dim * heads.eps)) * gain).reshape(rows, -1)
    return times_sigmoid(normed * z, z).astype(channels.dtype), DeltaState(matrices, recent)
