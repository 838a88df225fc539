"""Weights in 4 bits, with a scale for each group of consecutive inputs. Activations stay as they are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

MIDDLE = 8  # the zero point of whole numbers that have none stored


@jax.tree_util.register_static
@dataclass(frozen=True)
class Coding:
    """What a code means.

    With "int4", it is `(code - zero) * scale`, rounded to the activations' type, which the scales have too.
    With "mxfp4", it is an E2M1 number times 2^(scale - 127), where the scale is a uint8.
    """

    kind: str
    group: int  # inputs that share a scale and a zero point. The last group may be cut short.
    depth: int  # all the inputs
    has_zeros: bool = False


class FourBit(NamedTuple):
    """Stands where a `Projection` does. These are the shapes before `pack_four_bit`."""

    weight: jax.Array  # uint8 [out, in / 2], with the earlier input in the low half of a byte
    bias: jax.Array | None
    scales: Any  # [out, groups]
    zeros: jax.Array | None  # uint8 [out, groups], from 0 to 16
    coding: Coding


def expanded(stored: FourBit, dtype: DTypeLike) -> jax.Array:
    """The `[out, in]` values of a weight that is not packed."""
    weight, _, scales, zeros, coding = stored
    codes = jnp.stack([weight & 15, weight >> 4], axis=-1).reshape(*weight.shape[:-1], -1).astype(jnp.int32)

    def for_each_input(by_group: jax.Array) -> jax.Array:
        return jnp.repeat(by_group, coding.group, axis=-1)[..., : coding.depth]

    if coding.kind == "int4":
        values = codes - (MIDDLE if zeros is None else for_each_input(zeros.astype(jnp.int32)))
    else:
        exponent, mantissa = (codes >> 1) & 3, codes & 1
        quarters = jnp.where(exponent == 0, 2 * mantissa, (2 + mantissa) << exponent)
        values = jnp.where(codes < 8, quarters, -quarters).astype(jnp.float32) / 4
        scales = lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    return (values.astype(jnp.float32) * for_each_input(scales.astype(jnp.float32))).astype(dtype)
