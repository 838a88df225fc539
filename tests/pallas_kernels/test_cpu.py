"""The CPU's kernels, as built for this processor and for each lesser one that it stands in for."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import Heads
from pallas_kernels.cpu.attention import attend
from pallas_kernels.cpu.compiler import Processor, this_processor
from pallas_kernels.cpu.ffi import OFFSETS
from pallas_kernels.cpu.matmul import matmul
from pallas_kernels.kv_cache import FP8
from pallas_kernels.portable import Portable
from pallas_kernels.portable.dense import gated
from pallas_kernels.spans import KeyRanges
from tests.pallas_kernels.harness import jit, normal, same_bits, shaped

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU as JAX's device")


def processors():
    own, kinds = this_processor(), {}
    for features in ("+sse2", "+sse2,+avx,+avx2,+fma", "+sse2,+avx,+avx2,+fma,+avx512f", own.features):
        if set(features.split(",")) <= set(own.features.split(",")):
            kind = Processor.having(features)
            kinds[kind.lanes, kind.pairs] = kind
    return [
        pytest.param(kind, id=f"{lanes} lanes{', pairs' * pairs}") for (lanes, pairs), kind in kinds.items()
    ]


def operands(layers, rows, width, depth, dtype):
    """With few enough bits that every product is exact."""
    rng = np.random.default_rng(0)
    return (rng.normal(size=(layers, n, depth)).astype(jnp.bfloat16).astype(dtype) for n in (rows, width))


def in_the_promised_order(x, weight, lanes, pairs):
    products = x.astype(np.float32)[:, :, None] * weight.astype(np.float32)[:, None]
    products = np.pad(products, [(0, 0)] * 3 + [(0, -x.shape[-1] % (2 * lanes))])
    if pairs:  # a lane takes the odd product first
        products = products.reshape(*products.shape[:3], -1, lanes, 2)[..., ::-1].swapaxes(-1, -2)
    total = np.float32(0)
    for step in np.moveaxis(products.reshape(*products.shape[:3], -1, lanes), 3, 0):
        total = total + step
    while total.shape[-1] > 1:
        total = total[..., ::2] + total[..., 1::2]
    return total[..., 0]


@pytest.mark.parametrize("processor", processors())
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_every_shape_sums_in_the_promised_order(processor, dtype):
    x, weight = operands(3, 9, 333, 1000, dtype)
    expected = in_the_promised_order(x, weight, processor.lanes, processor.pairs and dtype == jnp.bfloat16)
    np.testing.assert_allclose(expected, x.astype(float) @ weight.astype(float).mT, atol=1e-4)
    for layers, rows, width in ((3, 9, 333), (1, 1, 333), (2, 2, 1), (1, 4, 64)):
        out = jax.jit(partial(matmul, processor=processor))(x[:layers, :rows], weight[:layers, :width])
        assert same_bits(out, expected[:layers, :rows, :width])


def test_programs_on_many_threads_share_the_pool():
    x, weight = map(jnp.asarray, operands(1, 4, 1024, 512, jnp.bfloat16))
    expected, multiply = (
        in_the_promised_order(np.asarray(x), np.asarray(weight), *this_processor()[1::2]),
        jax.jit(matmul),
    )
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda _: same_bits(multiply(x, weight), expected), range(500)))


def test_every_thread_treats_subnormal_numbers_alike():
    x, weight = np.full((1, 64, 512), 1e-20, np.float32), np.full((1, 4096, 512), 1e-20, np.float32)
    assert len({value for _ in range(20) for value in np.unique(jax.jit(matmul)(x, weight))}) == 1


def attended(q, cache, table, ranges, heads, processor=None):
    run = jax.jit(partial(attend, heads=heads, processor=processor))
    acc, _, total = run(q, cache.view(f"u{cache.itemsize}"), np.int32(table), KeyRanges(*np.int32(ranges).T))
    return np.asarray(acc / total)


# Heads that fill no whole vectors, more heads than registers, and the widest there are.
SHAPES = [(Heads(6, 2, 72), jnp.bfloat16), (Heads(2, 2, 10), jnp.float32), (Heads(4, 1, 96, fp8=True), FP8)]
SLOW_SHAPES = [(Heads(40, 1, 64), jnp.bfloat16), (Heads(8, 2, 512), jnp.float32)]


@pytest.mark.parametrize("processor", processors())
@pytest.mark.parametrize(
    ("heads", "dtype"), SHAPES + [pytest.param(*shape, marks=pytest.mark.exhaustive) for shape in SLOW_SHAPES]
)
def test_attention_agrees_with_float64(processor, heads, dtype):
    q = normal(0, 3, heads.query, heads.dim, scale=2, dtype=jnp.bfloat16 if heads.fp8 else dtype)
    cache = normal(1, 300, 2, heads.kv, 8, heads.dim, dtype=dtype)
    table = np.random.default_rng(2).permutation(300).reshape(2, 150)
    ranges = [(0, 0, 0, 0), (1, 1, 0, 1199), (2, 0, 509, 513), (1, 0, 37, 1024), (0, 1, 1023, 1023)]
    outs = attended(q, cache, table, ranges, heads, processor)
    for (row, sequence, first, last), out in zip(ranges, outs, strict=True):
        own = (
            cache[table[sequence]].astype(float).transpose(1, 2, 0, 3, 4).reshape(2, heads.kv, -1, heads.dim)
        )
        keys, values = own[:, :, first : last + 1].repeat(heads.group, axis=1)
        weights = np.exp(np.einsum("hd,hkd->hk", q[row].astype(float), keys) / heads.dim**0.5)
        exact = np.einsum("hk,hkd->hd", weights / weights.sum(1, keepdims=True), values)
        np.testing.assert_allclose(out, exact, atol=5e-6)


def test_every_fp8_number_is_widened_exactly():
    heads, every = Heads(4, 1, 96, fp8=True), np.resize(np.arange(256, dtype=np.uint8), (3, 96)).view(FP8)
    cache = np.zeros((1, 2, 1, 8, 96), FP8)
    cache[0, 1, 0, :3] = every
    q, ranges = np.zeros((1, 4, 96), jnp.bfloat16), [(0, 0, key, key) for key in range(3)]
    np.testing.assert_array_equal(attended(q, cache, [[0]], ranges, heads)[:, 0], every.astype(np.float32))


def test_numbers_that_name_no_row_or_page_read_the_first():
    heads, q, cache = Heads(6, 2, 72), normal(0, 1, 6, 72), normal(1, 2, 2, 2, 8, 72)
    ranges = [(0, 0, 0, 40), (2**30, -5, 0, 40), (-1, 1, 0, 40)]
    good, *wild = attended(q, cache, [[0, 0], [2**30, -(2**30)]], ranges, heads)
    assert np.isfinite(good).all() and all(same_bits(out, good) for out in wild)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler to read XLA's header")
def test_the_offsets_are_those_of_xlas_header():
    checks = "".join(
        f"static_assert(offsetof(XLA_FFI_{struct}, {field}) == {offset});\n"
        for struct, fields in OFFSETS.items()
        for field, offset in fields.items()
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-I", jax.ffi.include_dir(), "-"]
    subprocess.run(command, input='#include "xla/ffi/api/c_api.h"\n' + checks, text=True, check=True)


def test_only_a_small_plain_layer_keeps_its_ops_on_one_thread():
    starts_early, small = Portable(on_cpu=True).starts_early, shaped(576, 1536)
    assert starts_early(2, small) and not starts_early(16, small)
    others = shaped(4096, 14336), shaped(4, 576, 1536), shaped(576, 1536, dtype=jnp.int8)
    assert not any(starts_early(2, weight) for weight in others)
    assert not Portable(on_cpu=False).starts_early(2, small)


def test_an_early_start_shares_no_op_among_threads_and_moves_no_bit():
    def activate(gate, up):
        return gated(gate, up, "silu")

    args = [jnp.asarray(normal(seed, 8, 1536), jnp.float32) for seed in range(2)]
    early = jit(activate, early_start=True).lower(*args).compile()
    assert 'outer_dimension_partitions":["' not in early.as_text()
    assert same_bits(early(*args), jit(activate)(*args))
