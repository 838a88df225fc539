"""exp, log and their kin, with the same bits in any program. They take and give float32.

On a CPU, XLA's own round differently from one fusion to the next since JAX 0.11. So there they are built from
operations that have only one right result. A GPU keeps XLA's.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_kernels.quantize import unfused

Function = Callable[[jax.Array], jax.Array]

# log(2) in two parts. The first has few bits, so its product with an exponent is exact.
_LOG_2_HEAD = 355 / 512
_LOG_2_TAIL = math.log(2) - _LOG_2_HEAD
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROOT_OF_A_HALF = 0x3F3504F3  # as a float32's bits


def _in_place_of(usual: Function) -> Callable[[Function], Function]:
    """Only on a CPU, and only for the value: the gradient is that of `usual`."""

    def decorate(ours: Function) -> Function:
        # A primitive, because `lax.platform_dependent` would leave a conditional in a GPU's programs.
        op = Primitive(f"jaxinfer_{ours.__name__}")
        op.def_abstract_eval(lambda x: x)
        op.def_impl(jax.jit(op.bind))
        batching.defvectorized(op)
        mlir.register_lowering(op, mlir.lower_fun(usual, multiple_results=False))
        mlir.register_lowering(op, mlir.lower_fun(ours, multiple_results=False), platform="cpu")

        @jax.custom_jvp
        def function(x: jax.Array) -> jax.Array:
            assert x.dtype == jnp.float32
            return op.bind(x)

        function.defjvp(lambda xs, tangents: (function(*xs), jax.jvp(usual, xs, tangents)[1]))
        return function

    return decorate


def _series(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """The first coefficient is that of `x` itself."""
    total = unfused(x * coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = unfused(x * (total + coefficient))
    return total


def _exp_less_one(small: jax.Array) -> jax.Array:
    """Up to log(2) / 2 in size."""
    return small + unfused(small * _series(small, [1 / math.factorial(n) for n in range(2, 8)]))


def power_of_two(whole: jax.Array) -> jax.Array:
    """-127 gives zero, and 128 infinity."""
    return ((whole.astype(jnp.int32) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(jnp.float32)


def _exp_in_parts(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`power` and `rest`, such that exp(x) is `power * (1 + rest)`."""
    x = jnp.clip(x, -88, 89)
    whole = jnp.floor(unfused(x * math.log2(math.e)) + 0.5)
    return power_of_two(whole), _exp_less_one(x - whole * _LOG_2_HEAD - unfused(whole * _LOG_2_TAIL))


@_in_place_of(jnp.exp)
def exp(x: jax.Array) -> jax.Array:
    """It is infinite from 88.4 on, a little sooner than it must be."""
    power, rest = _exp_in_parts(x)
    return power * (1 + rest)


@_in_place_of(jnp.exp2)
def exp2(x: jax.Array) -> jax.Array:
    x = jnp.clip(x, -127, 128)
    whole = jnp.floor(x + 0.5)
    return power_of_two(whole) * (1 + _exp_less_one(unfused((x - whole) * math.log(2))))


@_in_place_of(jnp.tanh)
def tanh(x: jax.Array) -> jax.Array:
    power, rest = _exp_in_parts(2 * jnp.minimum(jnp.abs(x), 10))
    less_one = power * rest + (power - 1)
    return jnp.copysign(less_one / (unfused(less_one) + 2), x)


@_in_place_of(jax.nn.sigmoid)
def sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + exp(-x))


@_in_place_of(jnp.log)
def log(x: jax.Array) -> jax.Array:
    # x is (1 + small) * 2**whole, and log(1 + small) is 2 * atanh(ratio).
    bits = x.view(jnp.int32)
    whole = (bits - _ROOT_OF_A_HALF) >> _MANTISSA_BITS
    small = unfused((bits - (whole << _MANTISSA_BITS)).view(jnp.float32) - 1)
    ratio, times = small / (2 + small), whole.astype(jnp.float32)
    series = _series(ratio * ratio, [2 / n for n in (3, 5, 7, 9)])
    rest = unfused(times * _LOG_2_TAIL) - unfused(ratio * (small - series))
    value = times * _LOG_2_HEAD + (small + rest)
    return jnp.where(x > 0, jnp.where(x < jnp.inf, value, x), jnp.where(x == 0, -jnp.inf, jnp.nan))


@_in_place_of(jnp.log1p)
def log1p(x: jax.Array) -> jax.Array:
    rounded = unfused(1 + unfused(x))  # or XLA would cancel this 1 against the next
    lost = (unfused(x) - (rounded - 1)) / rounded
    return jnp.where(x < jnp.inf, log(rounded) + jnp.where(rounded > 0, lost, 0), x)


@_in_place_of(jax.nn.softplus)
def softplus(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) + log1p(exp(-jnp.abs(x)))
