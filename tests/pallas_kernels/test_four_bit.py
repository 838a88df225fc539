"""The GPU backends with 4-bit weights. Small cases also run with no GPU, in `ptx_machine.py`."""

import importlib.util
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import reference
from pallas_kernels.adapters import NO_ADAPTER, Adapters
from pallas_kernels.four_bit import Coding, FourBit, expanded
from pallas_kernels.hopper import EXPANDS_FROM, Hopper
from pallas_kernels.hopper.expansion import expand_weight
from pallas_kernels.mosaic import HAS_MMA, Mosaic
from pallas_kernels.mosaic.expert_work import Grouped
from pallas_kernels.mosaic.four_bit_tiles import FourBitTiles, expert_tiles_for, tiles_for
from pallas_kernels.mosaic.nibbles import Kind
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.routing import Routing
from pallas_kernels.self_check import Needs, faults
from tests.pallas_kernels.cards import CARDS
from tests.pallas_kernels.four_bit_harness import four_bit, in_bfloat16, packed_type
from tests.pallas_kernels.harness import backend_named, jit, normal, relative_error, same_bits, shaped

MARKS = {
    "hopper": [pytest.mark.hopper, pytest.mark.gpu_quantization],
    "mosaic": [pytest.mark.gpu_mosaic, pytest.mark.gpu_quantization],
    "emulated": [
        pytest.mark.skipif(
            not (HAS_MMA and importlib.util.find_spec("jax_cuda13_plugin")),
            reason="needs JAX 0.11.2 with CUDA",
        )
    ],
}
CODINGS = {
    "groups of 128": Coding("int4", 128, 512),
    "a group cut short": Coding("int4", 128, 576, has_zeros=True),
    "groups of 32": Coding("int4", 32, 320, has_zeros=True),
    "one group": Coding("int4", 384, 384),
    "mxfp4": Coding("mxfp4", 32, 192),
}


def on(*names):
    return pytest.mark.parametrize("bench", [pytest.param(x, marks=MARKS[x]) for x in names], indirect=True)


everywhere, on_gpus = on(*MARKS), on("hopper", "mosaic")


def cases(values, emulated, gpus=("hopper", "mosaic")):
    """Each `case` on a GPU. Emulating takes longer, so only some are emulated by default."""
    slow = {value: [] if value in emulated else [pytest.mark.exhaustive] for value in values}
    params = [pytest.param(name, value, marks=MARKS[name]) for name in gpus for value in values]
    params += [pytest.param("emulated", value, marks=MARKS["emulated"] + slow[value]) for value in values]
    return pytest.mark.parametrize(("bench", "case"), params, indirect=["bench"])


class Bench:
    def __init__(self, backend, plain, read_early=None):
        """`plain` multiplies the expanded weights."""
        self.backend, self.plain, self.read_early = backend, plain, read_early

    def run(self, function, *args):
        if self.read_early is None:
            return jit(function, early_start=self.backend.name == "hopper")(*args)
        return function(*jax.tree.map(jnp.asarray, args))

    def packed(self, weights):
        return [self.backend.pack_four_bit(weight) for weight in weights]

    def both_ways(self, op, x, weights):
        """`op(backend, x, weights)` in 4 bits, whose bits must be those of bfloat16."""
        result = self.run(partial(op, self.backend), x, self.packed(weights))
        assert same_bits(result, self.run(partial(op, self.plain), x, [*map(in_bfloat16, weights)]))
        return result


@pytest.fixture
def bench(request):
    """Emulated, it is the Hopper backend's small steps, which differ from mosaic's only in starting early."""
    if request.param != "emulated":
        yield Bench(*[backend_named(request.param)] * 2)
        return
    if jax.default_backend() != "cpu":
        pytest.skip("there is a real GPU")
    from tests.pallas_kernels.emulation import emulating

    with emulating(CARDS["H100"]) as read_early:
        yield Bench(Hopper(132), Mosaic(CARDS["H100"]), read_early)


def linear(backend, x, weights, **options):
    return backend.linear(x, weights, jnp.int32(len(x)), jnp.float32, **options)


def swiglu(backend, x, weights, **options):
    return backend.swiglu(x, *weights, jnp.int32(len(x)), jnp.float32, **options)


@pytest.mark.parametrize("card", ["L4", "H100"])
def test_odd_shapes_have_tiles_that_fit(card):
    card, kinds = CARDS[card], {576: Kind("int4", 64, True), 704: Kind("int4", 32, True)}
    kinds |= {2048: Kind("int4", 128, True), 2880: Kind("mxfp4", 32, False)}
    for rows, (depth, kind) in itertools.product((8, 192, 8192), kinds.items()):
        chosen = [expert_tiles_for(Grouped(rows, 4, 32, 48, depth, True), kind, card)]
        chosen += [tiles_for(Problem(rows, (576, 32, 32), depth), kind, card, True)]
        assert all(tiles.shared_bytes <= card.shared_memory for tiles in chosen)


