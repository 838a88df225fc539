"""Which slots of the delta nets' states a step's rows start from, and which they leave their states in.

A state cannot be taken back. So the model's drafts leave none, and those that prove right are replayed. A
draft model meets its drafts a pass at a time, and keeps a state for each position to which it may return.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxinfer.models.layers import TENSOR_AXIS, Build
from jaxinfer.runtime.step_rows import StepRows, Targets
from pallas_kernels.delta import CARRIED, NO_SLOT, Runs


def state_spec(build: Build) -> P:
    """Shards split a state by its heads, and a step's inputs to it by their columns."""
    return P(None, TENSOR_AXIS if build.shards > 1 else None)


def step_runs(step: StepRows, history: int) -> Runs:
    """A seat has `history` slots, which its positions take in turn. With only one, drafts leave no state."""
    seat, row, position, count, *_ = step.spans
    source, target = (seat * history + at % history for at in (position, position + count))
    follows = (row > 0) & (seat == jnp.roll(seat, 1))
    source = jnp.where(follows, CARRIED, jnp.where(position == 0, NO_SLOT, source))
    target = jnp.where(follows, NO_SLOT, target) if history == 1 else target
    return Runs(row, count, source, target, position)


def accepted_runs(batch: jax.Array, computed: jax.Array, targets: Targets) -> Runs:
    """The drafts of a step that its seats' lengths still include after `accept`."""
    rows = len(targets.seat)
    step = StepRows(batch, computed, rows, decode_only=True)
    count = jnp.where(step.real & (step.ahead == 1), computed[step.seat, 0] - (targets.position - 1), 0)
    return Runs(jnp.arange(rows), count, step.seat, step.seat, targets.position - 1)
