"""Copies whole pages between the pool and a bundle's blocks, in slices, as the pool leaves little room."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxinfer.kv_bundle import BLOCK, bits_of
from jaxinfer.models.layers import TENSOR_AXIS
from jaxinfer.runtime.compile.programs import Programs
from pallas_kernels.context import CONTEXT_AXIS

SLICE = 256  # positions that one program moves: a multiple of BLOCK and of every page size
UPLOAD_BYTES = 3 * 2**27  # in flight at once, within the spare memory that the layout keeps


def _regroup(kv: jax.Array, size: int) -> jax.Array:
    """`[groups, 2, heads, positions, dim]`, in groups of `size` positions."""
    _, _, heads, _, dim = kv.shape
    return jnp.moveaxis(jnp.moveaxis(kv, 0, 2).reshape(2, heads, -1, size, dim), 2, 0)


def _gather(caches: list[jax.Array], pages: jax.Array, *, ranks: int, shards: int) -> jax.Array:
    own = [cache.at[pages // ranks].get(mode="clip").view(f"u{cache.dtype.itemsize}") for cache in caches]
    layers = jnp.stack(own, axis=1)
    if ranks > 1:
        layers = lax.all_gather(layers, CONTEXT_AXIS)[pages % ranks, jnp.arange(len(pages))]
    if shards > 1:
        layers = lax.all_gather(layers, TENSOR_AXIS, axis=3, tiled=True)
    return jax.vmap(partial(_regroup, size=BLOCK), in_axes=1, out_axes=1)(layers)


def _scatter(caches: list[jax.Array], pages: jax.Array, blocks: jax.Array, *, ranks: int) -> list[jax.Array]:
    if ranks > 1:
        nowhere = len(caches[0]) + jnp.arange(len(pages))
        pages = jnp.where(pages % ranks == lax.axis_index(CONTEXT_AXIS), pages // ranks, nowhere)
    return [
        cache.at[pages].set(
            _regroup(blocks[:, layer], cache.shape[3]).view(cache.dtype), mode="drop", unique_indices=True
        )
        for layer, cache in enumerate(caches)
    ]


class KVPages:
    """A view of the pool for one call on the worker thread. `write` replaces the items of `caches`."""

    def __init__(self, programs: Programs, caches: list[jax.Array], dtype: np.dtype) -> None:
        self._programs, self._caches = programs, caches
        self.dtype = dtype  # of the values, which a backend may store as plain bits
        self._ranks, self._shards = programs.mesh.devices.shape
        self._pool_size, _, heads, self._page_size, dim = caches[0].shape
        self.block_shape = len(caches), 2, heads, BLOCK, dim
        self.slice_pages = SLICE // self._page_size

    def read(self, pages: Sequence[int]) -> np.ndarray:
        """The bits of one slice of blocks, which starts with these pages. Anything may follow them."""
        gather = partial(_gather, ranks=self._ranks, shards=self._shards)
        return np.asarray(self._programs.run(("read_kv",), gather, self._caches, self._table(pages)))

    def write(self, kv: np.ndarray, first: int, pages: Sequence[int]) -> None:
        """Fills `pages` from a bundle's blocks, `kv`, skipping the `first` pages that those hold."""
        step, blocks = self.slice_pages, SLICE // BLOCK
        ahead = min(12, max(1, UPLOAD_BYTES // (blocks * kv[0].nbytes)))

        def upload(start: int) -> jax.Array:
            part = bits_of(kv[start // step * blocks :][:blocks])
            if len(part) < blocks:
                part = np.pad(part, [(0, blocks - len(part))] + [(0, 0)] * len(self.block_shape))
            with jax.transfer_guard("allow"):
                return self._put(part).block_until_ready()

        # One thread cannot stage pageable memory as fast as the bus takes it.
        starts = range(first - first % step, first + len(pages), step)
        with ThreadPoolExecutor(ahead, "jaxinfer-upload") as threads:
            uploads = deque(threads.submit(upload, start) for start in starts[:ahead])
            for index, start in enumerate(starts):
                some = pages[max(0, start - first) : start + step - first]
                self._store(self._table(some, max(0, first - start)), uploads.popleft().result())
                if index + ahead < len(starts):
                    uploads.append(threads.submit(upload, starts[index + ahead]))

    def warm_up(self) -> None:
        self._store(self._table([]), self._put(self.read([])))

    def _put(self, blocks: np.ndarray) -> jax.Array:
        return self._programs.put(blocks, P(None, None, None, TENSOR_AXIS))

    def _store(self, table: np.ndarray, blocks: jax.Array) -> None:
        jax.block_until_ready(self._caches[-1])  # or slices would pile up behind a long step
        program = ("write_kv",), partial(_scatter, ranks=self._ranks)
        spec = getattr(self._caches[0].sharding, "spec", P())
        self._caches[:] = self._programs.run(*program, self._caches, table, blocks, donate=(0,), out=spec)

    def _table(self, pages: Sequence[int], offset: int = 0) -> np.ndarray:
        table = self._pool_size + np.arange(self.slice_pages, dtype=np.int32)  # no such pages
        table[offset : offset + len(pages)] = pages
        return table
