"""Weight formats: how a device holds a linear layer's weight, and how the ops get it and its input.

Each tensor has a row for every output, and shards share those out, or is the same on all shards.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.models import rounding
from jaxinfer.models.schemes import (
    INPUT_RANGE,
    MXFP4_GROUP,
    ORDER,
    STORED_DTYPES,
    AnyScheme,
    BlockFp8,
    Int4,
    Mxfp4,
    Scheme,
)
from pallas_kernels.backend import Backend, Projection, Weight
from pallas_kernels.four_bit import MIDDLE, Coding, FourBit
from pallas_kernels.quantize import BLOCK_OUTPUTS, Quantizer

Arrays = Mapping[str, jax.Array]
Types = dict[str, tuple[tuple[int, ...], Any]]  # each array's shape and dtype


@dataclass(frozen=True)
class WeightFormat:
    """As it stands, floats of the activations' type."""

    scheme: Any
    depth: int
    dtype: np.dtype  # the activations'
    unit: int  # as `Linear` takes it

    def by_output(self) -> Types:
        """One row of each array, before it is packed."""
        return {"weight": ((self.depth,), self.dtype)}

    def shared(self, stack: tuple[int, ...]) -> Types:
        return {}

    def from_stored(self, name: str, tensor: Any, outputs: tuple[int, ...]) -> Any:
        """A checked tensor, in the shape of its array."""
        return tensor

    def from_floats(self, weight: jax.Array) -> dict[str, jax.Array]:
        """All the stored tensors that have a row for every output."""
        return {"weight": weight}

    def derived(self, weight: jax.Array) -> dict[str, jax.Array]:
        """The arrays that follow from the weight, and that no checkpoint has."""
        return {}

    def pack(self, tensors: Arrays, backend: Backend, old: Arrays) -> dict[str, jax.Array]:
        """The arrays that hold them. If other tensors are in those too, they stay as in the `old` arrays."""
        return {part: backend.pack(x) if part == "weight" else x for part, x in tensors.items()}

    def projection(self, arrays: Arrays) -> Weight:
        return Projection(arrays["weight"], *map(arrays.get, ("bias", "weight_scale", "weight_sums")))

    def quantizer(self, arrays: Arrays) -> Quantizer | None:
        """What the input must go through."""
        return None


class EightBit(WeightFormat):
    scheme: Scheme

    def by_output(self) -> Types:
        types: Types = {"weight": ((self.depth,), STORED_DTYPES[self.scheme.dtype])}
        types["weight_scale"] = (), jnp.float32
        return types if self.scheme.symmetric else types | {"weight_sums": ((), jnp.int32)}

    def shared(self, stack: tuple[int, ...]) -> Types:
        parts = self.scheme.tensors(1, 1)
        return {part: ((1,), jnp.float32) for part in parts if part.startswith("input_")}

    def from_stored(self, name: str, tensor: Any, outputs: tuple[int, ...]) -> Any:
        if name.endswith(".weight_scale"):
            return np.broadcast_to(np.asarray(tensor, np.float32).reshape(*outputs[:-1], -1), outputs)
        # Experts each have an input range, but by now all the same.
        return np.asarray(tensor).ravel()[:1] if name.endswith(INPUT_RANGE) else tensor

    def from_floats(self, weight: jax.Array) -> dict[str, jax.Array]:
        values, scale = rounding.quantize_weight(weight, self.scheme.dtype)
        return {"weight": values, "weight_scale": scale[..., 0]}

    def derived(self, weight: jax.Array) -> dict[str, jax.Array]:
        return {} if self.scheme.symmetric else {"weight_sums": weight.sum(-1, dtype=jnp.int32)}

    def quantizer(self, arrays: Arrays) -> Quantizer:
        static = arrays.get("input_scale"), arrays.get("input_zero_point")
        return Quantizer(arrays["weight"].dtype, self.scheme.symmetric, *static)


