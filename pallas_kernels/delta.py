"""The gated delta net's shapes, weights and state, and how a step's rows continue their sequences."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

NO_SLOT = -1  # as a source, the start of a sequence; as a target, a state that nobody wants
CARRIED = -2  # as a source, the state in which the run before ends
CATCH_UP = 4  # a state's matrices may lag, but not at a multiple of this position, and so not at a page's end
UNIT_EPS = 1e-6  # under the root, as queries and keys are scaled to unit length


@dataclass(frozen=True)
class DeltaHeads:
    """Neighbouring value heads share a key head."""

    key: int
    value: int
    key_dim: int
    value_dim: int
    taps: int = 4  # of the convolution
    eps: float = 1e-6  # of the norm of the output
    gate_stride: int = 0  # columns from the first b to the first a, if there is padding between the two

    @property
    def group(self) -> int:
        return self.value // self.key

    @property
    def width(self) -> int:
        """Of the values, of the gate `z` and of the output."""
        return self.value * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, keys and values, which the convolution takes."""
        return 2 * self.key * self.key_dim + self.width

    def split(self, channels: jax.Array) -> list[jax.Array]:
        """The last axis as queries, keys and values, each `[..., key heads, n]`."""
        parts = jnp.split(channels, [self.key * self.key_dim, 2 * self.key * self.key_dim], axis=-1)
        return [part.reshape(*part.shape[:-1], self.key, -1) for part in parts]


class DeltaInputs(NamedTuple):
    """A step's projections. Either array may end in padding."""

    projected: jax.Array  # each row's q, k, v and z, and then its b and a unless those come apart
    gates: jax.Array | None = None  # its b and a

    def gates_at(self, heads: DeltaHeads) -> tuple[jax.Array, int]:
        """The array that holds b and a, and their first column."""
        return (self.projected, heads.channels + heads.width) if self.gates is None else (self.gates, 0)

    def parts(self, heads: DeltaHeads) -> list[jax.Array]:
        """The channels, z, b and a."""
        gates, first = self.gates_at(heads)
        wide = jnp.split(self.projected[:, : heads.channels + heads.width], [heads.channels], axis=1)
        starts = first, first + (heads.gate_stride or heads.value)
        return [*wide, *(gates[:, start : start + heads.value] for start in starts)]


class DeltaWeights(NamedTuple):
    conv: jax.Array  # [channels, taps], in the inputs' type. The last tap is for a row's own input.
    a_log: jax.Array  # for each value head
    dt_bias: jax.Array
    norm: jax.Array  # [value_dim]


class DeltaState(NamedTuple):
    """One layer's pool. A slot holds all that the layer remembers of a sequence."""

    matrices: jax.Array  # float32 [slots, value heads, value_dim, key_dim]
    recent: jax.Array  # [slots, key heads, taps - 1, a key head's q, k and v], the last inputs, oldest first
    waiting: Any = None  # a backend's own record of the tokens that the matrices have yet to take in


def pool_type(slots: int, heads: DeltaHeads, recent_dtype: DTypeLike) -> DeltaState:
    matrices = jax.ShapeDtypeStruct((slots, heads.value, heads.value_dim, heads.key_dim), jnp.float32)
    recent = slots, heads.key, heads.taps - 1, heads.channels // heads.key
    return DeltaState._make([matrices, jax.ShapeDtypeStruct(recent, recent_dtype), None])


class Runs(NamedTuple):
    """Run i is `count[i]` rows from `row[i]`, which are consecutive tokens. One with no rows is ignored.

    It starts from the state in slot `source[i]`, and leaves its own in `target[i]`. A run that is `CARRIED`
    has its rows right after those of the run before, and is in the same chain.
    A slot is written once at most, and no chain writes a slot that another reads.
    """

    row: jax.Array
    count: jax.Array  # type: ignore[assignment]
    source: jax.Array
    target: jax.Array
    position: jax.Array  # of its first token, in its sequence

    def packed(self) -> "Runs":
        """With those that have rows in front, in their order."""
        order = jnp.argsort(self.count == 0, stable=True)
        return Runs(*(field[order] for field in self))

    def firsts(self) -> jax.Array:
        """For each of some packed runs, the one with which its chain starts."""
        run = jnp.arange(len(self.row))
        return jnp.where((run <= run[:, None]) & (self.source != CARRIED), run, 0).max(1)
