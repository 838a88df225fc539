"""Rounding a row of activations to 8 bits. Plain `jax.numpy`, which XLA and the kernels both trace."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

BLOCK_INPUTS = 128  # that share a scale, in block FP8. The last block may be cut short.
BLOCK_OUTPUTS = 32  # that the GPU kernels need to share it too
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest whole number in the low bits
_FP8_LARGEST = 448.0
# 1 / 127.5, rounded down. A row's negative extreme is a tie, and so goes to -128, as with exact arithmetic.
_INT8_STEP = 0.007843137
_SMALLEST_SCALE = 2.0**-100  # a row of zeros must not divide by zero


class Quantizer(NamedTuple):
    """How to round activations. Without a stored scale, each row's comes from its own values."""

    dtype: DTypeLike  # int8 or float8_e4m3fn
    symmetric: bool = True
    scale: jax.Array | None = None
    zero: jax.Array | None = None
    in_blocks: bool = False  # each block of a row then has its own scale. It is for FP8, with none stored.


class Quantized(NamedTuple):
    """Rows that stand for `(values - zero) * scale`, with float32 scales and zeros by row, or by block."""

    values: jax.Array
    scale: jax.Array
    zero: jax.Array | None = None


Rows = jax.Array | Quantized


def unfused(x: jax.Array) -> jax.Array:
    """`x`, but no compiler may contract the multiply that made it with an add that follows."""
    return jnp.minimum(x, jnp.finfo(x.dtype).max)


def multiplied(x: jax.Array, multiplier: float) -> jax.Array:
    """Multiplied in float32 and rounded to its own type, with the same bits in any program."""
    return x if multiplier == 1 else unfused(x.astype(jnp.float32) * multiplier).astype(x.dtype)


def times_scales(values: jax.Array, scale: jax.Array) -> jax.Array:
    """In float32. `scale` has one for each row, or for each of a row's blocks."""
    spread = scale[:, None] if scale.ndim == 1 else jnp.repeat(scale, BLOCK_INPUTS, 1)[:, : values.shape[1]]
    return values.astype(jnp.float32) * spread


def _or_infinity(values: jax.Array, otherwise: jax.Array | float) -> jax.Array:
    """Whole numbers cannot hold NaN, so a row that is not finite gets an infinite scale instead."""
    return jnp.where(jnp.abs(values) < jnp.inf, otherwise, jnp.inf)


def static_scale(scale: jax.Array, pieces: Sequence[jax.Array], axis: int | None = None) -> jax.Array:
    """The stored scale, or infinity if the row that the float32 pieces cover is not finite."""
    return reduce(jnp.maximum, (_or_infinity(piece, 0.0).max(axis) for piece in pieces)) + scale


def scale_and_zero(
    pieces: Sequence[jax.Array], quantizer: Quantizer, axis: int | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """For the row that the float32 pieces cover. Extremes are exact, so their order does not matter."""
    pieces = [_or_infinity(piece, piece) for piece in pieces]
    if quantizer.symmetric:
        largest = reduce(jnp.maximum, (jnp.abs(piece).max(axis) for piece in pieces))
        step = _INT8_STEP if quantizer.dtype == jnp.int8 else 1 / _FP8_LARGEST
        return jnp.maximum(largest * step, _SMALLEST_SCALE), None
    high = jnp.maximum(reduce(jnp.maximum, (piece.max(axis) for piece in pieces)), 0.0)
    depth = jnp.maximum(reduce(jnp.maximum, ((-piece).max(axis) for piece in pieces)), 0.0)
    scale = jnp.maximum((high + depth) * (1 / 255), _SMALLEST_SCALE)
    return scale, jnp.round(depth / scale) - 128


def _fp8_by_hand(wide: jax.Array) -> jax.Array:
    size = jnp.abs(wide)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    # Twenty bits of the mantissa go, and the exponent's bias falls from 127 to 7.
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = lax.bitcast_convert_type(size + 2.0**14, jnp.int32) & 15  # in steps of 2**-9
    sign = (lax.bitcast_convert_type(wide, jnp.int32) >> 24) & 128
    byte = jnp.where(size < 2.0**-6, subnormal, jnp.minimum(normal, 127)) | sign
    return lax.bitcast_convert_type(byte.astype(jnp.int8), jnp.float8_e4m3fn)


def to_8_bits(
    wide: jax.Array, scale: jax.Array, zero: jax.Array | None, dtype: DTypeLike, has_fp8: bool = True
) -> jax.Array:
    """To the nearest value, ties to even, saturating. `has_fp8` says whether the device can convert to it."""
    steps = wide * (1 / scale)
    if dtype != jnp.int8:
        steps = jnp.minimum(jnp.maximum(steps, -_FP8_LARGEST), _FP8_LARGEST)
        return steps.astype(dtype) if has_fp8 else _fp8_by_hand(steps)
    if zero is not None:
        steps = unfused(steps) + zero
    steps = jnp.minimum(jnp.maximum(steps, -128.0), 127.0)
    bits = lax.bitcast_convert_type(steps + ROUNDER, jnp.int32)
    # Without an integer operation in between, ptxas stores a float's value where its low byte is meant.
    return jnp.maximum(bits, 0).astype(jnp.int8)
