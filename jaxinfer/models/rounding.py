"""Making quantised weights from float ones, with no calibration and with the same bits on every device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer.models.schemes import FP8_BLOCK, MXFP4_GROUP, STORED_DTYPES
from pallas_kernels.elementary import power_of_two
from pallas_kernels.four_bit import MIDDLE

RANGES = {"int8": (-128.0, 127.0), "fp8": (-448.0, 448.0)}
# Rows below this count as zero, so that it never matters whether a device flushes subnormals.
_LEAST_SCALE = 2.0**-100
_ZERO_ROW_SCALE = 2.0**-7  # bfloat16's epsilon, as in compressed-tensors
_KEPT_SHARES = np.linspace(1.05, 0.7, 8)  # of a group's largest magnitude, as the ranges that int4 tries
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def quantize_weight(
    weight: jax.Array, kind: str, largest: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """8-bit values [..., out, in] and bfloat16 scales [..., out, 1]. By default, `largest` is each row's."""
    low, high = RANGES[kind]
    weight = weight.astype(jnp.float32)
    scale = (_largest(weight) if largest is None else largest) * np.float32(2 / (high - low))
    scale = lax.reduce_precision(jnp.where(scale < _LEAST_SCALE, _ZERO_ROW_SCALE, scale), 8, 7)
    quotient = _quotient(weight, scale)
    values = jnp.clip(jnp.round(quotient) if kind == "int8" else quotient, low, high)
    return values.astype(STORED_DTYPES[kind]), scale.astype(jnp.bfloat16)


def quantize_blocks(weight: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """FP8 values, and bfloat16 scales [..., out, blocks], which are the same for each so many rows."""
    groups = _in_groups(weight, FP8_BLOCK).astype(jnp.float32)
    by_row = _largest(groups)[..., 0].swapaxes(-1, -2)
    largest = _largest(_in_groups(by_row, rows))[..., 0].repeat(rows, axis=-1)[..., : weight.shape[-2]]
    values, scales = quantize_weight(groups, "fp8", largest.swapaxes(-1, -2)[..., None])
    return _ungrouped(values, weight), scales[..., 0]


def quantize_int4(weight: jax.Array, group: int) -> tuple[jax.Array, jax.Array]:
    """Codes [..., out, in / 2], and for each group the bfloat16 scale that leaves the least squared error."""
    groups = _in_groups(weight, group).astype(jnp.float32)
    largest = _largest(groups)
    largest = jnp.where(largest < _LEAST_SCALE, 1, largest)
    # Errors are whole numbers of a power of two, so their sums are exact. It is as small as 32 bits allow.
    unit = power_of_two(min(12, (33 - group.bit_length()) // 2) - _exponent(largest))

    def steps(scale: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(_quotient(groups, scale)), -MIDDLE, MIDDLE - 1).astype(jnp.int32)

    def in_units(x: jax.Array) -> jax.Array:
        return jnp.round(x * unit).astype(jnp.int32)

    def improve(best: Any, factor: Any) -> tuple[Any, None]:
        scale = lax.reduce_precision(largest * factor, 8, 7)
        errors = in_units(groups) - steps(scale) * in_units(scale)
        error = (errors * errors).astype(jnp.uint32).sum(-1, keepdims=True)
        return (jnp.where(error < best[1], scale, best[0]), jnp.minimum(error, best[1])), None

    start = largest, jnp.full(largest.shape, np.iinfo(np.uint32).max, jnp.uint32)
    (scale, _), _ = lax.scan(improve, start, (_KEPT_SHARES / (MIDDLE - 0.5)).astype(np.float32))
    return _paired(_ungrouped(steps(scale) + MIDDLE, weight)), scale[..., 0].astype(jnp.bfloat16)


def quantize_mxfp4(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Codes and exponents, by the OCP's rule. Values that MXFP4 can hold come out exact."""
    groups = _in_groups(weight, MXFP4_GROUP).astype(jnp.float32)
    exponent = jnp.maximum(_exponent(_largest(groups)) - 2, -100)
    size = jnp.abs(groups) * power_of_two(-exponent)
    codes = 8 * jnp.signbit(groups).astype(jnp.int32)
    for code in range(1, len(_E2M1)):  # a tie goes to the even code
        middle = (_E2M1[code - 1] + _E2M1[code]) / 2
        codes += size > middle if code % 2 else size >= middle
    return _paired(_ungrouped(codes, weight)), (exponent[..., 0] + 127).astype(jnp.uint8)


def _largest(x: jax.Array) -> jax.Array:
    # As integers, because XLA's maximum of floats may lose a NaN, which must show in the scale.
    return jnp.abs(x).view(jnp.uint32).max(axis=-1, keepdims=True).view(jnp.float32)


def _quotient(weight: jax.Array, scale: jax.Array) -> jax.Array:
    # A GPU's quotient is off by up to 2 units in the last place. With these short operands, a true
    # quotient is a tie or far from one, so dropping its last bits gives every device the exact rounding.
    return lax.reduce_precision(_shortened(weight) / scale, 8, 20)


def _shortened(weight: jax.Array) -> jax.Array:
    """Rounded to odd at 18 bits, which keeps it on its side of every tie: tie x scale has at most 16."""
    bits, tail = weight.view(jnp.uint32), np.uint32(63)
    return ((bits | ((bits & tail) + tail)) & ~tail).view(jnp.float32)


def _exponent(size: jax.Array) -> jax.Array:
    return (size.view(jnp.int32) >> 23) - 127


def _in_groups(weight: jax.Array, group: int) -> jax.Array:
    whole = jnp.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, -weight.shape[-1] % group)])
    return whole.reshape(*weight.shape[:-1], -1, group)


def _ungrouped(groups: jax.Array, weight: jax.Array) -> jax.Array:
    return groups.reshape(*weight.shape[:-1], -1)[..., : weight.shape[-1]]


def _paired(codes: jax.Array) -> jax.Array:
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(jnp.uint8)
