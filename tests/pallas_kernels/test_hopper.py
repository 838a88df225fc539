"""What is particular to the Hopper backend. Lowering and planning are checked on any machine."""

import json
import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import kv_cache, reference
from pallas_kernels.backend import HeadNorm, Heads, Projected, Projection, SharedRange
from pallas_kernels.hopper import Hopper
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.tiles import TABLE, Problem, Tiles, candidates, tiles_for
from pallas_kernels.mosaic.decode_plan import plan_decode
from pallas_kernels.quantize import BLOCK_INPUTS, Quantized, Quantizer
from pallas_kernels.spans import Spans
from tests.pallas_kernels.harness import (
    GPU_BACKENDS,
    attention_step,
    backend_named,
    jit,
    kernels_lowered,
    normal,
    quantizer_for,
    relative_error,
    rope_rows,
    same_bits,
    shaped,
)


def table_entries():
    for name, numbers in json.loads(TABLE.read_bytes()).items():
        rows, depth, dtype, widths, wide = re.fullmatch(r"(\d+) x (\d+) ?(\w*) -> (\S+)(.*)", name).groups()
        widths = tuple(map(int, re.findall(r"\d+", widths)))
        problem = Problem(int(rows), widths, int(depth), "*" in name, 4 if wide else 2, dtype or "bfloat16")
        assert problem.name == name
        yield problem, Tiles(*numbers)


def bound_matmul(problem, tiles, sms):
    out_dtype = jnp.float32 if problem.out_itemsize == 4 else jnp.bfloat16
    return partial(matmul, tiles=tiles, sms=sms, gated=problem.gated, out_dtype=out_dtype)


