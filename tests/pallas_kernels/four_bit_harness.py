"""4-bit weights for the kernels' tests."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Projection
from pallas_kernels.four_bit import FourBit, expanded
from tests.pallas_kernels.harness import normal, shaped


def four_bit(seed, coding, *shape, bias=False):
    """Not packed. `shape` is the outputs', after any experts'. The outputs come out near 1."""
    rng, groups = np.random.default_rng(seed), (*shape, -(-coding.depth // coding.group))
    if coding.kind == "int4":
        scales = normal(seed, *groups, scale=0.2 * coding.depth**-0.5)
    else:
        scales = rng.integers(117, 123, groups, np.uint8)
    codes = rng.integers(0, 256, (*shape, coding.depth // 2), np.uint8)
    zero_points = rng.integers(0, 17, groups, np.uint8) if coding.has_zeros else None
    return FourBit(codes, normal(seed + 1, *shape) if bias else None, scales, zero_points, coding)


def in_bfloat16(weight):
    return Projection(expanded(weight, jnp.bfloat16), weight.bias)


def packed_type(backend, coding, *shape):
    groups = partial(shaped, *shape, -(-coding.depth // coding.group))
    scales, codes = groups(dtype="bfloat16" if coding.kind == "int4" else "uint8"), coding.depth // 2
    zeros = groups(dtype="uint8") if coding.has_zeros else None
    stored = FourBit(shaped(*shape, codes, dtype="uint8"), None, scales, zeros, coding)
    return jax.eval_shape(backend.pack_four_bit, stored)
