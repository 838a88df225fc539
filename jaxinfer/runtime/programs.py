"""Compiled programs by name. Everything that an engine runs on the device goes through here."""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Protocol

import jax
import numpy as np
from tqdm import tqdm

from jaxinfer.engine.stats import Stats
from jaxinfer.runtime.compile_cache import CompileCache
from pallas_kernels.options import compiler_options

Key = tuple[Hashable, ...]


class Run(Protocol):
    """Calls `function(*args)` as the program `key`, which must tell apart all its shapes and constants."""

    def __call__(
        self, key: Key, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()
    ) -> Any: ...


class Programs:
    def __init__(self, device: jax.Device, context: str, stats: Stats) -> None:
        """`context` describes whatever the functions close over, for the cache on disk."""
        self.device, self._context, self._stats = device, context, stats
        self._cache = CompileCache(device)
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self._pending: dict[Key, tuple[Future[jax.stages.Compiled], Any]] = {}
        self._compilers = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "jaxinfer-compile")
        self._upload = lru_cache(8)(lambda data: jax.device_put(np.frombuffer(data, np.int32), device))

    def upload(self, numbers: np.ndarray) -> jax.Array:
        """A flat int32 array on the device. Decode steps mostly repeat theirs, and then transfer nothing."""
        return self._upload(numbers.tobytes())

    def run(self, key: Key, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()) -> Any:
        if key not in self._compiled:
            self.prepare(key, function, *args, donate=donate)
            if key in self._pending:
                bar = {"desc": f"Compiling {key[0]}", "bar_format": "{desc}", "leave": False}
                for _ in tqdm([key], disable=None, **bar):
                    self._collect(key)
        return self._compiled[key](*args)

    def prepare(
        self, key: Key, function: Callable[..., Any], *args: Any, donate: tuple[int, ...] = ()
    ) -> Any:
        """Like `run`, but only starts compiling, and returns shapes. Compilers then work side by side."""
        if key in self._pending:
            return self._pending[key][1]
        if key not in self._compiled:
            sharding = jax.sharding.SingleDeviceSharding(self.device)
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
            description = repr((self._context, key, [(x.shape, x.dtype) for x in jax.tree.leaves(shapes)]))
            self._stats.compilations += 1
            if (loaded := self._cache.load(description)) is None:
                lowered = jax.jit(function, donate_argnums=donate, out_shardings=sharding).lower(*shapes)
                self._pending[key] = (
                    self._compilers.submit(self._compile, lowered, description),
                    lowered.out_info,
                )
                return lowered.out_info
            self._stats.compile_cache_hits += 1
            self._compiled[key] = loaded
        return self._compiled[key].out_info

    def finish_compiling(self) -> Iterator[None]:
        while self._pending:
            self._collect(next(iter(self._pending)))
            yield

    def _collect(self, key: Key) -> None:
        self._compiled[key] = self._pending.pop(key)[0].result()

    def _compile(self, lowered: jax.stages.Lowered, description: str) -> jax.stages.Compiled:
        compiled = lowered.compile(compiler_options(self.device.platform))
        self._cache.store(description, compiled)
        return compiled
