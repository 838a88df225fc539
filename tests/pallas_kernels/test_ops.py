"""One suite for every backend: each op is close to its reference, and a row's bits are its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import reference
from pallas_kernels.backend import Heads
from pallas_kernels.hopper import Hopper
from pallas_kernels.portable import Portable
from tests.pallas_kernels.harness import PagedSequences, jit, normal, relative_error, same_bits

TOLERANCE = {jnp.float32: 1e-5, jnp.bfloat16: 5e-3}


@pytest.fixture(
    params=[
        pytest.param(("portable", jnp.float32), id="portable-float32"),
        pytest.param(("portable", jnp.bfloat16), id="portable-bfloat16"),
        pytest.param(("hopper", jnp.bfloat16), id="hopper", marks=pytest.mark.hopper),
    ]
)
def setting(request):
    name, dtype = request.param
    device = jax.devices()[0]
    return Hopper(device.core_count) if name == "hopper" else Portable(device.platform == "cpu"), dtype


def check_rows(op, expected, tolerance, *inputs):
    """Run `op` on 1,024 rows, then on a few of them at another offset, with NaN for padding."""
    whole = np.asarray(jit(op)(np.int32(1024), *inputs))
    assert relative_error(whole, expected) < tolerance
    smallest = 2 if jax.default_backend() == "cpu" else 8
    for rows, live in [(smallest, 1), (32, 19), (192, 130), (512, 300)]:
        some = [np.pad(x[5 : 5 + live], [(0, rows - live), (0, 0)], constant_values=np.nan) for x in inputs]
        assert same_bits(np.asarray(jit(op)(np.int32(live), *some))[:live], whole[5 : 5 + live]), rows


@pytest.mark.parametrize(("widths", "out_dtype"), [((576, 192, 192), None), ((640,), jnp.float32)])
def test_linear(setting, widths, out_dtype):
    backend, dtype = setting
    x, weights = normal(0, 1024, 576, dtype=dtype), [normal(n, n, 576, dtype=dtype) for n in widths]
    weights[-1] = -weights[-1]
    out_dtype = out_dtype or dtype
    expected = reference.linear(x, weights, jnp.float32)
    packed = [backend.pack(weight) for weight in weights]
    assert same_bits(backend.embed(jnp.asarray(packed[0]), np.array([100, 3])), weights[0][[100, 3]])
    check_rows(lambda live, x: backend.linear(x, packed, live, out_dtype), expected, TOLERANCE[out_dtype], x)


def test_swiglu(setting):
    backend, dtype = setting
    x, (gate, up) = normal(0, 1024, 576, dtype=dtype), normal(1, 2, 320, 576, scale=0.1, dtype=dtype)
    expected = reference.swiglu(x, gate, up)
    gate, up = backend.pack(gate), backend.pack(up)
    check_rows(lambda live, x: backend.swiglu(x, gate, up, live), expected, TOLERANCE[dtype], x)


@pytest.mark.parametrize("width", [576, 4096])
def test_add_rms_norm(setting, width):
    backend, dtype = setting
    (x, residual), weight = normal(0, 2, 1024, width, scale=0.01, dtype=dtype), normal(1, width, dtype=dtype)

    def op(live, x, residual):
        return jnp.hstack(backend.add_rms_norm(x, residual, weight, 1e-5, live))

    expected = np.hstack(reference.add_rms_norm(jnp.asarray(x), residual, weight, 1e-5))
    check_rows(op, expected, TOLERANCE[dtype], x, residual)


def projections(heads, lengths, dtype):
    width = (heads.query + 2 * heads.kv) * heads.dim
    return [normal(length, length, width, scale=1.5, dtype=dtype) for length in lengths]


@pytest.mark.parametrize(
    "heads", [Heads(9, 3, 64), Heads(8, 2, 128), Heads(2, 2, 128), Heads(14, 1, 64)], ids=str
)
def test_attention_is_the_same_however_it_is_cut(setting, heads):
    backend, dtype = setting
    if backend == Portable(on_cpu=False) and heads.group != 3:
        pytest.skip("on a GPU, the portable backend treats all head shapes alike")
    sequences = projections(heads, (1300, 700, 30), dtype)
    paged = PagedSequences(backend, heads, sequences, page_size=64)
    whole = paged.run(2048, chunks=[(i, 0, len(qkv)) for i, qkv in enumerate(sequences)])
    for qkv, out in zip(sequences, whole, strict=True):
        assert relative_error(out, reference.attention(qkv, paged.rope[: len(qkv)], heads)) < TOLERANCE[dtype]

    edges = [0, 1, 15, 16, 63, 64, 127, 128, 511, 512, 513, 1023, 1024, 1299]
    decodes = [(0, at) for at in edges] + [(1, 699)]
    for rows, some in ((16, decodes), (256, [(0, at) for at in range(1045, 1300)])):
        for (sequence, at), out in zip(some, paged.run(rows, some), strict=True):
            assert same_bits(out[0], whole[sequence][at]), (rows, at)

    paged = PagedSequences(backend, heads, sequences, page_size=16)
    for step, start in enumerate(range(0, 1300, 131)):
        decodes = [(2, step - 1)] if step else []
        chunks = [(0, start, min(start + 131, 1300)), (1, step * 70, step * 70 + 70)]
        work = [(sequence, at, at + 1) for sequence, at in decodes] + chunks
        for (sequence, begin, end), out in zip(work, paged.run(256, decodes, chunks), strict=True):
            assert same_bits(out, whole[sequence][begin:end]), (sequence, begin)


def test_nan_left_in_a_page_does_not_reach_its_next_owner(setting):
    backend, dtype = setting
    heads = Heads(9, 3, 64)
    clean, spoiled = projections(heads, (30, 30), dtype)
    spoiled[:] = np.nan
    paged = PagedSequences(backend, heads, [clean, spoiled], page_size=16)
    paged.table[1] = paged.table[0]
    (before,) = paged.run(256, chunks=[(0, 0, 5)])
    (poisoned,) = paged.run(256, chunks=[(1, 0, 30)])
    (after,) = paged.run(256, chunks=[(0, 0, 5)])
    assert np.isnan(poisoned.astype(np.float32)).all()
    assert same_bits(before, after)
