"""The backward rules that are not JAX's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import Heads
from pallas_kernels.differentiable import take_rows
from pallas_kernels.hopper import Hopper
from pallas_kernels.page_tree import Attended, PageTree
from pallas_kernels.portable import Portable
from tests.pallas_kernels.harness import jit, kernels_lowered, normal, relative_error, same_bits, shaped
from tests.support.marks import EXHAUSTIVE_ON_A_CPU

pytestmark = pytest.mark.gpu_rl

# Each page's parent: a trunk with nested branches, which begin at odd and even pages, then two other trees.
PARENTS = [None, 0, 1, 2, 3, 4, 5, 4, 7, 7, 2, 10, 11, 0, None, None, 15, 16, 17, None]


def ancestors(page):
    return [] if page is None else [*ancestors(PARENTS[page]), page]


def page_tree():
    pages = range(len(PARENTS))
    ends = [max(other for other in pages if page in ancestors(other)) + 1 for page in pages]
    return PageTree(
        np.array([len(ancestors(page)) - 1 for page in pages], np.int32), np.array(ends, np.int32)
    )


def dense_attention(q, k, v, heads, page_size):
    visible = np.zeros((len(q), len(q)), bool)
    for row in range(len(q)):
        keys = [page * page_size + i for page in ancestors(row // page_size) for i in range(page_size)]
        visible[row, [key for key in keys if key <= row][-(heads.window or len(q)) :]] = True
    k, v = (jnp.repeat(x, heads.group, axis=1) for x in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") * (heads.scale or heads.dim**-0.5)
    return jnp.einsum(
        "hqk,khd->qhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v, precision="highest"
    )


@pytest.mark.parametrize(
    "heads",
    [
        Heads(6, 2, 64, window=70, scale=0.2),
        pytest.param(Heads(4, 2, 128), marks=EXHAUSTIVE_ON_A_CPU),
        pytest.param(Heads(2, 2, 128, window=3), marks=EXHAUSTIVE_ON_A_CPU),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["portable", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_attention_over_a_tree_has_the_gradients_of_dense_attention(name, heads):
    device = jax.devices()[0]
    backend = Hopper(device.core_count) if name == "hopper" else Portable(device.platform == "cpu")
    dtype, tolerance = (jnp.bfloat16, 1e-2) if name == "hopper" else (jnp.float32, 1e-5)
    rows, counts = len(PARENTS) * backend.tree_page, (heads.query, heads.kv, heads.kv, heads.query)
    *inputs, d_out = (normal(i, rows, n, heads.dim, scale=1.5, dtype=dtype) for i, n in enumerate(counts))

    @jax.jit
    def expected(inputs, d_out):
        out, backward = jax.vjp(partial(dense_attention, heads=heads, page_size=backend.tree_page), *inputs)
        return out, backward(d_out)

    out, wanted = expected([x.astype(np.float32) for x in inputs], d_out.astype(np.float32))
    gradients = partial(jit(partial(backend.attention_gradients, heads=heads)), tree=page_tree())
    found, again = (gradients(Attended(*inputs, out.astype(dtype), d_out)) for _ in range(2))
    assert max(map(relative_error, found, wanted)) < tolerance
    assert all(map(same_bits, found, again))


@pytest.mark.parametrize("heads", [Heads(16, 8, 128), Heads(6, 2, 64, window=70)], ids=str)
def test_the_hopper_kernels_lower(heads):
    q, k = (shaped(len(PARENTS) * 64, count, heads.dim) for count in (heads.query, heads.kv))
    gradients = partial(Hopper(132).attention_gradients, heads=heads)
    assert kernels_lowered(gradients, Attended(q, k, k, q, q), page_tree()) == 2


def test_the_gradients_of_a_row_that_is_taken_often_are_summed_in_float32():
    ids = np.array([3, 0] * 600 + [5], np.int32)
    gradient = jit(jax.grad(lambda table: take_rows(table, ids).sum()))(jnp.zeros((7, 8), jnp.bfloat16))
    assert gradient[:, 0].tolist() == [600, 0, 0, 600, 0, 1, 0]  # a sum in bfloat16 stops at 256