def operands(problem):
    """Random rows and projections, made on the device."""

    def scaled(seed, rows):
        noise = jax.random.normal(jax.random.key(seed), (rows, problem.depth), jnp.bfloat16)
        if problem.itemsize == 2:
            return noise / 8, None
        shape = (problem.depth // BLOCK_INPUTS, rows) if problem.in_blocks else (max(rows, 64),)
        scale = jax.random.uniform(jax.random.key(seed), shape, minval=1e-3, maxval=3e-3)
        return (noise * 20).astype(quantizer_for(problem.dtype).dtype), scale if seed else scale.T

    (x, x_scale), *weights = (scaled(*pair) for pair in enumerate((problem.rows, *problem.widths)))
    return x if x_scale is None else Quantized(x, x_scale), [Projection(w, scale=s) for w, s in weights]


def fits(problem, tiles):
    deepest = {replace(legal, stages=0): legal.stages for legal in candidates(problem)}
    return 3 <= tiles.stages <= deepest.get(replace(tiles, stages=0), 0)


def test_every_table_entry_is_legal():
    entries = list(table_entries())
    assert entries and [problem.name for problem, tiles in entries if not fits(problem, tiles)] == []


@pytest.mark.parametrize(
    ("rows", "dtype"), [(8, "bfloat16"), (1024, "bfloat16"), (192, "int8"), (1024, "float8_e4m3fn")]
)
def test_matmuls_that_the_table_lacks_lower_for_cuda(rows, dtype):
    for widths, depth in (((576, 192, 192), 640), ((11008, 11008), 4096)):
        problem = Problem(rows, widths, depth, gated=len(widths) == 2, dtype=dtype)
        op = bound_matmul(problem, tiles_for(problem, 132), 132)
        assert kernels_lowered(op, *jax.eval_shape(partial(operands, problem)), shaped(dtype=jnp.int32)) == 1


@pytest.mark.parametrize(("heads", "page_size"), [(Heads(32, 8, 128), 64), (Heads(9, 3, 64), 16)], ids=str)
def test_attention_and_norm_lower_for_cuda(heads, page_size):
    backend, ints = Hopper(132), partial(shaped, dtype=jnp.int32)
    qkv, cache = (
        shaped(512, (heads.query + 2 * heads.kv) * heads.dim),
        backend.cache_type(64, page_size, heads, "bfloat16"),
    )
    args = qkv, shaped(512, heads.dim), ints(512), cache, ints(8, 64), Spans(*[ints(8)] * 4, ints())
    sinks = shaped(heads.query) if heads.dim == 64 else None
    assert kernels_lowered(attention_step(backend, heads, 4096, False), *args, None, sinks) >= 3
    x, gains = shaped(512, heads.query * heads.dim), shaped(heads.query * heads.dim)
    assert kernels_lowered(lambda x, w, live: backend.rms_norm(x, w, 1e-5, live), x, gains, ints()) == 1

    def add_norm(x, gains, scale, live):
        return backend.add_norm(x, x, gains, 1e-5, live, 1.0, scale)

    assert kernels_lowered(add_norm, x, gains, shaped(1), ints()) == 1


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
@pytest.mark.parametrize("width", [192, 384, 768, 896])
def test_quantising_lowers_whatever_share_of_a_row_a_thread_gets(width, dtype):
    def both(x, gains, live):
        backend, quantizer = Hopper(132), Quantizer(dtype)
        return backend.quantize(x, quantizer, live), backend.rms_norm(x, gains, 1e-5, live, quantizer)

    assert kernels_lowered(both, shaped(8, width), shaped(width), shaped(dtype=jnp.int32)) == 2


OTHER_ROTATIONS = [(Heads(2, 2, 96), 96), (Heads(4, 2, 256), 64), (Heads(8, 1, 512), 512)]
POSITIONS = np.array([1500, 3, 512, 9000, 511, 0, 0, 0], np.int32)
DECODES = Spans(
    np.arange(8, dtype=np.int32), np.arange(8, dtype=np.int32), POSITIONS, np.ones(8, np.int32), np.int32(5)
)


@pytest.mark.parametrize(
    ("sms", "spare", "parts_made"), [(132, 0, 5), (132, 5, 10), (132, 1024, 25), (2, 1024, 20)]
)
def test_a_decode_plan_covers_each_key_once_and_only_its_first_part_spans_segments(sms, spare, parts_made):
    work, parts = map(
        np.asarray, plan_decode(jax.tree.map(jnp.asarray, DECODES), 8, 10000, Heads(8, 2, 128), sms, spare)
    )
    work = work[: work[0, 5]]
    assert len(work) == parts_made == parts[:, 1].sum()
    for row, (first_state, count) in enumerate(parts[:5]):
        own = sorted(work[work[:, 0] == row].tolist(), key=lambda part: part[4])
        states = list(range(first_state, first_state + count)) if count > 1 else [-1]
        assert [part[4] for part in own] == states
        assert [part[2] for part in own] + [POSITIONS[row] + 1] == [0] + [part[3] + 1 for part in own]
        assert all(part[3] - part[2] < 512 for part in own[1:])


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_rows_that_fold_inside_the_kernel_keep_their_bits(name):
    heads, backend = Heads(8, 2, 128), backend_named(name)
    q, cache = normal(0, 8, 2, 8, 128, scale=3), normal(1, 160, 2, 2, 64, 128)
    table = np.stack([np.random.default_rng(i).permutation(160) for i in range(8)]).astype(np.int32)

    def attend(spare, q, cache, table, spans):
        plan = plan_decode(spans, 8, 10000, heads, backend.decode_kernel(heads, 8, False).workers, spare)
        return backend.decode(q, cache, table, plan, heads)[:5]

    split, *crowded = (jit(partial(attend, spare))(q, cache, table, DECODES) for spare in (1024, 5, 0))
    assert np.isfinite(np.asarray(split, np.float32)).all()
    assert all(same_bits(split, other) for other in crowded)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("heads", "turning"),
    [(Heads(32, 8, 128), 128), (Heads(28, 4, 128), 96), (Heads(9, 3, 64), 64), *OTHER_ROTATIONS],
    ids=str,
)
@pytest.mark.parametrize("normed", [False, True])
def test_the_rotary_kernel_gives_what_xla_does(heads, turning, normed):
    qkv = normal(0, 16, heads.query + 2 * heads.kv, heads.dim, scale=4)
    qkv[3, -1, :3] = np.inf, -np.inf, np.nan  # values that must not reach the cache
    slots = np.random.default_rng(0).permutation(64).astype(np.int32)[:16]
    slots[[5, 15]] = -1
    cache = normal(1, 4, 2, heads.kv, 16, heads.dim)
    norms = [HeadNorm(jnp.asarray(normal(offset + 2, heads.dim)), 0.5, offset) for offset in (0, 1)]
    norms = [*norms, HeadNorm(None, 0.5)] * normed

    def run(op):
        rope = rope_rows(16, turning, jnp.bfloat16)
        q, stored = jit(lambda qkv, *args: op(Projected(qkv, rope, *norms), *args, heads))(qkv, slots, cache)
        return np.asarray(q).reshape(16, heads.kv, -1, heads.dim)[:, :, : heads.group], np.asarray(stored)

    for ours, theirs in zip(run(Hopper(132).rotate_and_store), run(kv_cache.rotate_and_store), strict=True):
        assert (np.isnan(ours) == np.isnan(theirs)).all()
        ours, theirs = (np.where(np.isnan(x), 0, x) for x in (ours, theirs))
        # A norm's sum has an order of its own in each backend.
        assert relative_error(ours, theirs) < 1e-3 if normed else same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("heads", "turning"),
    [(Heads(24, 6, 128), 96), (Heads(12, 12, 64), 64), (Heads(16, 1, 128), 128), *OTHER_ROTATIONS],
    ids=str,
)
def test_rotating_lowers_to_one_kernel_for_any_heads(heads, turning):
    def rotate(qkv, rope, gains, *args):
        norms = HeadNorm(gains, 1e-6), HeadNorm(gains, 1e-6, 1.0), HeadNorm(None, 1e-6)
        return Hopper(132).rotate_and_store(Projected(qkv, rope, *norms), *args, heads)

    args = shaped(8, heads.query + 2 * heads.kv, heads.dim), shaped(8, turning), shaped(heads.dim)
    cache = Hopper(132).cache_type(4, 16, heads, "bfloat16")
    assert kernels_lowered(rotate, *args, shaped(8, dtype=jnp.int32), cache) == 1


