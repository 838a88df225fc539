"""The snapshots of recurrent states on the devices, and their copies from and to seats and bundles."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.engine.paging import Copies
from jaxinfer.kv_bundle import RECURRENT, bits_of
from jaxinfer.models.layers import TENSOR_AXIS, Build
from jaxinfer.runtime.compile.programs import Programs, RunProgram
from jaxinfer.runtime.decoder import Memory
from jaxinfer.runtime.layout import smallest_fit
from jaxinfer.runtime.recurrence import state_spec
from pallas_kernels.delta import DeltaState

COPY_BUCKETS = (2, 16)
_NO_SLOT = 2**30
_NAMES = RECURRENT + "matrices", RECURRENT + "conv"  # of the saved fields in a bundle

Layers = list[DeltaState]


def _saved(layer: DeltaState) -> tuple[jax.Array, jax.Array]:
    return layer.matrices, layer.recent


def _copy(targets: Layers, sources: Layers, slots: jax.Array) -> Layers:
    source, target = slots

    def copy(to: jax.Array, of: jax.Array) -> jax.Array:
        return to.at[target].set(of.at[source].get(mode="clip"), mode="drop", unique_indices=True)

    return [
        to._replace(matrices=copy(to.matrices, of.matrices), recent=copy(to.recent, of.recent))
        for to, of in zip(targets, sources, strict=True)
    ]


def _gather(layers: Layers, slot: jax.Array, *, shards: int) -> list[jax.Array]:
    stacks = [jnp.stack([x[slot] for x in field]) for field in zip(*map(_saved, layers), strict=True)]
    bits = [stack.view(f"u{stack.dtype.itemsize}") for stack in stacks]
    return [lax.all_gather(x, TENSOR_AXIS, axis=1, tiled=True) for x in bits] if shards > 1 else bits


def _scatter(layers: Layers, slot: jax.Array, stacks: Sequence[jax.Array]) -> Layers:
    return [
        DeltaState(
            *(
                x.at[slot].set(stack[number].view(x.dtype), mode="drop")
                for x, stack in zip(_saved(layer), stacks, strict=True)
            )
        )
        for number, layer in enumerate(layers)
    ]


class SnapshotStore:
    """Its arrays are apart from the seats', so that no copy reads the array that it writes."""

    def __init__(self, programs: Programs, build: Build, seats: Layers, count: int) -> None:
        self._programs, self._shards, self._spec = programs, build.shards, state_spec(build)
        self._layers: Layers = jax.tree.map(
            lambda x: programs.zeros((count, *x.sharding.shard_shape(x.shape)[1:]), x.dtype, self._spec),
            [layer._replace(waiting=None) for layer in seats],  # no token waits at a page's end
        )
        jax.block_until_ready(self._layers)
        dtypes = np.dtype(np.float32), build.dtype  # of the values, which a backend may store as plain bits
        self.tensor_types = {
            name: (dtype, (len(seats), *field.shape[1:]))
            for name, dtype, field in zip(_NAMES, dtypes, _saved(seats[0]), strict=True)
        }

    def copy(self, run: RunProgram, memory: Memory, copies: Copies) -> None:
        most = COPY_BUCKETS[-1]
        for saves, pairs in ((True, copies.saves), (False, copies.restores)):
            for some in (pairs[start : start + most] for start in range(0, len(pairs), most)):
                self.copy_some(run, memory, some, smallest_fit(COPY_BUCKETS, len(some)), saves)

    def copy_some(
        self, run: RunProgram, memory: Memory, pairs: list[tuple[int, int]], size: int, saves: bool
    ) -> None:
        seats_and_snapshots = np.array(
            pairs + [(_NO_SLOT + i,) * 2 for i in range(size - len(pairs))], np.int32
        ).T
        launch = partial(run, ("save" if saves else "restore", size), _copy, donate=(0,), out=self._spec)
        if saves:
            self._layers = launch(self._layers, memory.recurrent, seats_and_snapshots)
        else:
            memory.recurrent = launch(memory.recurrent, self._layers, seats_and_snapshots[::-1])

    def read(self, snapshot: int) -> dict[str, np.ndarray]:
        """As a bundle's tensors."""
        program = ("read_snapshot",), partial(_gather, shards=self._shards)
        stacks = self._programs.run(*program, self._layers, np.int32(snapshot))
        pairs = zip(self.tensor_types.items(), stacks, strict=True)
        return {name: np.array(stack).view(dtype) for (name, (dtype, _)), stack in pairs}

    def write(self, states: Mapping[str, np.ndarray], snapshot: int) -> None:
        stacks = [self._programs.put(bits_of(states[name]), self._spec) for name in _NAMES]
        args = self._layers, np.int32(snapshot), stacks
        self._layers = self._programs.run(("write_snapshot",), _scatter, *args, donate=(0,), out=self._spec)

    def warm_up(self) -> None:
        self.write(self.read(0), _NO_SLOT)
