"""A CPU's exp, log and their kin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels import elementary
from tests.pallas_kernels.harness import jit, same_bits

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU keeps XLA's")

SIZES = np.exp(np.random.default_rng(0).uniform(-20, np.log(80), 3072))
BOTH_SIGNS = np.concatenate([SIZES, -SIZES])
# The exact function, XLA's, and some inputs.
CASES = {
    "exp": (np.exp, jnp.exp, BOTH_SIGNS),
    "exp2": (np.exp2, jnp.exp2, BOTH_SIGNS),
    "tanh": (np.tanh, jnp.tanh, BOTH_SIGNS),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), jax.nn.sigmoid, BOTH_SIGNS),
    "softplus": (lambda x: np.logaddexp(x, 0), jax.nn.softplus, BOTH_SIGNS),
    "log": (np.log, jnp.log, np.concatenate([SIZES**4, 1 + SIZES])),
    "log1p": (np.log1p, jnp.log1p, np.concatenate([SIZES, -SIZES / 80])),
}
each = pytest.mark.parametrize("name", CASES)


@each
def test_it_is_within_three_units_of_the_last_place_and_right_at_the_edges(name):
    (exact, _, x), ours = CASES[name], jit(getattr(elementary, name))
    x = x.astype(np.float32)
    expected = exact(x.astype(np.float64))
    assert (abs(ours(x) - expected) <= 3 * np.spacing(abs(expected).astype(np.float32))).all()
    edges = np.float32([0, np.inf, -np.inf, np.nan, -1000, *{"log": [1], "log1p": [-1]}.get(name, [1000])])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ours(edges), exact(edges.astype(np.float64)).astype(np.float32))


@each
def test_no_bit_depends_on_the_fusion(name):
    """With JAX 0.11.2 and 0.12.1, XLA's own differ among these."""
    function, x = getattr(elementary, name), CASES[name][2].astype(np.float32).reshape(-1, 6)
    one_by_one = jit(lambda x: lax.map(function, x.ravel()).reshape(x.shape))(x)
    assert same_bits(jit(function)(x), one_by_one)
    assert same_bits(jit(function)(x.reshape(-1, 1024)).reshape(x.shape), one_by_one)
    assert same_bits(jit(lambda x, rows: function(x[rows]))(x, np.arange(len(x))), one_by_one)


@each
def test_its_gradient_and_a_gpus_value_are_xlas(name):
    function, usual, x = getattr(elementary, name), CASES[name][1], np.float32([0.3, 2])
    assert same_bits(*(jit(jax.vmap(jax.grad(f)))(x) for f in (function, usual)))

    def lowered(f, platform):
        return jit(lambda x: f(x)).trace(x).lower(lowering_platforms=(platform,)).as_text()

    assert lowered(function, "cuda") == lowered(usual, "cuda")
    assert lowered(function, "cpu") != lowered(usual, "cpu")