def test_adding_with_a_tile_that_is_moved_back_lowers_for_cuda():
    problem = Problem(192, (4096,), 1024)
    op, args = bound_matmul(problem, Tiles(32, 96, 64, 4), 132), jax.eval_shape(partial(operands, problem))
    assert (
        kernels_lowered(lambda onto, *args: op(*args, onto=onto), shaped(192, 4096), *args, np.int32(1)) == 1
    )


@pytest.mark.hopper
def test_a_tile_that_is_moved_back_adds_each_column_once():
    problem, sms = Problem(192, (4096,), 1024), jax.devices()[0].core_count
    (x, layers), onto, live = operands(problem), normal(0, 192, 4096), np.int32(192)
    expected = onto + jit(bound_matmul(problem, Tiles(64, 64, 64, 3), sms))(x, layers, live)
    for tiles in (Tiles(64, 96, 64, 4, 1, 2), Tiles(32, 48, 128, 5, 2), Tiles(192, 112, 64, 4)):
        assert same_bits(jit(bound_matmul(problem, tiles, sms))(x, layers, live, onto=onto), expected), tiles


def test_only_layers_that_outlast_their_launches_start_early():
    def starts_early(rows, *shape, dtype=jnp.bfloat16):
        return Hopper(132).starts_early(rows, shaped(*shape, dtype=dtype))

    assert starts_early(8, 2048, 6144) and starts_early(8, 4096, 14336, dtype=jnp.int8)
    assert [rows for rows in (8, 64, 256, 8192) if starts_early(rows, 1024, 3072)] == [8192]
    assert starts_early(8, 128, 2048, 768) and not starts_early(8, 32, 1024, 512)


