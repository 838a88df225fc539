"""The weights on the devices: casting, quantising, padding, checksums, dummy values, and parking them."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxinfer.checkpoint.tensors import refuse_faults
from jaxinfer.models.layers import TENSOR_AXIS, Build
from jaxinfer.models.parts import WeightType
from jaxinfer.models.schemes import FLOAT_DTYPES, ORDER
from jaxinfer.runtime.compile.programs import Programs
from pallas_kernels.backend import Backend

_CHECKSUM_KEYS = (0x9E3779B9, 0x7F4A7C15)
_DERIVED = ("weight_scale", "weight_zero_point", "weight_sums")  # what placing a weight can make besides
_DUMMY_CONSTANTS = {"input_scale": 0.05, "input_zero_point": -3.0, "d2t": 0}
_DUMMY_CONSTANTS["A_log"] = -6.0  # a delta net then remembers some hundreds of tokens, as trained ones do
# Random attention averages a prompt's tokens, and biases are the same for all. At full strength, they would
# soon make all hidden states alike, and send them to the same few experts.
_QUIET = 2.0**-6

Shape = tuple[int, ...]


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which each input bit moves half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _checksum(tensor: jax.Array, rows: int, shards: int, axis: int) -> jax.Array:
    """A wrapping sum of hashes of (index, value), over the first `rows` outputs of all shards together.

    A last word, from the same read, counts the values that are not finite. A stack has such sums by expert.
    """
    tensor = tensor.swapaxes(0, axis)
    flat = tensor.reshape(*tensor.shape[:2], -1) if axis else tensor.reshape(-1)
    bits = flat.view(f"u{flat.dtype.itemsize}").astype(jnp.uint32)
    index = jnp.arange(flat.size, dtype=jnp.uint32).reshape(flat.shape)
    if shards > 1:
        index += lax.axis_index(TENSOR_AXIS).astype(jnp.uint32) * np.uint32(flat.size)
    real = index < np.uint32(rows * math.prod(tensor.shape[1:]))
    words = tuple(_scramble(bits + _scramble(index) * np.uint32(key)) * real for key in _CHECKSUM_KEYS)
    words += ((~jnp.isfinite(flat.astype(jnp.float32))).astype(jnp.uint32),)
    over = (0, 2) if axis else (0,)
    sums = lax.reduce(words, (np.uint32(0),) * 3, lambda a, b: tuple(map(lax.add, a, b)), over)
    own = jnp.stack(sums, axis=-1).reshape(-1, 3)
    return lax.psum(own, TENSOR_AXIS) if shards > 1 else own


def _place(
    source: jax.Array, old: Any, absent: Any, *, kind: str, held: WeightType, rows: int, backend: Backend
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """What a device holds of one stored tensor, by kind, and the checksums.

    `old` is what it holds now, if some of that stays. `absent`, if given, says which experts it lacks.
    """
    form, checksum = held.format, partial(_checksum, rows=rows, shards=held.shards, axis=held.axis)
    if form is None or kind not in (by_output := form.by_output()):
        tensor = source.astype(held.dtype)
        arrays, checksums = {kind: held.padded(tensor)}, {kind: checksum(tensor)}
    else:
        rounds = kind == "weight" and form.scheme and source.dtype.name in FLOAT_DTYPES
        tensors = form.from_floats(source) if rounds else {kind: source}
        tensors = {name: tensor.astype(by_output[name][1]) for name, tensor in tensors.items()}
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        if rounds:  # codes cannot show what was not finite
            checksums[kind] = checksums[kind].at[:, -1].set(checksum(source)[:, -1])
        tensors |= form.derived(tensors[kind]) if kind == "weight" else {}
        arrays = form.pack({name: held.padded(tensor) for name, tensor in tensors.items()}, backend, old)
    if absent is not None:
        arrays = {
            name: jnp.where(absent.reshape(-1, *[1] * (new.ndim - 1)), old[name], new)
            for name, new in arrays.items()
        }
    return arrays, checksums


def _widened(held: jax.Array, *, rows: int, shards: int, axis: int) -> jax.Array:
    whole = lax.all_gather(held, TENSOR_AXIS, axis=axis, tiled=True) if shards > 1 else held
    return jnp.array(lax.slice_in_dim(whole, 0, rows, axis=axis), jnp.float32)


def _dummy(seed: jax.Array, shape: Shape, dtype: np.dtype, is_bias: bool, gain: float) -> jax.Array:
    noise = jax.random.normal(jax.random.wrap_key_data(seed, impl="threefry2x32"), shape, jnp.float32)
    is_vector = is_bias or len(shape) == 1
    return (gain * ((not is_bias) + noise / 8 if is_vector else noise * shape[-1] ** -0.5)).astype(dtype)


class Weights:
    def __init__(
        self, programs: Programs, build: Build, shapes: Mapping[str, Shape], types: Mapping[str, WeightType]
    ) -> None:
        """`shapes` are those of the stored tensors."""
        self._programs, self._build, self._shapes, self._types = programs, build, shapes, types
        self.arrays: dict[str, jax.Array] = {}
        self._parked: dict[str, tuple[Shape, jax.sharding.Sharding, dict[jax.Device, np.ndarray]]] = {}
        self._checksums: dict[str, np.ndarray] = {}  # a row for each expert, or one in all
        self._given: set[str] | None = None  # by the update under way
        self.missing: set[str] = set()  # after a failed update, those that have not been given again

    @property
    def digest(self) -> str:
        totals = {name: sums.sum(axis=0, dtype=np.uint32) for name, sums in self._checksums.items()}
        named = (name.encode() + totals[name].tobytes() for name in sorted(totals))
        return hashlib.sha256(b"".join(named)).hexdigest()

    def select(self, names: Iterable[str]) -> list[jax.Array]:
        return [self.arrays[name] for name in names]

    def load(self, tensors: Mapping[str, Any] | None) -> Iterator[None]:
        """Copies each tensor in, and lets go of the one that it replaces before it reads the next.

        None gives dummy weights. A float weight of a quantised layer is rounded, and so brings its scales.
        """
        for name in self._shapes:
            if tensors is not None and name in tensors:
                self._put(name, tensors[name])
            elif tensors is None and not name.endswith(_DERIVED):
                self._put(name, self._make_dummy(name))
            yield

    @contextmanager
    def updating(self, whole: bool) -> Iterator[None]:
        """Around the loads of one update. If it fails after the first, no tensor can be trusted."""
        given: set[str] = set()
        self._given = given
        try:
            yield
            if whole:
                left_out = [name for name in self._shapes if name not in given]
                refuse_faults({"missing": left_out}, "an update without partial=True")
            self.missing -= given
        except BaseException:
            if given:
                self.missing = set(self._shapes)
            raise
        finally:
            self._given = None

    def check(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        """Refuses what `load` would, and keeps nothing: the device may have no room for two models."""
        for name in self._shapes:
            if name in tensors:
                self._placed(name, tensors[name])
            yield

    def _make_dummy(self, name: str) -> Any:
        shape, kind, dtype = self._shapes[name], name.rpartition(".")[2], self._build.dtype
        if kind in _DUMMY_CONSTANTS:
            return np.full(shape, _DUMMY_CONSTANTS[kind], self._types[name].dtype)
        if kind == ORDER:
            return np.broadcast_to(np.random.default_rng(0).permutation(shape[-1]).astype(np.int32), shape)
        if kind == "weight" and (form := self._types[name].format):
            shape = *shape[:-1], form.depth
        has_experts = any(held.axis for held in self._types.values())
        gain = _QUIET if has_experts and name.endswith(("o_proj.weight", "out_proj.weight", ".bias")) else 1.0
        make = partial(_dummy, shape=shape, dtype=dtype, is_bias=kind == "bias", gain=gain)
        seed = np.array([0, zlib.crc32(name.encode())], np.uint32)
        return self._programs.run(("dummy weights", shape, kind, gain), make, seed).addressable_data(0)

    def _put(self, name: str, source: Any) -> None:
        arrays, checksums = self._placed(name, source)
        if self._given is not None:
            for again in sorted(self._given.intersection(checksums)):
                if not np.array_equal(checksums[again], self._checksums[again]):
                    twin = "a float weight that makes it" if again.endswith(_DERIVED) else "a head tied to it"
                    raise ValueError(f"{again}, or {twin}, came twice with different values. Give it once.")
            # Some of a stack's experts do not make it whole, though they do change the model.
            self._given.update([f"some of {name}"] if np.ma.isMaskedArray(source) else checksums)
        self._checksums |= checksums
        for placed, array in arrays.items():
            self.arrays[placed] = array
            self._parked.pop(placed, None)

    def _placed(self, name: str, source: Any) -> tuple[dict[str, jax.Array], dict[str, np.ndarray]]:
        """The arrays that a stored tensor becomes, and their checksums, by name."""
        kind = name.rpartition(".")[2]
        prefix = name.removesuffix(kind)
        home = kind if name in self._types else "weight"  # a format may keep its scales in the weight's array
        held = self._types[prefix + home]
        absent = None
        if np.ma.isMaskedArray(source):
            absent, source = np.array([mask.flat[0] for mask in np.ma.getmaskarray(source)]), source.data
        if source.dtype == np.float64:  # our programs have no 64-bit types
            with jax.enable_x64(True):
                source = source.astype(np.float32)
        if held.format:
            source = held.format.from_stored(name, source, self._shapes[prefix + "weight"][:-1])

        old = self._staying(prefix, home, some_experts=absent is not None)
        rows, lacking = source.shape[held.axis], None if absent is None else self._programs.put(absent)
        place = partial(_place, kind=kind, held=held, rows=rows, backend=self._build.backend)
        key = "weights", source.shape, source.dtype.name, absent is None, kind, held, *old
        if held.shards > 1:
            spec = P(*[None] * held.axis, TENSOR_AXIS)
            source = self._programs.put_rows(source, spec, held.rows * held.shards)
        else:
            spec, source = P(), self._programs.put(source)
        placed, checksums = self._programs.run(key, place, source, old, lacking, out=(spec, P()))
        totals = {prefix + kind: np.asarray(total) for kind, total in checksums.items()}
        if any(total[:, -1].any() for total in totals.values()):
            raise ValueError(
                f"{name} is not finite: it holds NaN or infinity, or a value too large for "
                f"{self._build.dtype.name}. Use sound weights, such as an earlier checkpoint's."
            )
        arrays = {prefix + kind: array for kind, array in placed.items()}
        if absent is None:
            return arrays, {placed: total[:, :-1] for placed, total in totals.items()}
        return arrays, {
            placed: np.where(absent[:, None], self._checksums[placed], total[:, :-1])
            for placed, total in totals.items()
        }

    def _staying(self, prefix: str, home: str, some_experts: bool) -> dict[str, jax.Array]:
        """By kind, the arrays that a new tensor may replace only in part."""
        form = self._types[prefix + home].format
        is_shared = form and any(prefix + part not in self._types for part in form.by_output())
        kinds = (home, *_DERIVED * (home == "weight")) if some_experts or is_shared else ()
        names = {kind: prefix + kind for kind in kinds}
        return {kind: self._held(x) for kind, x in names.items() if x in self.arrays or x in self._parked}

    @property
    def on_devices(self) -> bool:
        return len(self.arrays) == len(self._types)

    def park(self) -> None:
        for name in list(self.arrays):
            array = self.arrays[name]
            shards = {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
            self._parked[name] = array.shape, array.sharding, shards
            del self.arrays[name]

    def in_float32(self) -> dict[str, jax.Array]:
        """Copies of the stored tensors, whole and on one device, also of those that are parked."""
        copies = {}
        for name, shape in self._shapes.items():
            array = self._held(name)
            shards, axis = self._types[name].shards, self._types[name].axis
            widen = partial(_widened, rows=shape[axis], shards=shards, axis=axis)
            copies[name] = self._programs.run(
                ("widen", array.shape, array.dtype, shape, shards, axis), widen, array
            ).addressable_data(0)
        return copies

    def _held(self, name: str) -> jax.Array:
        return self.arrays[name] if name in self.arrays else self._unparked(name)

    def _unparked(self, name: str) -> jax.Array:
        shape, sharding, shards = self._parked[name]
        pieces = [jax.device_put(piece, device) for device, piece in shards.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

    def restore(self) -> None:
        for name in list(self._parked):
            self.arrays[name] = self._unparked(name)
            del self._parked[name]