class Blocks(WeightFormat):
    scheme: BlockFp8

    def by_output(self) -> Types:
        blocks = self.scheme.tensors(1, self.depth)["weight_scale"].shape[1:]
        return {"weight": ((self.depth,), STORED_DTYPES["fp8"]), "weight_scale": (blocks, jnp.float32)}

    @property
    def _alike(self) -> int:
        """The outputs that share their scales, however shards and fused layers cut the file's blocks."""
        return math.gcd(self.scheme.rows, BLOCK_OUTPUTS, self.unit)

    def from_stored(self, name: str, tensor: Any, outputs: tuple[int, ...]) -> Any:
        if name.endswith(".weight_scale"):
            firsts = np.arange(outputs[-1]) // self._alike * self._alike
            if not np.array_equal(tensor, np.asarray(tensor)[..., firsts, :], equal_nan=True):
                raise ValueError(
                    f"{name} differs among {self._alike} neighbouring outputs, though the config has "
                    f"blocks of {self.scheme.rows}. Give one scale for each block."
                )
        return tensor

    def from_floats(self, weight: jax.Array) -> dict[str, jax.Array]:
        return dict(
            zip(("weight", "weight_scale"), rounding.quantize_blocks(weight, self._alike), strict=True)
        )

    def pack(self, tensors: Arrays, backend: Backend, old: Arrays) -> dict[str, jax.Array]:
        return {
            part: (backend.pack if part == "weight" else backend.pack_scales)(x)
            for part, x in tensors.items()
        }

    def quantizer(self, arrays: Arrays) -> Quantizer:
        return Quantizer(arrays["weight"].dtype, in_blocks=True)


class FourBitFormat(WeightFormat):
    @property
    def coding(self) -> Coding:
        return Coding(self.scheme.dtype, MXFP4_GROUP, self.depth)

    def by_output(self) -> Types:
        return {
            part: (shape[1:], "uint8" if dtypes == ("uint8",) else self.dtype)
            for part, (shape, dtypes) in self.scheme.tensors(1, self.depth).items()
            if part != ORDER
        }

    def pack(self, tensors: Arrays, backend: Backend, old: Arrays) -> dict[str, jax.Array]:
        codes, _, scales, zeros, _ = backend.pack_four_bit(self.projection(tensors), old.get("weight"))
        arrays = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
        return {part: array for part, array in arrays.items() if array is not None}

    def projection(self, arrays: Arrays) -> FourBit:
        parts = map(arrays.get, ("weight", "bias", "weight_scale", "weight_zero_point"))
        return FourBit._make([*parts, self.coding])


class FourBitIntegers(FourBitFormat):
    scheme: Int4

    @property
    def coding(self) -> Coding:
        scheme = self.scheme
        return Coding(scheme.dtype, scheme.group_of(self.depth), self.depth, has_zeros=not scheme.symmetric)

    def shared(self, stack: tuple[int, ...]) -> Types:
        return {ORDER: ((*stack, self.depth), jnp.int32)} if self.scheme.reordered else {}

    def from_floats(self, weight: jax.Array) -> dict[str, jax.Array]:
        codes, scales = rounding.quantize_int4(weight, self.coding.group)
        zeros = {} if self.scheme.symmetric else {"weight_zero_point": jnp.full(scales.shape, MIDDLE)}
        return {"weight": codes, "weight_scale": scales} | zeros


class FourBitFloats(FourBitFormat):
    def from_floats(self, weight: jax.Array) -> dict[str, jax.Array]:
        return dict(zip(("weight", "weight_scale"), rounding.quantize_mxfp4(weight), strict=True))


_FORMATS: dict[type, type[WeightFormat]] = {
    Scheme: EightBit,
    BlockFp8: Blocks,
    Int4: FourBitIntegers,
    Mxfp4: FourBitFloats,
}


def format_of(scheme: AnyScheme | None, depth: int, dtype: np.dtype, unit: int = 0) -> WeightFormat:
    return (_FORMATS[type(scheme)] if scheme else WeightFormat)(scheme, depth, dtype, unit)
