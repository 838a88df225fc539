"""A step's work for the delta net's kernels, and how they hand each row's numbers on."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from pallas_kernels.delta import CARRIED, CATCH_UP, DeltaHeads, Runs
from pallas_kernels.spans import expand

DIM = 128  # of every head, for keys and for values
GATE_COLUMNS = 4  # for each value head, after a row's channels: its decay, its beta, and padding for a copy
TILE_ROWS = 16  # that one warp convolves
QUEUES = 16  # of chains, if some may be long. A block for every run that a step might have would cost more.


def suits(heads: DeltaHeads) -> bool:
    return heads.key_dim == heads.value_dim == DIM and 2 <= heads.taps <= TILE_ROWS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaPlan:
    runs: jax.Array  # packed: first row, rows, source, target, most tokens that wait, and whether it waits
    queues: jax.Array  # [queue, turn]: a chain's source, first run and end of runs, and the queue's length
    tiles: jax.Array  # first row, rows, whether it starts its chain, and that chain's first three fields
    live: jax.Array
    decode_only: bool = field(metadata={"static": True})


def plan_delta(runs: Runs, rows: int, decode_only: bool) -> DeltaPlan:
    runs = Runs(*(column[:rows] for column in runs.packed()))
    run = jnp.arange(len(runs.row))
    starts = (runs.count > 0) & (runs.source != CARRIED)
    members = (runs.firsts() == run[:, None]) & (runs.count > 0) & starts[:, None]
    length, chains = (
        jnp.where(members, runs.count, 0).sum(1),
        jnp.stack([runs.source, run, run + members.sum(1)], 1),
    )

    capacity = min(rows, len(run) + rows // TILE_ROWS)
    sizes = -(-length // TILE_ROWS)
    chain, nth = expand(sizes, capacity)
    left = jnp.where(jnp.arange(capacity) < sizes.sum(), length[chain] - nth * TILE_ROWS, 0)
    count = jnp.minimum(left, TILE_ROWS)
    tiles = jnp.column_stack([runs.row[chain] + nth * TILE_ROWS, count, nth == 0, chains[chain]])

    # The longest chains come first, so that their blocks find the SMs empty and spread over them.
    count_of_queues = len(run) if decode_only else min(QUEUES, len(run))
    place = jnp.arange(len(run) + -len(run) % count_of_queues).reshape(-1, count_of_queues).T
    dealt = (chains if decode_only else chains[jnp.argsort(-length)]).at[place].get(mode="clip")
    turns = starts[:, None] if decode_only else (place < starts.sum()).sum(1, keepdims=True)
    queues = jnp.dstack([dealt, jnp.broadcast_to(turns, place.shape)])
    live = jnp.where(runs.count > 0, runs.row + runs.count, 0).max(keepdims=True)
    most_waiting = jnp.where(runs.source >= 0, runs.position % CATCH_UP, 0)
    stays = (runs.source >= 0) & (runs.source == runs.target)
    waits = stays & (runs.count == 1) & (most_waiting < CATCH_UP - 1)
    return DeltaPlan(jnp.stack([*runs[:4], most_waiting, waits], 1), queues, tiles, live, decode_only)
