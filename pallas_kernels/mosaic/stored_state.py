"""A softmax state in memory: for each head, one row of floats with its sum of values, maximum and total."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import State
from pallas_kernels.mosaic.common import THREADS, WGMMA_ROWS, Ref, load_as, store_to
from pallas_kernels.mosaic.online_softmax import WGMMA, per_row

ACC_WIDTH = THREADS  # one value for each thread of a folding block
TOP, TOTAL = ACC_WIDTH, ACC_WIDTH + 1
_TAIL = 8  # the fewest columns that the tensor cores' layout takes
STATE_WIDTH = ACC_WIDTH + _TAIL


def _tail_column() -> jax.Array:
    return TOP + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS, _TAIL), 1, layout=WGMMA)


def store_state(ref: Ref, state: State) -> None:
    """Into 64 rows."""
    column = _tail_column()
    store_to(ref.at[:, : state.acc.shape[1]], state.acc)
    tail = jnp.where(column == TOP, per_row(state.top, column), per_row(state.total, column))
    store_to(ref.at[:, TOP:], tail)


def load_state(ref: Ref, dim: int) -> State:
    tail, column = load_as(ref.at[:, TOP:], WGMMA), _tail_column()
    top, total = (jnp.where(column == wanted, tail, 0.0).sum(axis=1) for wanted in (TOP, TOTAL))
    return State(load_as(ref.at[:, :dim], WGMMA), top, total)


def unpacked(rows: jax.Array, dim: int) -> State:
    """Outside a kernel."""
    return State(rows[..., :dim], rows[..., TOP, None], rows[..., TOTAL, None])


def packed(state: State) -> jax.Array:
    def widened(x: jax.Array, width: int) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])

    return widened(jnp.concatenate([widened(state.acc, ACC_WIDTH), *state[1:]], axis=-1), STATE_WIDTH)
