"""Adapters in the linear ops: close to the reference, and with bits that are a row's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import reference
from pallas_kernels.adapters import NO_ADAPTER, Adapters
from pallas_kernels.hopper import Hopper
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.tiles import Tiles
from pallas_kernels.mosaic.narrowing import NO_ROW, plan_adapters
from pallas_kernels.mosaic.problem import BLOCK_FP8
from tests.pallas_kernels.harness import (
    adapter_types,
    adapters,
    backend_named,
    jit,
    kernels_lowered,
    normal,
    packed,
    packed_type,
    projection,
    quantizer_for,
    relative_error,
    same_bits,
    shaped,
)

pytestmark = pytest.mark.gpu_lora
DEPTH, SLOTS, MULTIPLIER = 576, 5, 0.75
WIDTHS = {"linear": (192, 64, 64), "swiglu": (320, 320), "add_linear": (DEPTH,)}
TYPES = "bfloat16", "int8", "float8_e4m3fn", BLOCK_FP8
ALWAYS = "portable", "swiglu", BLOCK_FP8
MARKS = {"portable": pytest.mark.exhaustive, "hopper": pytest.mark.hopper, "mosaic": pytest.mark.gpu_mosaic}
CASES = [
    pytest.param(name, op, dtype, marks=[] if (name, op, dtype) == ALWAYS else mark)
    for name, mark in MARKS.items()
    for op in WIDTHS
    for dtype in TYPES
]


def apply(backend, op, dtype, x, weights, layers, slots, live):
    deltas = layers and backend.narrow(x, layers, backend.plan_adapters(slots, len(layers[0].a), live), live)
    operand = x if dtype == "bfloat16" else backend.quantize(x, quantizer_for(dtype), live)
    if op == "linear":
        return backend.linear(operand, weights, live, jnp.float32, MULTIPLIER, deltas)
    if op == "swiglu":
        return backend.swiglu(operand, *weights, live, jnp.float32, deltas=deltas)
    return backend.add_linear(jnp.asarray(x), operand, *weights, live, MULTIPLIER, deltas)


def exact(op, dtype, x, weights, layers, slots):
    operand = x if dtype == "bfloat16" else reference.quantize(x, quantizer_for(dtype))
    products = [
        reference.linear(operand, [weight], jnp.float32) + reference.delta(x, layer, slots)
        for weight, layer in zip(weights, layers, strict=True)
    ]
    if op == "swiglu":
        return reference.gated(*products, "silu")
    return jnp.hstack(products) * MULTIPLIER + (x if op == "add_linear" else 0)


def inputs(op, dtype, rows, rank=32):
    weights = [projection(3 * i, width, DEPTH, dtype, bias=True) for i, width in enumerate(WIDTHS[op])]
    layers = [adapters(10 + 2 * i, width, DEPTH, SLOTS, rank) for i, width in enumerate(WIDTHS[op])]
    slots = np.random.default_rng(0).integers(NO_ADAPTER, SLOTS, rows, np.int32)
    slots[:3] = 0, NO_ADAPTER, SLOTS - 1
    return normal(20, rows, DEPTH), weights, layers, slots


def elsewhere(layer, places, count, rank):
    """The same adapters in other slots, among others, and with zeros up to a higher rank."""
    (_, width, own_rank), spare = layer.b.shape, rank - layer.b.shape[2]
    own = (
        np.pad(layer.a, [(0, 0), (0, spare), (0, 0)]),
        np.pad(layer.b, [(0, 0), (0, 0), (0, spare)]),
        layer.scale,
    )
    others = adapters(own_rank, width, DEPTH, count, rank)
    for whole, part in zip(others, own, strict=True):
        whole[places] = part
    return others


def check_adapters(backend, op, dtype, rows, others, run=jit):
    """`others` has the rows, live rows, slots and rank of further steps, which hold some of the same rows."""
    x, weights, layers, slots = inputs(op, dtype, rows)
    ready, step = [packed(backend, weight) for weight in weights], run(partial(apply, backend, op, dtype))
    whole = np.asarray(step(x, ready, layers, slots, jnp.int32(rows)))
    expected = jit(partial(exact, op, dtype))(x, weights, layers, slots)
    assert relative_error(whole, expected) < (5e-3 if dtype == "bfloat16" else 1e-2)

    plain = np.asarray(step(x, ready, None, slots, jnp.int32(rows)))
    assert [*map(same_bits, whole, plain)] == (slots == NO_ADAPTER).tolist()

    for bucket, live, count, rank in others:
        rng = np.random.default_rng(bucket)
        chosen, places = (
            rng.permutation(np.arange(live) % rows),
            rng.permutation(count)[:SLOTS].astype(np.int32),
        )
        some = np.pad(x[chosen], [(0, bucket - live), (0, 0)], constant_values=np.nan)
        moved = np.pad(np.where(slots == NO_ADAPTER, slots, places[slots])[chosen], (0, bucket - live))
        held = [elsewhere(layer, places, count, rank) for layer in layers]
        assert same_bits(np.asarray(step(some, ready, held, moved, jnp.int32(live)))[:live], whole[chosen]), (
            bucket
        )


@pytest.mark.parametrize(("name", "op", "dtype"), CASES)
def test_a_row_has_its_own_adapters_bits(name, op, dtype):
    if name == "portable":
        check_adapters(backend_named(name), op, dtype, 128, [(8, 5, 7, 48)])
    else:
        others = [(8, 3, 5, 32), (64, 61, 40, 64), (192, 130, 6, 512), (4096, 3000, 16, 48)]
        check_adapters(backend_named(name), op, dtype, 1024, others)


@pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in MARKS.items()])
def test_one_slot_alone_and_layers_of_unlike_ranks_keep_the_bits(name):
    """As the policy calls the ops."""
    backend, live = backend_named(name), jnp.int32(64)
    x, weights, layers, _ = inputs("linear", "bfloat16", 64, rank=16)
    step = jit(partial(apply, backend, "linear", "bfloat16"))
    alone = [Adapters(*(part[3:4] for part in layer)) for layer in layers]
    alone[1] = elsewhere(alone[1], [0], 1, 48)
    among_others = step(x, weights, layers, np.full(64, 3, np.int32), live)
    assert same_bits(step(x, weights, alone, np.zeros(64, np.int32), live), among_others)


@pytest.mark.parametrize(("rows", "live", "count"), [(8, 8, 20), (64, 50, 16), (4096, 4000, 3)])
def test_a_plan_puts_each_adapted_row_into_one_group_of_its_slot(rows, live, count):
    plan = jax.jit(partial(plan_adapters, count=count))
    mixed = np.random.default_rng(0).integers(NO_ADAPTER, count, rows)
    for slots in (mixed, np.arange(rows) % count, np.full(rows, count - 1), np.full(rows, NO_ADAPTER)):
        of_row, of_group, members = map(np.asarray, plan(slots, live=live))
        groups, places = np.nonzero(members != NO_ROW)
        listed = sorted(zip(members[groups, places], of_group[groups], strict=True))
        assert listed == [(row, slot) for row, slot in enumerate(slots[:live]) if slot != NO_ADAPTER]
        assert ((of_group == NO_ADAPTER) == (members[:, 0] == NO_ROW)).all()
        assert of_row.tolist() == [*slots[:live], *[NO_ADAPTER] * (rows - live)]


def test_adapters_and_block_scales_lower_for_cuda():
    backend, widths, ints = Hopper(132), WIDTHS["linear"], partial(shaped, dtype=jnp.int32)
    weights = [packed_type(backend, BLOCK_FP8, width, DEPTH) for width in widths]
    layers = [adapter_types(width, DEPTH, 1, 16) for width in widths]
    step = partial(apply, backend, "linear", BLOCK_FP8)
    assert kernels_lowered(step, shaped(8, DEPTH), weights, layers, ints(8), ints()) == 3


@pytest.mark.hopper
@pytest.mark.parametrize("op", ["linear", "swiglu"])
@pytest.mark.parametrize("dtype", ["bfloat16", BLOCK_FP8])
def test_hoppers_tiles_keep_the_bits(op, dtype):
    backend, live, k = backend_named("hopper"), jnp.int32(1400), 64 if dtype == "bfloat16" else 128
    x, weights, layers, slots = inputs(op, dtype, 1536)
    options = {"sms": backend.sms, "gated": op == "swiglu", "out_dtype": jnp.bfloat16}

    def step(tiles, x, weights, layers):
        deltas = backend.narrow(x, layers, backend.plan_adapters(slots, SLOTS, live), live)
        if dtype == BLOCK_FP8:
            x = backend.quantize(x, quantizer_for(dtype), live)
            x = x._replace(values=backend.pack(x.values))
        return matmul(x, weights, live, tiles=tiles, deltas=deltas, **options)[:1400]

    tilings = [Tiles(64, 32, k, 3), Tiles(128, 64, k, 4, 2, 2), Tiles(192, 64, k, 4), Tiles(256, 64, k, 3)]
    tilings += [Tiles(128, 256, k, 4, 1, 2), Tiles(256, 128, k, 3)] * (op == "swiglu")
    ready = [packed(backend, weight) for weight in weights]
    first, *others = (jit(partial(step, tiles))(x, ready, layers) for tiles in tilings)
    assert [same_bits(first, other) for other in others] == [True] * len(others)


@pytest.mark.hopper
@pytest.mark.gpu_mosaic
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_mosaic_backend_gives_hoppers_bits(dtype):
    def run(backend):
        x, weights, layers, slots = inputs("swiglu", dtype, 256)
        ready = [packed(backend, weight) for weight in weights]
        return jit(partial(apply, backend, "swiglu", dtype))(x, ready, layers, slots, jnp.int32(256))

    assert same_bits(run(backend_named("mosaic")), run(backend_named("hopper")))


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["bfloat16", BLOCK_FP8])
@pytest.mark.parametrize("rows", [8, 64, 512])
def test_kernels_that_start_early_keep_their_bits(rows, dtype):
    """Each kernel reads what the last one wrote, in buffers that XLA reuses."""
    backend, live, width = backend_named("hopper"), jnp.int32(rows), 4096
    slots = np.random.default_rng(0).integers(NO_ADAPTER, SLOTS, rows, np.int32)

    def layers(hidden, gains, weight, layer, slots):
        plan = backend.plan_adapters(slots, SLOTS, live)
        for _ in range(8):
            x = backend.rms_norm(hidden, gains, 1e-5, live)
            deltas = backend.narrow(x, [layer], plan, live)
            x = x if dtype == "bfloat16" else backend.quantize(x, quantizer_for(dtype), live)
            hidden = backend.add_linear(hidden, x, weight, live, deltas=deltas)
        return hidden

    weight, layer = packed(backend, projection(0, width, width, dtype)), adapters(3, width, width, SLOTS, 16)
    args = jax.device_put((normal(5, rows, width), normal(6, width), weight, layer, slots))
    expected, early = jit(layers)(*args), jit(layers, early_start=True)
    assert np.isfinite(np.asarray(expected, np.float32)).all()
    assert all(same_bits(out, expected) for out in [early(*args) for _ in range(50)])
