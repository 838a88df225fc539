"""Compiled programs by name. Everything that an engine runs on its devices goes through here."""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxinfer.engine.stats import Stats
from jaxinfer.runtime.compile.cache import CompileCache
from pallas_kernels.options import compiler_options

Key = tuple[Hashable, ...]
WHOLE = P()  # every device has all of it


class RunProgram(Protocol):
    """Calls `function(*args)` as the program `key`, which must tell apart all its shapes and constants.

    On several devices, the function sees one device's shards, and `out` says how its results are sharded.
    `early_start` is that of `compiler_options`.
    """

    def __call__(
        self,
        key: Key,
        function: Callable[..., Any],
        *args: Any,
        donate: tuple[int, ...] = (),
        out: Any = WHOLE,
        early_start: bool = False,
    ) -> Any: ...


def on_each_device(function: Callable[..., Any], mesh: Any, args: Any, out: Any) -> Callable[..., Any]:
    return jax.shard_map(
        function, mesh=mesh, in_specs=jax.tree.map(_spec_of, args), out_specs=out, check_vma=False
    )


def _spec_of(x: Any) -> P:
    return getattr(getattr(x, "sharding", None), "spec", WHOLE)


def _put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


class Programs:
    def __init__(self, mesh: Mesh, context: str, stats: Stats) -> None:
        """`context` describes what all the functions close over, for the cache on disk."""
        self.mesh, self._context, self._stats = mesh, context, stats
        self._device = mesh.local_devices[0]
        # CPU devices share a few threads. Queued programs can hold them all, and starve a collective.
        self._one_at_a_time = mesh.size > 1 and self._device.platform == "cpu"
        self._cache = CompileCache(mesh)
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self._pending: dict[Key, tuple[Future[jax.stages.Compiled], Any]] = {}
        self._begun: list[Key] = []  # since the last time that nothing was pending
        self._compilers = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "jaxinfer-compile")
        put = partial(_put, sharding=self.sharding())
        self._upload = lru_cache(32)(lambda data: put(np.frombuffer(data, np.int32)))

    def sharding(self, spec: P = WHOLE) -> jax.sharding.Sharding:
        if self.mesh.size == 1:
            return make_single_device_sharding(self._device)
        return NamedSharding(self.mesh, spec)

    def put(self, array: Any, spec: P = WHOLE) -> jax.Array:
        """Each device gets only its own part."""
        return _put(array, self.sharding(spec))

    def put_rows(self, array: Any, spec: P, rows: int) -> jax.Array:
        """Like `put`, after adding rows of zeros until there are this many along `spec`'s last axis."""
        axis = len(spec) - 1
        if isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec):
            # JAX refuses to slice along an explicitly sharded axis.
            array = array.to_device(array.addressable_shards[0].device).addressable_data(0)

        def part(index: Any) -> Any:
            some, (start, stop, _) = array[index], index[axis].indices(rows)
            spare = stop - start - some.shape[axis]
            padding = [(0, spare * (other == axis)) for other in range(some.ndim)]
            return some.__array_namespace__().pad(some, padding) if spare else some

        shape = (*array.shape[:axis], rows, *array.shape[axis + 1 :])
        return jax.make_array_from_callback(shape, self.sharding(spec), part)

    def upload(self, numbers: np.ndarray) -> jax.Array:
        """A flat int32 array on the device. Decode steps mostly repeat theirs, and then transfer nothing."""
        return self._upload(numbers.tobytes())

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.int32, spec: P = WHOLE) -> jax.Array:
        """`shape` is one device's."""
        return self.run(
            ("zeros", shape, np.dtype(dtype).name, spec), partial(jnp.zeros, shape, dtype), out=spec
        )

    def run(
        self,
        key: Key,
        function: Callable[..., Any],
        *args: Any,
        donate: tuple[int, ...] = (),
        out: Any = WHOLE,
        early_start: bool = False,
    ) -> Any:
        if (compiled := self._compiled.get(key)) is None:
            self.prepare(key, function, *args, donate=donate, out=out, early_start=early_start)
            if key in self._pending:
                self._collect(key)
            compiled = self._compiled[key]
        results = compiled(*args)
        return jax.block_until_ready(results) if self._one_at_a_time else results

    def prepare(
        self,
        key: Key,
        function: Callable[..., Any],
        *args: Any,
        donate: tuple[int, ...] = (),
        out: Any = WHOLE,
        early_start: bool = False,
    ) -> Any:
        """Like `run`, but only starts compiling, and returns shapes. Compilers then work side by side."""
        if key in self._pending:
            return self._pending[key][1]
        if key not in self._compiled:
            shapes = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding(_spec_of(x))), args
            )
            description = repr((self._context, key, [(x.shape, x.dtype) for x in jax.tree.leaves(shapes)]))
            self._stats.compilations += 1
            if (loaded := self._cache.load(description)) is None:
                if not self._pending:
                    self._begun = []
                self._begun.append(key)
                if self.mesh.size > 1:
                    function = on_each_device(function, self.mesh, shapes, out)
                shardings = jax.tree.map(self.sharding, out)
                lowered = jax.jit(function, donate_argnums=donate, out_shardings=shardings).lower(*shapes)
                self._pending[key] = (
                    self._compilers.submit(self._compile, lowered, description, early_start),
                    lowered.out_info,
                )
                return lowered.out_info
            self._stats.compile_cache_hits += 1
            self._compiled[key] = loaded
        return self._compiled[key].out_info

    def compiling(self) -> str:
        """What a user who waits should be told, or nothing. Any thread may ask."""
        pending, begun = dict(self._pending), list(self._begun)
        ended = sum(pending[key][0].done() if key in pending else key in self._compiled for key in begun)
        once = ", first run only" if self._cache.keeps_programs else ""
        return f"Compiling {ended + 1} of {len(begun)}{once}" if ended < len(begun) else ""

    def finish_compiling(self) -> Iterator[None]:
        while self._pending:
            self._collect(next(iter(self._pending)))
            yield

    def _collect(self, key: Key) -> None:
        self._compiled[key] = self._pending.pop(key)[0].result()

    def _compile(
        self, lowered: jax.stages.Lowered, description: str, early_start: bool
    ) -> jax.stages.Compiled:
        compiled = lowered.compile(compiler_options(self._device.platform, early_start))
        self._cache.store(description, compiled)
        return compiled
