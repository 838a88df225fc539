"""The gated delta net, on every backend: close to the reference, with the same bits however it is cut."""

from functools import cache, partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import delta_tree, reference
from pallas_kernels.delta import CARRIED, NO_SLOT, DeltaHeads, DeltaInputs
from pallas_kernels.differentiable import Differentiable, TreeContext
from pallas_kernels.hopper import Hopper
from pallas_kernels.page_tree import PageTree
from pallas_kernels.self_check import Needs, faults
from tests.pallas_kernels.delta_harness import RUNS, Pool, delta_case, delta_rows, delta_weights
from tests.pallas_kernels.harness import (
    backend_named,
    jit,
    kernels_lowered,
    normal,
    relative_error,
    same_bits,
)

pytestmark = pytest.mark.gpu_hybrid

SMALL, REAL = DeltaHeads(2, 6, 24, 16), DeltaHeads(2, 6, 128, 128)
LENGTH = 150


@pytest.fixture(
    params=[
        ("portable", "float32", SMALL),
        ("portable", "bfloat16", SMALL),
        pytest.param(("hopper", "bfloat16", REAL), marks=pytest.mark.hopper),
        pytest.param(("mosaic", "bfloat16", REAL), marks=pytest.mark.gpu_mosaic),
    ],
    ids=lambda kind: "-".join(kind[:2]),
)
def pool(request):
    name, dtype, heads = request.param
    return Pool(backend_named(name), heads, delta_weights(heads, dtype))


def sequence(pool, seed, length=LENGTH):
    return delta_rows(seed, length, pool.heads, pool.dtype)


@cache
def plain(heads):
    return jax.jit(lambda x, weights: reference.delta_net(DeltaInputs(x), weights, heads))


def tolerance(pool):
    return 1e-5 if pool.dtype == np.float32 else 1e-3


def test_it_is_close_to_the_reference_and_remembers(pool):
    x = sequence(pool, 0)
    (out,) = pool.run(192, [(x, NO_SLOT, 0)])
    assert relative_error(out, plain(pool.heads)(x, pool.weights)) < tolerance(pool)
    (forgetful,) = pool.run(192, [(x[50:], NO_SLOT, 0)])
    assert relative_error(forgetful[-20:], out[-20:]) > 0.02


def test_no_bit_depends_on_the_cuts_or_the_neighbours(pool):
    x, other = sequence(pool, 0), sequence(pool, 1)
    other[3] = np.nan
    (whole,) = pool.run(192, [(x, NO_SLOT, 5)])
    cuts, pieces = [0, 1, 2, 3, 5, 8, 9, 46, 47, 111, 115, 116, LENGTH], []
    for start, end in pairwise(cuts):
        own, beside = (x[start:end], 2 if start else NO_SLOT, 2), (other[: 1 + start % 4], 1, 1)
        pieces += pool.run(8 if end - start < 5 else 192, [beside, own, (other[:0], 0, 2)])[1:2]
    assert same_bits(np.concatenate(pieces), whole)
    assert pool.slot(2) == pool.slot(5) != pool.slot(1)


def test_a_chain_leaves_its_state_at_the_end_of_each_run(pool):
    x = sequence(pool, 0)
    (whole,) = pool.run(192, [(x, NO_SLOT, NO_SLOT)])
    pool.run(192, [(x[:40], NO_SLOT, 0)])
    chain = [(x[40:41], 0, 0), (x[41:42], CARRIED, 1), (x[:0], CARRIED, 4), (x[42:99], CARRIED, 2)]
    assert same_bits(np.concatenate(pool.run(192, [*chain, (x[99:], CARRIED, NO_SLOT)])), whole[40:])
    before = [pool.slot(slot) for slot in range(6)]
    starts = [(0, 41), (1, 42), (2, 99), (2, 99)]
    outs = pool.run(192, [(x[at : at + 30], slot, NO_SLOT) for slot, at in starts])
    assert all(same_bits(out, whole[at : at + 30]) for out, (_, at) in zip(outs, starts, strict=True))
    assert before == [pool.slot(slot) for slot in range(6)] and before[3] == before[4] == before[5]


def test_tokens_that_wait_reach_every_later_run_and_no_copy_of_another_state(pool):
    """On a GPU, a lone token mostly does not write the matrices."""
    x = sequence(pool, 0, 24)
    (whole,) = pool.run(192, [(x, NO_SLOT, 5)])
    pool.run(192, [(x[:16], NO_SLOT, 4)])
    pieces = pool.run(192, [(x[:5], NO_SLOT, 0)])
    for at in range(5, 19):
        drafted = pool.run(8, [(x[at : at + 1], 0, 0), (x[at + 1 : at + 3], CARRIED, NO_SLOT)])
        pieces.append(drafted[0])
        (ahead,) = pool.run(192, [(x[at + 1 :], 0, NO_SLOT)])
        assert same_bits(drafted[1], whole[at + 1 : at + 3]) and same_bits(ahead, whole[at + 1 :])
        assert (pool.slot(0) == pool.slot(4)) == (at == 15)
    assert same_bits(np.concatenate(pieces), whole[:19])

    # As a snapshot is restored, while three tokens wait.
    matrices, recent = (np.array(part)[[4, *range(1, RUNS)]] for part in pool.state[:2])
    pool.state, pool.lengths[0] = pool.state._replace(matrices=matrices, recent=recent), 16
    again = [pool.run(8, [(x[start:end], 0, 0)])[0] for start, end in pairwise([16, 17, 19, 20, 21, 24])]
    assert same_bits(np.concatenate(again), whole[16:]) and pool.slot(0) == pool.slot(5)


