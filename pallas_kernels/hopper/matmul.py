"""A persistent, warp-specialised matmul whose bits do not depend on its tiling.

`ring.py` has the arithmetic. The tiling only decides who computes an element, and when.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.adapters import Deltas
from pallas_kernels.backend import SKIP_PADDING_FROM, Projection
from pallas_kernels.hopper.gathering import CopyingRing, barrier_memory
from pallas_kernels.hopper.ring import Ring, piece_of, ring_memory
from pallas_kernels.hopper.tiles import Tiles
from pallas_kernels.mosaic import epilogue
from pallas_kernels.mosaic.block_scales import ScaleStages, scale_memory, take_apart
from pallas_kernels.mosaic.common import WGMMA_ROWS, Ref, swizzled
from pallas_kernels.mosaic.launch import EARLY_START_ROWS, await_inputs, call_kernel, let_next_start
from pallas_kernels.mosaic.widening import Part, Widening
from pallas_kernels.quantize import BLOCK_OUTPUTS, Rows

BAND_ROWS = 2048  # tiles go down bands of this many rows, so that those in flight share operands in L2
_WGMMA = plgpu.Layout.WGMMA


def matmul(
    x: Rows,
    projections: Sequence[Projection],
    live: jax.Array,
    *,
    tiles: Tiles,
    sms: int,
    gated: bool,
    out_dtype: DTypeLike,
    activation: str = "silu",
    multiplier: float = 1.0,
    onto: jax.Array | None = None,
    deltas: Deltas | None = None,
) -> jax.Array:
    """`x` times the `[out, in]` weights side by side or, if `gated`, `epilogue.gated` of its two products.

    The result is multiplied before it is rounded. The copy engine adds it to `onto`, in place and once for
    each element.
    """
    operands, projections, block_scales = take_apart(x, projections)
    (rows, depth), dtype = operands[0].shape, operands[0].dtype
    widths = [len(projection.weight) for projection in projections[: 1 if gated else None]]
    height = min(rows, tiles.m)
    share, stored = tiles.share, min(tiles.share, height)
    out_n = tiles.n // 2 if gated else tiles.n
    piece, out_buffers = tiles.out_staging(widths, gated, jnp.dtype(out_dtype).itemsize, bool(block_scales))
    steps, alike = depth // tiles.k, math.gcd(BLOCK_OUTPUTS, out_n, *widths)
    stages = min(tiles.stages, steps + 1)
    starts = [*itertools.accumulate(widths, initial=0)]
    first_tiles = [*itertools.accumulate((-(-width // out_n) for width in widths), initial=0)]
    row_tiles, column_tiles = rows // (height * tiles.cluster_m), -(-first_tiles[-1] // tiles.cluster_n)
    ragged = column_tiles * tiles.cluster_n * out_n > starts[-1]
    cluster = {name: size for name, size in (("cm", tiles.cluster_m), ("cn", tiles.cluster_n)) if size > 1}
    workers = min(row_tiles * column_tiles, sms * tiles.resident // math.prod(cluster.values()))
    band = min(row_tiles, BAND_ROWS // (tiles.m * tiles.cluster_m))

    skips_padding = rows >= SKIP_PADDING_FROM
    # The first steps' weights are fetched before the inputs are ready. More would delay the first inputs.
    early_steps = 0 if skips_padding else min(stages, -(-steps // 4))
    # A block that moves registers holds all of its SM's, and so keeps the next kernel out.
    moves_registers = tiles.consumers == 2 and (share * tiles.n > WGMMA_ROWS * 128 or dtype.itemsize == 1)

    # Loading scales before the loop hides their latency, if the accumulator leaves registers to hold them.
    crowded = tiles.consumers > 2 or tiles.resident > 1  # then a thread has only 128
    loads_early = share * tiles.n <= WGMMA_ROWS * 128 and not (deltas and crowded)
    spare = 32 if crowded else 64  # registers, for the adapters' B

    def place(tile: jax.Array) -> tuple[jax.Array, Any]:
        """A column tile's first column, and how many of its columns the tile before it has too.

        A tile that would stick out of its weight is moved back to end with it.
        """
        if not ragged:
            return tile * out_n, 0
        wanted, end = tile * out_n, jnp.int32(starts[1])
        for first_tile, (start, stop) in zip(first_tiles[1:], itertools.pairwise(starts[1:]), strict=False):
            wanted = jnp.where(tile >= first_tile, start + (tile - first_tile) * out_n, wanted)
            end = jnp.where(tile >= first_tile, stop, end)
        column = jnp.minimum(wanted, end - out_n)
        return column, wanted - column

    def parts_at(column: jax.Array) -> list[Part]:
        if gated:
            return [(0, column), (1, column)]
        passed = [(column >= start).astype(jnp.int32) for start in starts[1:-1]]
        return [
            (
                sum(passed),
                column - sum(is_past * width for is_past, width in zip(passed, widths, strict=False)),
            )
        ]

    def matmul_kernel(x_refs: Any, live_ref: Ref, projection_refs: Any, onto_ref: Ref, *refs: Ref) -> None:
        scale_refs, widening, new_ref, x_smem, w_smem, out_smem, scale_smem, full, free, copied = refs
        ring: Any = Ring(x_smem, w_smem, full, free, tiles, height, steps)
        if scales := scale_refs and ScaleStages(scale_smem, tiles.n, tiles.k, alike=alike):
            ring = CopyingRing(x_smem, w_smem, full, free, tiles, height, steps, copied, scales=scales)
            ring.initialise()
        out_ref = new_ref if onto is None else onto_ref
        x_ref, w_refs = x_refs[0], [projection.weight for projection in projection_refs]
        worker, wg = lax.axis_index("worker"), lax.axis_index("wg")
        in_cluster: dict[str, Any] = {"cm": 0, "cn": 0} | {name: lax.axis_index(name) for name in cluster}
        live_tiles: Any = jnp.int32(row_tiles)
        if not (gated and rows > EARLY_START_ROWS):
            let_next_start()
        if skips_padding:
            await_inputs()
            live_tiles = lax.div(live_ref[0] + (rows // row_tiles - 1), rows // row_tiles)
        own_tiles = lax.div(live_tiles * column_tiles - worker + (workers - 1), workers)

        def corner(nth: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
            tile = nth * workers + worker
            top, within = lax.div(tile, band * column_tiles) * band, lax.rem(tile, band * column_tiles)
            band_height = jnp.minimum(band, live_tiles - top)
            down, across = top + lax.rem(within, band_height), lax.div(within, band_height)
            row = (down * tiles.cluster_m + in_cluster["cm"]) * height
            return row, *place(across * tiles.cluster_n + in_cluster["cn"])

        def fetch(source: Ref, target: Ref, stage: jax.Array, shared_along: str) -> None:
            axes = shared_along if shared_along in cluster else None
            plgpu.copy_gmem_to_smem(source, target, full.at[stage], collective_axes=axes)

        def produce(nth: jax.Array, row: jax.Array, layers: Sequence[int], column: jax.Array) -> None:
            def fetch_weights(step: jax.Array, stage: jax.Array) -> None:
                tile = pl.ds(pl.multiple_of(column, piece), out_n), pl.ds(step * tiles.k, tiles.k)
                for i, layer in enumerate(layers):
                    fetch(w_refs[layer].at[tile], w_smem.at[stage, pl.ds(i * out_n, out_n)], stage, "cm")
                if scales:
                    groups = [[scale_refs.weights[layer]] for layer in layers]
                    scales.fetch_weights(nth * steps + step, step, groups, 0, column)

            @pl.when(not skips_padding and nth == 0)
            def _() -> None:
                pl.loop(0, early_steps)(lambda step: fetch_weights(step, step))
                await_inputs()

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                count = nth * steps + step
                stage = ring.await_free(count)
                pl.when(skips_padding or count >= early_steps)(lambda: fetch_weights(step, stage))
                source = x_ref.at[pl.ds(row, height), pl.ds(step * tiles.k, tiles.k)]
                fetch(source, x_smem.at[pl.ds(stage * height, height)], stage, "cn")
                if scales:
                    own = [row + at for at in scales.own(height)]
                    scales.fetch_rows(count, step, scale_refs.rows, own, height)
                    ring.arrive_once_copied(stage)

            if widening:  # the consumers are still a ring's length behind
                widening.prefetch(row, height, [(layer, column) for layer in layers], out_n)

        def producer() -> None:
            if moves_registers:
                plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, own_tiles)
            def _(nth: jax.Array) -> None:
                row, column, _ = corner(nth)
                if gated or len(w_refs) == 1:
                    produce(nth, row, range(len(w_refs)), column)
                    return
                for layer, (start, end) in enumerate(itertools.pairwise(starts)):

                    @pl.when((start <= column) & (column < end))
                    def _(layer: int = layer, start: int = start) -> None:
                        produce(nth, row, [layer], column - start)

            ring.await_last(own_tiles)

        def consumer() -> None:
            if moves_registers:
                plgpu.set_max_registers(232, action="increase")
            await_inputs()

            @pl.loop(0, own_tiles)
            def _(nth: jax.Array) -> None:
                row, column, repeated = corner(nth)

                def load_vectors() -> tuple[Any, ...]:
                    groups = [[refs] for refs in projection_refs] if gated else [projection_refs]
                    columns = (epilogue.load_columns(group, column, out_n, piece) for group in groups)
                    slots = widening and widening.slots_of(row + wg * share, stored, _WGMMA)
                    return slots, epilogue.load_rows(x_refs, row + wg * share, share), *columns

                vectors = load_vectors() if loads_early else None
                totals = ring.products(nth, wg)
                slots, by_row, *by_column = vectors or load_vectors()

                def finished(side: int, i: int) -> jax.Array:
                    total = piece_of(totals, side * out_n + i * piece, piece)
                    return epilogue.finish(total, by_row, by_column[side][i])

                sides, adapted = range(len(by_column)), None
                if widening:
                    plain = [[finished(side, i) for i in range(out_n // piece)] for side in sides]
                    adapted = widening.add(plain, parts_at(column), row + wg * share, slots, _WGMMA, spare)
                for i, at in enumerate(range(0, out_n, piece)):
                    result, *up = (adapted[side][i] if adapted else finished(side, i) for side in sides)
                    if gated:
                        result = epilogue.gated(result, up[0], activation)
                    if multiplier != 1:
                        result *= multiplier
                    staging = out_smem.at[wg, i % out_buffers]
                    plgpu.wait_smem_to_gmem(out_buffers - 1, wait_read_only=True)
                    staging[...] = result.astype(out_dtype)
                    plgpu.commit_smem()
                    columns = pl.ds(pl.multiple_of(column + at, piece), piece)
                    plgpu.copy_smem_to_gmem(
                        staging.at[:stored],
                        out_ref.at[pl.ds(row + wg * share, stored), columns],
                        predicate=at >= repeated if ragged else None,
                        reduction_op=None if onto is None else "add",
                    )

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        lax.cond(wg == tiles.consumers, producer, consumer)

    free: Any = plgpu.Barrier(num_arrivals=tiles.consumers, num_barriers=stages)
    if cluster:
        free = plgpu.ClusterBarrier(
            collective_axes=tuple(cluster), num_arrivals=tiles.consumers, num_barriers=stages
        )
    sum_ref = None if onto is None else jax.new_ref(onto)
    by_lane = {"lowering_semantics": plgpu.LoweringSemantics.Lane} if deltas or block_scales else {}
    out = call_kernel(
        matmul_kernel,
        (operands, live.reshape(1), projections, sum_ref, block_scales, Widening.of(deltas)),
        jax.ShapeDtypeStruct((rows, starts[-1]), out_dtype) if onto is None else None,
        [
            *ring_memory(tiles, stages, height, dtype),
            swizzled((tiles.consumers, out_buffers, share, piece), out_dtype),
            scale_memory(block_scales, stages, tiles.consumers * share, tiles.n, tiles.k),
            plgpu.Barrier(num_arrivals=3 if gated else 2, num_barriers=stages),
            free,
            block_scales and barrier_memory(stages),
        ],
        name="swiglu" if gated else "linear",
        grid={"worker": workers},
        cluster=cluster,
        warpgroups=tiles.consumers + 1,
        reduction_scratch_bytes=0,
        **by_lane,
    )
    return out if sum_ref is None else jax.freeze(sum_ref)