@pytest.mark.hopper
@pytest.mark.parametrize(("rows", "shares"), [(8, False), (8, True), (512, False)])
def test_kernels_that_start_early_keep_their_bits(rows, shares):
    """Each kernel reads what the last one wrote, in buffers that XLA reuses."""
    decode_only, shared = rows == 8, None
    backend, heads, live = Hopper(jax.devices()[0].core_count), Heads(32, 8, 128), 5 if decode_only else rows
    table = np.random.default_rng(0).permutation(8 * 160).reshape(8, -1).astype(np.int32)
    spans = DECODES if decode_only else DECODES._replace(count=rows * np.eye(8, dtype="i4")[0], decodes=0)
    seat, position = (np.arange(8), POSITIONS) if decode_only else (0, POSITIONS[0] + np.arange(rows))
    slots = np.where(np.arange(rows) < live, table[seat, position // 64] * 64 + position % 64, -1)
    attend = attention_step(backend, heads, 10000, decode_only)
    if shares:
        table[0, :22] = table[3, :22]
        shared = backend.plan_sharing(
            [SharedRange([0, 3], 0, 1408)], np.zeros(5, int), 8, heads, 10000
        ).numbers
    spans, slots, shared = jax.tree.map(jnp.asarray, (spans, slots.astype(np.int32), shared))

    @jax.jit
    def layer(hidden, cache, weights, rope, gains):
        qkv, o, gate, up = map(Projection, weights)
        x = backend.rms_norm(hidden, gains, 1e-5, jnp.int32(live))
        x = backend.linear(x, [qkv], jnp.int32(live), x.dtype)
        x, cache = attend(x, rope, slots, cache, table, spans, shared)
        hidden = backend.add_linear(hidden, x, o, jnp.int32(live))
        x = backend.swiglu(
            backend.rms_norm(hidden, gains, 1e-5, jnp.int32(live)), gate, up, jnp.int32(live), x.dtype
        )
        return backend.add_linear(hidden, x, o, jnp.int32(live)), cache

    def layers(x, cache, *constants):
        for _ in range(6):
            x, cache = layer(x, cache, *constants)
        return x[:live]

    def noise(seed, *shape):
        return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)

    weights = [noise(i, width, 4096) / 64 for i, width in enumerate((6144, 4096, 4096, 4096))]
    constants = weights, rope_rows(rows, 128, jnp.bfloat16), jnp.ones(4096, jnp.bfloat16)
    args = noise(4, rows, 4096), noise(5, table.size, 2, 8, 64, 128), *constants
    expected, early = jit(layers)(*args), jit(layers, early_start=True)
    assert np.isfinite(np.asarray(expected, np.float32)).all()
    assert all(same_bits(out, expected) for out in [early(*args) for _ in range(50)])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("gated", [False, True])
def test_clusters_and_tall_tiles_keep_the_bits(dtype, gated):
    problem, sms = Problem(1024, (3584, 3584), 1024, gated, dtype=dtype), jax.devices()[0].core_count
    (x, layers), k = operands(problem), 128 // problem.itemsize
    tilings = [Tiles(64, 64, k, 3), Tiles(64, 32, 4 * k, 4, 1, 2), Tiles(128, 64, 2 * k, 4, 2, 2)]
    tilings += [Tiles(128, 256, k, 4, 2), Tiles(256, 128, k, 4)]
    tilings += [Tiles(64, 96, k, 4, 2, 2)]  # a weight's last tile is moved back
    tilings += [Tiles(128, 224, k, 3, 1, 2), Tiles(32, 160, k, 4, 2)] * (dtype == "bfloat16")
    plain, *others = (jit(bound_matmul(problem, t, sms))(x, layers, np.int32(700))[:700] for t in tilings)
    exact = reference.swiglu(x, *layers, jnp.float32) if gated else reference.linear(x, layers, jnp.float32)
    assert relative_error(plain, exact[:700]) < 5e-3
    assert [same_bits(plain, other) for other in others] == [True] * len(others)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "shape", sorted({problem.name.split(maxsplit=1)[1] for problem, _ in table_entries()})
)
def test_every_table_entry_gives_the_same_bits(shape):
    entries = [
        (problem, tiles) for problem, tiles in table_entries() if problem.name.split(maxsplit=1)[1] == shape
    ]
    tallest, sms = max((problem for problem, _ in entries), key=lambda p: p.rows), jax.devices()[0].core_count
    (x, layers), plain = operands(tallest), Tiles(64, 64, 128 // tallest.itemsize, 3)
    expected = np.asarray(jit(bound_matmul(tallest, plain, sms))(x, layers, np.int32(tallest.rows)))
    assert np.isfinite(expected[:8].astype(np.float32)).all()
    for problem, tiles in entries:
        some = x._replace(values=x.values[: problem.rows]) if problem.itemsize == 1 else x[: problem.rows]
        some = some._replace(scale=x.scale[: problem.rows]) if problem.in_blocks else some
        out = jit(bound_matmul(problem, tiles, sms))(some, layers, np.int32(problem.rows))
        assert same_bits(out, expected[: problem.rows]), problem.name
