"""The residual add and RMSNorm. A block takes one row, so the order of its sum depends on the width alone."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.common import SKIP_PADDING_FROM, Ref, compiler_params

THREADS = 128


def add_rms_norm(
    x: jax.Array, residual: jax.Array, weight: jax.Array, eps: float, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows, width = x.shape
    spare = width % THREADS
    # Threads take equal shares, so a width with a remainder gets a second window that overlaps the first.
    windows = [pl.ds(0, width - spare)] + ([pl.ds(width - THREADS, THREADS)] if spare else [])

    def norm_kernel(
        x_ref: Ref, residual_ref: Ref, w_ref: Ref, live_ref: Ref, out_ref: Ref, sum_ref: Ref
    ) -> None:
        row = lax.axis_index("row")

        @pl.when(rows < SKIP_PADDING_FROM or row < live_ref[0])
        def _() -> None:
            gains = [w_ref[at].astype(jnp.float32) for at in windows]
            sums = [x_ref[row, at] + residual_ref[row, at] for at in windows]
            wide = [total.astype(jnp.float32) for total in sums]
            squares = jnp.sum(wide[0] * wide[0])
            if spare:
                layout = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
                unseen = plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=layout) >= THREADS - spare
                squares += jnp.sum(jnp.where(unseen, wide[1] * wide[1], 0.0))
            scale = lax.rsqrt(squares + width * eps) * width**0.5
            for at, total, values, gain in zip(windows, sums, wide, gains, strict=True):
                sum_ref[row, at] = total
                out_ref[row, at] = (values * scale * gain).astype(x.dtype)

    return plgpu.kernel(
        norm_kernel,
        out_type=(jax.ShapeDtypeStruct(x.shape, x.dtype),) * 2,
        grid=(rows,),
        grid_names=("row",),
        compiler_params=compiler_params(),
    )(x, residual, weight, live.reshape(1))
