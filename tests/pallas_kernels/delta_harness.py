"""Drives a backend's delta net the way an engine would, from plain arrays."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.delta import CARRIED, NO_SLOT, DeltaHeads, DeltaInputs, DeltaWeights, Runs
from tests.pallas_kernels.harness import jit, normal, same_bits, shaped

RUNS = 20  # that a step has room for, and a pool's slots


def delta_weights(heads, dtype):
    """The slowest head remembers for thousands of tokens, and the fastest for one."""
    a_log = np.log(np.geomspace(1e-2, 16, heads.value, dtype=np.float32))
    dt_bias = normal(1, heads.value, dtype=dtype) - np.array(3, dtype)
    conv = normal(0, heads.channels, heads.taps, scale=0.5, dtype=dtype)
    return DeltaWeights(conv, a_log, dt_bias, normal(2, heads.value_dim, dtype=dtype))


def delta_rows(seed, rows, heads, dtype):
    return normal(seed, rows, heads.channels + heads.width + -(-2 * heads.value // 64) * 64, dtype=dtype)


def delta_step(backend, heads, decode_only, gates_apart=False):
    def step(x, weights, state, runs):
        wide = heads.channels + heads.width
        inputs = DeltaInputs(x[:, :wide], x[:, wide:]) if gates_apart else DeltaInputs(x)
        return backend.delta_net(inputs, weights, state, backend.plan_delta(runs, len(x), decode_only), heads)

    return step


def delta_case(backend, rows):
    """Qwen3.5-9B's delta net, then a gate, and the types of what they take."""
    heads = DeltaHeads(16, 32, 128, 128)

    def both(x, *rest):
        out, state = delta_step(backend, heads, decode_only=rows <= 256)(x, *rest)
        return backend.sigmoid_gate(out, x, np.int32(rows)), state

    state, runs = backend.delta_state_type(256, heads, "bfloat16"), Runs(*[shaped(256, dtype="int32")] * 5)
    return both, shaped(rows, 12352), delta_weights(heads, "bfloat16"), state, runs


@cache
def _compiled_step(run, *args):
    return run(delta_step(*args))


class Pool:
    """Its slots start full of NaN, as do the rows between runs."""

    def __init__(self, backend, heads, weights, gates_apart=False, run=jit):
        self.backend, self.heads, self.weights, self.gates_apart = backend, heads, weights, gates_apart
        self.dtype, self._run = weights.conv.dtype, run
        kinds = backend.delta_state_type(RUNS, heads, self.dtype)
        self.state = jax.tree.map(lambda x: np.full(x.shape, -1, f"i{x.dtype.itemsize}").view(x.dtype), kinds)
        self.lengths = {}

    def slot(self, slot):
        return [np.asarray(part)[slot].tobytes() for part in self.state[:2]]

    def run(self, rows, runs):
        """Each run is its inputs, its source and its target. Returns each one's output."""
        x, fields, row = (
            np.full((rows, runs[0][0].shape[1]), np.nan, self.dtype),
            np.zeros((5, min(rows, RUNS)), np.int32),
            0,
        )
        for i, (inputs, source, target) in enumerate(runs):
            row += 0 if rows == 8 or source == CARRIED else -row % 8
            position = self.lengths.get(source, 0) if source != CARRIED else fields[[1, 4], i - 1].sum()
            x[row : row + len(inputs)], fields[:, i] = inputs, (row, len(inputs), source, target, position)
            row += len(inputs)
        self.lengths |= {target: at + count for _, count, _, target, at in fields.T if count and target >= 0}
        step = _compiled_step(self._run, self.backend, self.heads, rows == 8, self.gates_apart)
        out, self.state = step(*jax.tree.map(jnp.asarray, (x, self.weights, self.state, Runs(*fields))))
        return [np.asarray(out)[row : row + count] for row, count in fields[:2, : len(runs)].T]


def check_waiting(backend, run):
    """A GPU's lone tokens write the matrices only at every fourth position."""
    heads = DeltaHeads(1, 1, 128, 128)
    pool, x = (
        Pool(backend, heads, delta_weights(heads, "bfloat16"), run=run),
        delta_rows(0, 8, heads, "bfloat16"),
    )
    (whole,) = pool.run(8, [(x, NO_SLOT, 1)])
    pieces, matrices = pool.run(8, [(x[:3], NO_SLOT, 0)]), []
    for at in range(3, 8):
        pieces += pool.run(8, [(x[at : at + 1], 0, 0)])
        matrices.append(pool.slot(0)[0])
    assert same_bits(np.concatenate(pieces), whole) and matrices == [matrices[0]] * 4 + pool.slot(1)[:1]
    assert matrices[0] != matrices[-1]
