"""Copies whole pages between the pool and a bundle's blocks, in slices, as the pool leaves little room."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kv_bundle import BLOCK, bits_of
from jaxinfer.runtime.programs import Programs

SLICE = 256  # positions that one program moves: a multiple of BLOCK and of every page size
UPLOAD_BYTES = 3 * 2**26  # in flight at once, within the spare memory that the layout keeps


def _regroup(kv: jax.Array, size: int) -> jax.Array:
    """`[groups, 2, heads, positions, dim]`, in groups of `size` positions."""
    _, _, heads, _, dim = kv.shape
    return jnp.moveaxis(jnp.moveaxis(kv, 0, 2).reshape(2, heads, -1, size, dim), 2, 0)


def _gather(caches: list[jax.Array], pages: jax.Array) -> jax.Array:
    layers = [cache.at[pages].get(mode="clip").view(f"u{cache.dtype.itemsize}") for cache in caches]
    return jnp.stack([_regroup(layer, BLOCK) for layer in layers], axis=1)


def _scatter(caches: list[jax.Array], pages: jax.Array, blocks: jax.Array) -> list[jax.Array]:
    return [
        cache.at[pages].set(
            _regroup(blocks[:, layer], cache.shape[3]).view(cache.dtype), mode="drop", unique_indices=True
        )
        for layer, cache in enumerate(caches)
    ]


class KVPages:
    """A view of the pool for one call on the worker thread. `write` replaces the items of `caches`."""

    def __init__(self, programs: Programs, caches: list[jax.Array]) -> None:
        self._programs, self._caches = programs, caches
        self._pool_size, _, heads, self._page_size, dim = caches[0].shape
        self.block_shape = len(caches), 2, heads, BLOCK, dim
        self.slice_pages = SLICE // self._page_size

    def read(self, pages: Sequence[int]) -> np.ndarray:
        """The bits of one slice of blocks, which starts with these pages. Anything may follow them."""
        return np.asarray(self._programs.run(("read_kv",), _gather, self._caches, self._table(pages)))

    def write(self, kv: np.ndarray, first: int, pages: Sequence[int]) -> None:
        """Fills `pages` from the blocks `kv`, starting with their page number `first`."""
        step, blocks = self.slice_pages, SLICE // BLOCK
        ahead = min(8, max(1, UPLOAD_BYTES // (blocks * kv[0].nbytes)))

        def upload(start: int) -> jax.Array:
            part = bits_of(kv[start // step * blocks :][:blocks])
            if len(part) < blocks:
                part = np.pad(part, [(0, blocks - len(part))] + [(0, 0)] * len(self.block_shape))
            with jax.transfer_guard("allow"):
                return jax.device_put(part, self._programs.device).block_until_ready()

        # One thread cannot stage pageable memory as fast as the bus takes it.
        starts = range(first - first % step, first + len(pages), step)
        with ThreadPoolExecutor(ahead, "jaxinfer-upload") as threads:
            uploads = deque(threads.submit(upload, start) for start in starts[:ahead])
            for index, start in enumerate(starts):
                table = self._table(
                    pages[max(0, start - first) : start + step - first], max(0, first - start)
                )
                self._store(table, uploads.popleft().result())
                if index + ahead < len(starts):
                    uploads.append(threads.submit(upload, starts[index + ahead]))

    def warm_up(self) -> None:
        self._store(self._table([]), self.read([]))

    def _store(self, table: np.ndarray, blocks: jax.Array | np.ndarray) -> None:
        jax.block_until_ready(self._caches[-1])  # or slices would pile up behind a long step
        self._caches[:] = self._programs.run(
            ("write_kv",), _scatter, self._caches, table, blocks, donate=(0,)
        )

    def _table(self, pages: Sequence[int], offset: int = 0) -> np.ndarray:
        table = self._pool_size + np.arange(self.slice_pages, dtype=np.int32)  # no such pages
        table[offset : offset + len(pages)] = pages
        return table