@pytest.mark.parametrize("rows", [8, 192])
def test_a_step_may_use_all_its_runs(pool, rows):
    """With 192 rows they are more than a GPU has queues."""
    count, x = min(rows, RUNS), sequence(pool, 0)
    pool.run(192, [(x[:3], NO_SLOT, slot) for slot in range(count)])
    outs = pool.run(rows, [(x[3:4], slot, slot) for slot in range(count)])
    (whole,) = pool.run(192, [(x[:4], NO_SLOT, 0)])
    assert all(same_bits(out, whole[3:]) and pool.slot(slot) == pool.slot(0) for slot, out in enumerate(outs))


def test_a_share_of_the_heads_with_its_gates_apart_has_the_same_bits(pool):
    heads, x = pool.heads, sequence(pool, 0, 8)
    half = DeltaHeads(1, heads.group, heads.key_dim, heads.value_dim, gate_stride=heads.value)

    def second_half(x):
        return x[..., x.shape[-1] // 2 :]

    def of_channels(x):
        return np.hstack([part[:, 1] for part in heads.split(x)])

    (channels, *gates), (conv, a_log, dt_bias, norm) = DeltaInputs(x).parts(heads), pool.weights
    weights = pool.weights._make([of_channels(conv.T).T, second_half(a_log), second_half(dt_bias), norm])
    own = np.hstack([of_channels(channels), second_half(gates[0]), np.hstack(gates[1:])[:, heads.group :]])
    (out,) = Pool(pool.backend, half, weights, gates_apart=True).run(8, [(own, NO_SLOT, 0)])
    assert same_bits(out, second_half(pool.run(8, [(x, NO_SLOT, 0)])[0]))


def test_the_gate_on_attention(pool):
    x, projected = normal(0, 512, 768, dtype=pool.dtype), normal(1, 512, 1280, scale=3, dtype=pool.dtype)
    gate = jit(pool.backend.sigmoid_gate)
    out = np.asarray(gate(x, projected, 500))[:500]
    assert relative_error(out, reference.sigmoid_gate(x, projected)[:500]) < tolerance(pool)
    assert same_bits(gate(x[16:24], projected[16:24], 8), out[16:24])


@pytest.mark.parametrize("rows", [8, 8192])
def test_the_gpu_kernels_lower(rows):
    assert kernels_lowered(*delta_case(Hopper(132), rows)) == 4


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("portable", marks=pytest.mark.exhaustive),
        pytest.param("mosaic", marks=pytest.mark.gpu_mosaic),
    ],
)
def test_a_card_passes_its_check(name):
    assert not list(faults(backend_named(name), jax.default_backend(), Needs(delta=True)))


# A root that forks three ways, one of which forks again, and then a sequence that shares nothing.
TREE = PageTree(np.int32([0, 1, 2, 3, 3, 4, 2, 2, 0, 1]), np.int32([8, 8, 6, 4, 6, 6, 7, 8, 10, 10]))
PATHS = [0, 1, 2, 3], [0, 1, 2, 4, 5], [0, 1, 6], [0, 1, 7], [8, 9]


def rows_of(path, page_size):
    return (np.array(path)[:, None] * page_size + np.arange(page_size)).ravel()


def over_tree(ops, backend, heads, x, weights, tree):
    return TreeContext(ops, backend).delta_net(DeltaInputs(x), weights, None, tree, heads)[0]


def test_a_tree_has_the_bits_of_its_sequences(pool):
    backend = pool.backend
    x = sequence(pool, 0, len(TREE.end) * backend.tree_page)
    out = np.asarray(jit(partial(over_tree, backend, backend, pool.heads))(x, pool.weights, TREE))
    for rows in (rows_of(path, backend.tree_page) for path in PATHS):
        assert same_bits(out[rows], pool.run(max(192, 5 * backend.tree_page), [(x[rows], NO_SLOT, 0)])[0])


def test_a_tree_has_the_gradients_of_its_sequences(monkeypatch):
    monkeypatch.setattr(delta_tree, "STATE_BYTES", 1)  # a head at a time
    x, weights = delta_rows(0, 160, SMALL, "float32"), delta_weights(SMALL, "float32")
    d_out = normal(2, 160, SMALL.width, dtype="float32")
    paths = np.stack([rows_of(path + [0] * (5 - len(path)), 16) for path in PATHS])
    counted = np.zeros(paths.size, bool)  # each row once, and none of the padding after a path
    counted[np.unique(paths[:4], return_index=True)[1]] = counted[4 * 80 :][:32] = True

    def apart(x, weights):
        outs = jax.vmap(plain(SMALL), (0, None))(x[paths], weights)
        return jnp.where(counted.reshape(5, -1, 1), outs * d_out[paths], 0).sum()

    def together(x, weights):
        return (over_tree(Differentiable(), None, SMALL, x, weights, TREE) * d_out).sum()

    ours, exact = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, weights) for f in (together, apart))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, ours, exact))) < 1e-4
