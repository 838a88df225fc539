"""The 4-bit and block quantisers. tests/checkpoint/test_quantize.py has the one for W8A8."""

import jax
import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn

from jaxinfer.checkpoint.nibbles import spread
from jaxinfer.models.rounding import quantize_blocks, quantize_int4, quantize_mxfp4

pytestmark = pytest.mark.gpu_quantization


def weights(dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_t(5, (2, 96, 384)) * 2.0 ** rng.integers(-40, 40, (2, 96, 1))
    values[0, 0] = 0
    return values.astype(dtype)


@pytest.mark.parametrize(("group", "dtype"), [(128, bfloat16), (32, np.float32)])
def test_int4_has_the_bits_of_exact_arithmetic_and_beats_the_full_range(group, dtype):
    weight = weights(dtype)
    codes, scales = map(np.asarray, jax.jit(quantize_int4, static_argnums=1)(weight, group))

    groups = weight.astype(np.float64).reshape(2, 96, -1, group)
    largest = abs(groups).max(-1, keepdims=True)
    largest[largest == 0] = 1
    factors = (np.linspace(1.05, 0.7, 8) / 7.5).astype(np.float32).reshape(-1, 1, 1, 1, 1)
    tried = (largest.astype(np.float32) * factors).astype(bfloat16).astype(np.float64)
    unit = 2.0 ** (12 - np.floor(np.log2(largest)))

    def steps(scale):
        return np.clip(np.round(groups / scale), -8, 7)

    errors = ((np.round(groups * unit) - steps(tried) * tried * unit) ** 2).sum(-1, keepdims=True)
    best = np.take_along_axis(tried, errors.argmin(0)[None], 0)[0]
    assert np.array_equal(scales, best[..., 0])
    assert np.array_equal(spread(codes), (steps(best) + 8).reshape(weight.shape))

    def error(scale):
        return (((steps(scale) * scale - groups) / largest) ** 2).mean()

    assert error(best) < 0.93 * error(largest / 7.5)


def test_mxfp4_rounds_as_ml_dtypes_does():
    weight = weights(bfloat16)[:, 1:]
    codes, scales = map(np.asarray, jax.jit(quantize_mxfp4)(weight))
    groups = weight.astype(np.float64).reshape(2, 95, -1, 32)
    exponents = np.floor(np.log2(abs(groups).max(-1))) - 2
    assert np.array_equal(scales, exponents + 127)
    expected = np.clip(groups / 2 ** exponents[..., None], -6, 6).astype(float4_e2m1fn)
    assert spread(codes).tobytes() == expected.tobytes()


@pytest.mark.parametrize("rows", [1, 32])
def test_each_block_fills_the_range_of_fp8_though_the_last_is_cut_short(rows):
    weight = weights(np.float32)[:, 1:, :320]
    quantize = jax.jit(quantize_blocks, static_argnums=1)
    values, scales = (np.asarray(x).astype(np.float32) for x in quantize(weight, rows))
    assert (scales == scales[:, np.arange(95) // rows * rows]).all()
    for block, start in enumerate(range(0, 320, 128)):
        own, original = values[..., start : start + 128], weight[..., start : start + 128]
        assert (np.maximum.reduceat(abs(own).max(-1), range(0, 95, rows), axis=1) == 448).all()
        assert (abs(own - original / scales[..., block, None]) <= abs(own) / 16 + 2**-10).all()
