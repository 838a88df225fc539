"""The weights on the device: casting, padding, checksums, dummy values, and parking them on the host."""

import hashlib
import math
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.runtime.programs import Programs
from pallas_kernels.backend import Backend

_CHECKSUM_KEYS = (0x9E3779B9, 0x7F4A7C15)


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit moves half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _checksum(tensor: jax.Array) -> jax.Array:
    """A wrapping sum of hashes of (index, value). It adds up in any order, and so across shards."""
    bits = tensor.reshape(-1).view(f"u{tensor.dtype.itemsize}").astype(jnp.uint32)
    place = _scramble(jnp.arange(tensor.size, dtype=jnp.uint32))
    words = tuple(_scramble(bits + place * np.uint32(key)) for key in _CHECKSUM_KEYS)
    return jnp.stack(
        jax.lax.reduce(words, (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,))
    )


def _place(source: jax.Array, dtype: np.dtype, size: int, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """A matrix gets zero rows until it has `size` elements."""
    placed = tensor = source.astype(dtype)
    if tensor.ndim == 2:
        placed = backend.pack(jnp.pad(tensor, [(0, size // tensor.shape[1] - len(tensor)), (0, 0)]))
    return placed, _checksum(tensor)


def _dummy(seed: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    noise = jax.random.normal(jax.random.wrap_key_data(seed, impl="threefry2x32"), shape, jnp.float32)
    return (1 + noise / 8 if len(shape) == 1 else noise * shape[1] ** -0.5).astype(dtype)


class Weights:
    def __init__(
        self,
        programs: Programs,
        dtype: np.dtype,
        backend: Backend,
        device_shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._programs, self._dtype, self._backend, self._device_shapes = (
            programs,
            dtype,
            backend,
            device_shapes,
        )
        self.arrays: dict[str, jax.Array] = {}
        self._parked: dict[str, np.ndarray] = {}
        self._checksums: dict[str, bytes] = {}

    @property
    def digest(self) -> str:
        named = (name.encode() + checksum for name, checksum in sorted(self._checksums.items()))
        return hashlib.sha256(b"".join(named)).hexdigest()

    def load(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        """Copies each tensor in, and lets go of the one that it replaces before it reads the next."""
        for name in tensors:
            self._put(name, tensors[name])
            yield

    def load_dummy(self, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[None]:
        for name, shape in shapes.items():
            seed = np.array([0, zlib.crc32(name.encode())], np.uint32)
            make = partial(_dummy, shape=shape, dtype=self._dtype)
            self._put(name, self._programs.run(("dummy weights", shape), make, seed))
            yield

    def _put(self, name: str, source: Any) -> None:
        if source.dtype == np.float64:  # our programs have no 64-bit types
            with jax.enable_x64(True):
                source = source.astype(np.float32)
        source = jax.device_put(source, self._programs.device)
        size = math.prod(self._device_shapes[name])
        place = partial(_place, dtype=self._dtype, size=size, backend=self._backend)
        key = "weights", source.shape, source.dtype.name, size
        placed, checksum = self._programs.run(key, place, source)
        self._checksums[name] = np.asarray(checksum).tobytes()
        self.arrays[name] = placed
        self._parked.pop(name, None)

    def park(self) -> None:
        for name in list(self.arrays):
            self._parked[name] = np.array(self.arrays[name])
            del self.arrays[name]

    def restore(self) -> None:
        for name in list(self._parked):
            self.arrays[name] = jax.device_put(self._parked[name], self._programs.device)
            del self._parked[name]