@pytest.mark.parametrize("widths", [(4096,), (4096, 1024, 1024), (14336, 14336)], ids=str)
def test_blocks_that_start_early_cannot_crowd_onto_one_sm(widths):
    card, problem = CARDS["H100"], Problem(8, widths, 4096, gated=len(widths) == 2)
    tiles = tiles_for(problem, Kind("int4", 128, False), card, True)
    assert card.blocks_that_fit(tiles.shared_bytes) == -(-sum(widths) // (tiles.n * card.sms))


def test_groups_that_split_a_word_are_refused():
    with pytest.raises(ValueError, match="multiple of 32 inputs, not 48 of 192"):
        packed_type(Hopper(132), Coding("int4", 48, 192), 32)


def test_shards_and_experts_pack_apart():
    """So they can be joined or replaced after packing."""
    weight, backend = four_bit(0, Coding("int4", 128, 320, has_zeros=True), 3, 32), Hopper(132)
    part = partial(jax.tree.map, lambda x: x[1, 16:])
    apart, together = backend.pack_four_bit(part(weight)), part(backend.pack_four_bit(weight))
    assert same_bits(apart.weight, together.weight)


@cases(["int4", "int4 with zeros", "mxfp4"], emulated=["int4 with zeros"], gpus=["hopper"])
def test_every_code_expands_as_specified(bench, case):
    """In every place of a word, with every zero point, and with every mantissa or exponent of a scale."""
    kind, *zeros = case.split()
    coding, rows = Coding(kind, 32, 32 * 17, bool(zeros)), np.arange(256)[:, None]
    codes = (rows + np.arange(coding.depth) * (1 + rows // 16)).astype(np.uint8) & 15
    scales = rows + np.zeros(17, int)
    if kind == "int4":
        scales = (0x3C00 + scales + (np.arange(17) % 2 << 15)).astype(np.uint16).view(jnp.bfloat16)
    else:  # all that give finite scales and no subnormal product, which XLA may flush
        scales = ((scales + 15 * np.arange(17)) % 253 + 2).astype(np.uint8)
    zero_points = ((rows // 16 + np.arange(17)) % 17).astype(np.uint8) if zeros else None
    weight = FourBit(codes[:, ::2] | codes[:, 1::2] << 4, None, scales, zero_points, coding)
    wide = bench.run(expand_weight, *bench.packed([weight]), normal(0, 8), np.int32(1))
    assert same_bits(wide, expanded(weight, jnp.bfloat16))


@cases(CODINGS, emulated=["groups of 128"])
def test_linear_agrees_with_the_reference_and_with_bfloat16(bench, case):
    coding = CODINGS[case]
    weights = [four_bit(i, coding, width, bias=True) for i, width in enumerate((48, 32))]
    x = normal(0, 8, coding.depth)
    result = bench.both_ways(partial(linear, multiplier=0.3), x, weights)
    assert relative_error(result, reference.linear(x, weights, jnp.float32, 0.3)) < 1e-4


@cases([64], emulated=[])
def test_swiglu_and_sums_agree_with_the_reference_and_with_bfloat16(bench, case):
    coding = Coding("int4", case, 256, has_zeros=True)
    x, weights = normal(0, 16, 256), [four_bit(i, coding, 48, bias=True) for i in (1, 3)]
    onto = normal(5, 16, 48)

    def add_linear(backend, x, weights):
        return backend.add_linear(jnp.asarray(onto), x, weights[0], jnp.int32(len(x)), 0.3)

    gated = bench.both_ways(partial(swiglu, activation="gelu"), x, weights)
    assert relative_error(gated, reference.swiglu(x, *weights, jnp.float32, "gelu")) < 1e-4
    total = bench.both_ways(add_linear, x, weights)
    assert relative_error(total, reference.add_linear(onto, x, weights[0], 0.3)) < 2e-3


@cases(["a group cut short", "one group", "mxfp4"], emulated=["a group cut short"])
def test_tiles_and_other_rows_keep_the_bits(bench, case):
    coding = CODINGS[case]
    x, weights = normal(0, 64, coding.depth), bench.packed([four_bit(1, coding, 96)])
    x[8:] = np.nan

    def first_rows(rows, *tiling):
        options = {"gated": False, "out_dtype": jnp.float32, "tiles": FourBitTiles(*tiling, Kind.of(coding))}
        multiply = partial(bench.backend.multiply_four_bit, **options)
        return bench.run(multiply, x[:rows], weights, np.int32(8))[:8]

    first, deepest = first_rows(8, 16, 32, 64, 3), 384 if case == "one group" else 192
    assert np.isfinite(first).all()
    assert same_bits(first, first_rows(16, 16, 96, deepest, 5)) and same_bits(
        first, first_rows(64, 64, 96, 64, 4)
    )


@cases(["mxfp4", "a group cut short"], emulated=["mxfp4"])
def test_experts_agree_with_the_reference_and_with_bfloat16(bench, case):
    coding, routing = CODINGS[case], Routing(3, 2)
    x, weights = (
        normal(0, 8, coding.depth),
        [four_bit(i, coding, 3, 48, bias=True) for i in (1, 3)],
    )
    for_each_pair, ids = normal(1, 16, coding.depth), reference.route(x.astype(np.float32), routing)[0]

    def both_ops(backend, x, weights):
        routes = backend.route(x.astype(jnp.float32), routing, jnp.int32(len(x)))
        gated = backend.expert_swiglu(x, *weights, routes, x.dtype, "clamped")
        return jnp.stack(
            [gated, backend.expert_linear(jnp.asarray(for_each_pair), weights[0], routes, x.dtype)]
        )

    gated, plain = bench.both_ways(both_ops, x, weights)
    assert relative_error(gated, reference.expert_swiglu(x, *weights, ids, jnp.float32, "clamped")) < 3e-3
    assert relative_error(plain, reference.expert_linear(for_each_pair, weights[0], ids, jnp.float32)) < 3e-3


@cases(["int4"], emulated=[])
def test_an_experts_pairs_keep_their_bits_in_any_tile(bench, case):
    """The first expert gets more pairs than a tile takes."""
    x, weights = (
        normal(0, 128, 128),
        bench.packed([four_bit(1, Coding(case, 128, 128, has_zeros=True), 3, 32)]),
    )
    x[:100, 0] = 5

    def through_experts(x, weight):
        routes = bench.backend.route(x.astype(jnp.float32), Routing(3, 1), jnp.int32(len(x)))
        return bench.backend.expert_linear(x, weight, routes, x.dtype)

    many = bench.run(through_experts, x, *weights)
    assert np.isfinite(many).all()
    assert all(
        same_bits(bench.run(through_experts, x[at : at + 8], *weights), many[at : at + 8]) for at in (60, 120)
    )


def adapted(backend, x, weights, slots):
    live, (width, depth) = jnp.int32(len(x)), (len(weights[0].weight), x.shape[1])
    adapters = [
        Adapters(normal(7, 2, 16, depth, scale=depth**-0.5), normal(8, 2, width, 16), np.ones(2, "f"))
    ]
    adapters = jax.tree.map(jnp.asarray, adapters)
    deltas = backend.narrow(x, adapters, backend.plan_adapters(jnp.asarray(slots), 2, live), live)
    return backend.linear(x, weights, live, jnp.float32, deltas=deltas)


@everywhere
def test_adapters_change_only_their_own_rows(bench):
    slots, x = np.arange(8) % 3 + NO_ADAPTER, normal(0, 8, 128)
    weights = [four_bit(1, Coding("int4", 128, 128), 32)]
    result = bench.both_ways(partial(adapted, slots=slots), x, weights)
    without = bench.run(partial(linear, bench.backend), x, bench.packed(weights))
    assert [*map(same_bits, result, without)] == list(slots == NO_ADAPTER)
    if bench.read_early is not None:  # the matmul with adapters, which comes after their first half
        assert [array.shape for array in bench.read_early[1]] == [(32, 20)]


@on_gpus
@pytest.mark.parametrize(
    ("coding", "widths"),
    [
        (Coding("int4", 128, 4096), (4096, 1024, 1024)),
        (Coding("int4", 128, 4096, has_zeros=True), (1792, 1792)),
        (Coding("int4", 128, 2880, has_zeros=True), (720,)),
        (Coding("mxfp4", 32, 2880), (2880, 2880)),
    ],
    ids=str,
)
def test_buckets_keep_the_bits_at_real_widths(bench, coding, widths):
    weights = [four_bit(i, coding, width, bias=True) for i, width in enumerate(widths)]
    x, op = normal(0, EXPANDS_FROM, coding.depth), swiglu if len(widths) == 2 else linear
    tallest, weights = bench.both_ways(op, x, weights), bench.packed(weights)
    for rows in (8, 16, 192):
        assert same_bits(bench.run(partial(op, bench.backend), x[-rows:], weights), tallest[-rows:]), rows


@on_gpus
def test_buckets_keep_the_bits_with_adapters(bench):
    x, slots = normal(0, EXPANDS_FROM, 576), np.arange(EXPANDS_FROM) % 3 + NO_ADAPTER
    weights = bench.packed([four_bit(1, Coding("int4", 64, 576), 192)])
    few, many = (
        bench.run(partial(adapted, bench.backend, slots=slots[:rows]), x[:rows], weights)
        for rows in (8, len(x))
    )
    assert same_bits(few, many[:8])


@on_gpus
def test_the_first_check_passes(bench):
    needs = Needs(experts=True, four_bit=[CODINGS["a group cut short"], CODINGS["mxfp4"]])
    assert list(faults(bench.backend, jax.default_backend(), needs)) == []


@pytest.mark.skipif(not HAS_MMA, reason="needs JAX 0.11.2")
def test_a_tall_step_on_hopper_lowers_to_an_expansion_that_waits_for_the_input():
    backend, x = Hopper(132), shaped(EXPANDS_FROM, 576)
    weight = packed_type(backend, Coding("int4", 128, 576, has_zeros=True), 192)
    text = jax.jit(partial(linear, backend)).trace(x, [weight]).lower(lowering_platforms=("cuda",)).as_text()
    expansion, _ = (line.split("{")[0] for line in text.splitlines() if "@mosaic_gpu" in line)
    assert "%arg0" in expansion
