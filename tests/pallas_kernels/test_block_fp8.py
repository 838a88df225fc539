"""FP8 with a scale for each block of inputs: close to the reference, and with bits that are a row's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import reference
from pallas_kernels.hopper import tiles as hopper_tiles
from pallas_kernels.mosaic import tiles as mosaic_tiles
from pallas_kernels.mosaic.problem import BLOCK_FP8, Problem
from pallas_kernels.quantize import BLOCK_INPUTS, Quantized
from pallas_kernels.routing import Routing
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.harness import (
    backend_named,
    expert_layer,
    jit,
    normal,
    packed,
    projection,
    quantizer_for,
    relative_error,
    same_bits,
)

pytestmark = pytest.mark.gpu_quantization
QUANTIZER = quantizer_for(BLOCK_FP8)
DEPTH = 1088  # its last block is cut short, and it has more blocks than a kernel has stages
ON_GPUS = [
    pytest.param("hopper", marks=pytest.mark.hopper),
    pytest.param("mosaic", marks=pytest.mark.gpu_mosaic),
]
ALWAYS, SELDOM = ["portable", *ON_GPUS], [pytest.param("portable", marks=pytest.mark.exhaustive), *ON_GPUS]


def uneven(rows, width):
    """Each block of each row has a size of its own, so that a wrong scale shows."""
    sizes = np.random.default_rng(1).uniform(0.1, 4, (rows, -(-width // BLOCK_INPUTS)))
    return (normal(0, rows, width) * sizes.repeat(BLOCK_INPUTS, 1)[:, :width]).astype(jnp.bfloat16)


def some_of(x, rows, live):
    return np.pad(x[2 : 2 + live], [(0, rows - live), (0, 0)], constant_values=np.nan)


def check_quantising(backend, width, run=jit):
    x, gains, live = uneven(8, width), normal(2, width), jnp.int32(8)
    x[1, :BLOCK_INPUTS], x[6, -1], x[7, 0] = 0, np.inf, np.nan

    def op(x):
        normed, fused = (backend.rms_norm(x, gains, 1e-5, live, q, 1.0) for q in (None, QUANTIZER))
        return backend.quantize(x, QUANTIZER, live), backend.quantize(normed, QUANTIZER, live), fused

    made = jax.tree.map(np.asarray, run(op)(x))
    assert np.argwhere(~np.isfinite(made[0].scale)).tolist() == [[6, (width - 1) // BLOCK_INPUTS], [7, 0]]
    ours, after_norm, fused = jax.tree.map(lambda made: made[:6], made)
    assert same_bits(after_norm.values, fused.values) and same_bits(after_norm.scale, fused.scale)
    exact = jax.jit(partial(reference.quantize, quantizer=QUANTIZER))(x[:6])
    np.testing.assert_allclose(ours.scale, exact.scale, rtol=1e-6, atol=1e-30)
    # A reciprocal stands in for the division, so only a near tie may round the other way.
    assert (ours.values[2:] != np.asarray(exact.values)[2:]).mean() < 0.01
    assert not ours.values[1, :BLOCK_INPUTS].any()


def check_dense(backend, gated, rows, others, run=jit):
    x, widths = uneven(rows, DEPTH), (320, 320) if gated else (192, 64, 64)
    weights = [projection(3 * i, width, DEPTH, BLOCK_FP8, bias=True) for i, width in enumerate(widths)]

    def op(x, weights, live):
        x = backend.quantize(x, QUANTIZER, live)
        if gated:
            return x, backend.swiglu(x, *weights, live, jnp.float32)
        return x, backend.linear(x, weights, live, jnp.float32)

    def exact(x, weights):
        return (
            reference.swiglu(x, *weights, jnp.float32) if gated else reference.linear(x, weights, jnp.float32)
        )

    ready = [packed(backend, weight) for weight in weights]
    rounded, whole = run(op)(x, ready, jnp.int32(rows))
    assert relative_error(whole, jax.jit(exact)(rounded, weights)) < 1e-3
    for bucket, live in others:
        _, few = run(op)(some_of(x, bucket, live), ready, jnp.int32(live))
        assert same_bits(np.asarray(few)[:live], np.asarray(whole)[2 : 2 + live]), bucket


def check_experts(backend, rows, others, run=jit):
    routing, shapes = Routing(4, 2), [(192, DEPTH), (192, DEPTH), (DEPTH, 192)]
    each = [
        [projection(12 * i + 3 * j, *shape, BLOCK_FP8) for j in range(4)] for i, shape in enumerate(shapes)
    ]
    gate, up, down = weights = [jax.tree.map(lambda *parts: np.stack(parts), *experts) for experts in each]
    x, logits = uneven(rows, DEPTH), normal(3, rows, routing.experts, dtype=np.float32)
    layer, ready = run(expert_layer(backend, routing, QUANTIZER)), [packed(backend, w) for w in weights]
    made = layer(x, logits, ready, jnp.int32(rows))
    assert isinstance(made["first input"], Quantized)
    wide = reference.expert_swiglu(made["first input"], gate, up, made["ids"], jnp.float32)
    results = reference.expert_linear(made["second input"], down, made["ids"], jnp.float32)
    assert max(relative_error(made["wide"], wide), relative_error(made["results"], results)) < 5e-3
    for bucket, live in others:
        few = layer(some_of(x, bucket, live), some_of(logits, bucket, live), ready, jnp.int32(live))
        assert same_bits(np.asarray(few["sum"])[:live], np.asarray(made["sum"])[2 : 2 + live]), bucket


def buckets(name):
    return (128, [(8, 5)]) if name == "portable" else (2048, [(8, 1), (32, 19), (192, 130), (512, 300)])


@pytest.mark.parametrize("name", ALWAYS)
def test_quantising(name):
    for width in (192,) if name == "portable" else (192, 896, 2880, 4096, 14336):
        check_quantising(backend_named(name), width)


@pytest.mark.parametrize("name", ALWAYS)
def test_linear(name):
    check_dense(backend_named(name), False, *buckets(name))


@pytest.mark.parametrize("name", SELDOM)
def test_swiglu(name):
    check_dense(backend_named(name), True, *buckets(name))


@pytest.mark.parametrize("name", SELDOM)
def test_experts(name):
    check_experts(backend_named(name), *buckets(name))


@pytest.mark.parametrize("rows", [8, 8192])
def test_the_scales_fit_into_shared_memory_beside_a_long_enough_ring(rows):
    problem = Problem(rows, (14336, 14336), 4096, gated=True, dtype=BLOCK_FP8)
    card, tiles = CARDS["L4"], hopper_tiles.tiles_for(problem, 132)
    assert mosaic_tiles.shared_bytes(problem, mosaic_tiles.tiles_for(problem, card)) <= card.shared_memory
    assert tiles.stages >= 4 and (rows < 8192 or (tiles.m, tiles.n) == (128, 256))


def test_no_tiling_takes_the_last_kib_of_shared_memory():
    """An H100 refused to launch the one that came within 736 bytes of its limit."""
    card, problem = CARDS["H100"], Problem(128, (1088,), 256, dtype=BLOCK_FP8)
    sizes = [mosaic_tiles.shared_bytes(problem, tiles) for tiles in mosaic_tiles.candidates(problem, card)]
    assert card.shared_memory - 2**15 < max(sizes) <= card.shared_memory - 1024
