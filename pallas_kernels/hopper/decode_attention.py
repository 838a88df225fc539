"""Paged attention for rows of one token: their segments are dealt out to the SMs, then folded in order."""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import EMPTY, SEGMENT, Heads, State
from pallas_kernels.hopper import online_softmax as softmax
from pallas_kernels.hopper.common import ROW_GROUP, WGMMA_ROWS, Ref, compiler_params, deal, swizzled
from pallas_kernels.hopper.kv_ring import Ring, fetch_block, kv_ring_types, ring_type
from pallas_kernels.hopper.online_softmax import BLOCK
from pallas_kernels.spans import KeyRanges, Spans, expand, running_total

# Parts beyond one a row. A full pool has fewer segments, unless requests share long prefixes.
SPARE_PARTS = 1024
STATE_WIDTH = 128  # one value for each thread of the folding block
PARTS_PER_SM = 8
FEW_ROWS = 16  # up to here latency decides the time, and beyond it bandwidth


class DecodePlan(NamedTuple):
    work: jax.Array  # a row for each part: row, sequence, first key, last key, its state, number of parts
    parts: jax.Array  # for each row: its first state, and how many it has


def plan_decode(
    spans: Spans, rows: int, max_length: int, heads: Heads, sms: int, spare: int = SPARE_PARTS
) -> DecodePlan:
    """Cut each row's keys into parts, longest first.

    The fold goes first to last, so only a row's first part can hold several segments. It holds as many as
    still leave the SMs balanced, and more if the spare parts run out.
    """
    spare = min(spare, rows * ((max_length - 1) // SEGMENT))
    live, position = spans.is_decode[:rows], spans.position[:rows]
    lowest = spans.first_visible(heads.window)[:rows]
    segments = jnp.where(live, position // SEGMENT - lowest // SEGMENT + 1, 0)
    together = jnp.maximum(1, segments.sum() * heads.kv // (sms * PARTS_PER_SM))
    granted = jnp.minimum(running_total(jnp.maximum(segments - together, 0)), spare)
    counts = live + granted - jnp.pad(granted[:-1], (1, 0))

    state, used = jnp.arange(rows + spare), counts.sum()
    row, part = expand(counts, len(state))
    last_segment = (position // SEGMENT + 1 - counts)[row] + part
    first_key = jnp.where(part == 0, lowest[row], last_segment * SEGMENT)
    last_key = jnp.minimum(position[row], (last_segment + 1) * SEGMENT - 1)
    work = row, spans.sequence[row], first_key, last_key, state, jnp.broadcast_to(used, state.shape)
    order = jnp.argsort(jnp.where(state < used, first_key - last_key, 1))
    return DecodePlan(
        jnp.stack(work, axis=1)[order], jnp.stack([running_total(counts) - counts, counts], axis=1)
    )


def decode_attention(
    q: jax.Array, cache: jax.Array, page_table: jax.Array, plan: DecodePlan, heads: Heads, sms: int
) -> jax.Array:
    """`q[rows, heads, dim]`."""
    states = _attend_parts(_grouped(q, heads), cache, page_table, plan.work, sms)
    return _fold_parts(states, plan.parts, heads, q.dtype)


def attend_ranges(
    q: jax.Array, cache: jax.Array, page_table: jax.Array, ranges: KeyRanges, heads: Heads, sms: int
) -> State:
    state, used = jnp.arange(len(ranges.row)), (ranges.first <= ranges.last).sum()
    work = jnp.stack([*ranges, state, jnp.broadcast_to(used, state.shape)], axis=1)
    longest_first = work[jnp.argsort(ranges.first - ranges.last)]
    acc, top, total = _attend_parts(_grouped(q, heads), cache, page_table, longest_first, sms)
    fields = acc[..., : heads.dim], top[..., None], total[..., None]
    return State(*(x[:, :, : heads.group].reshape(len(work), heads.query, -1) for x in fields))


def normalise(state: State, heads: Heads, dtype: Any) -> jax.Array:
    """Through the fold kernel, whose reciprocal is not XLA's."""
    acc, top, total = (_grouped(field, heads) for field in state)
    acc = jnp.pad(acc, [(0, 0)] * 3 + [(0, STATE_WIDTH - heads.dim)])
    row = jnp.arange(len(acc))
    parts = jnp.stack([row, jnp.ones_like(row)], axis=1)
    return _fold_parts(State(acc, top[..., 0], total[..., 0]), parts, heads, dtype)


def _grouped(x: jax.Array, heads: Heads) -> jax.Array:
    """`[rows, heads, n]` as `[rows, kv_heads, whole groups of rows, n]`."""
    grouped = x.reshape(len(x), heads.kv, heads.group, -1)
    return jnp.pad(grouped, [(0, 0), (0, 0), (0, -heads.group % ROW_GROUP), (0, 0)])


def _attend_parts(q: jax.Array, cache: jax.Array, page_table: jax.Array, work: jax.Array, sms: int) -> State:
    _, kv_heads, height, dim = q.shape
    sms = min(sms, len(work) * kv_heads)
    # Smaller copies read less of a last page's unused end, but take longer to issue.
    run = min(cache.shape[3], BLOCK if len(q) <= FEW_ROWS else 16)

    def decode_kernel(q_ref: Ref, cache_ref: Ref, table_ref: Ref, work_ref: Ref, *refs: Any) -> None:
        *out_refs, queries, keys, values, out_smem = refs
        rings: list[Ring] = [queries, keys, values]
        sm = lax.axis_index("sm")
        # The count is read from this SM's first entry, so one memory access brings both.
        laps, item_at = deal(work_ref[lax.div(sm, kv_heads), 5] * kv_heads, sm, sms)

        def read(lap: jax.Array) -> tuple[jax.Array, ...]:
            item = item_at(lap)
            return lax.rem(item, kv_heads), *(work_ref[lax.div(item, kv_heads), i] for i in range(5))

        def produce(lap: jax.Array, done: jax.Array) -> jax.Array:
            head, row, sequence, first, last, _target = read(lap)
            plgpu.barrier_wait(queries.free.at[lap & 1])
            plgpu.copy_gmem_to_smem(
                q_ref.at[row, head], queries.smem.at[lap & 1, :height], queries.full.at[lap & 1]
            )
            begin, end = lax.div(first, BLOCK), lax.div(last, BLOCK) + 1

            @pl.loop(begin, end)
            def _(block: jax.Array) -> None:
                slot = (done + block - begin) & 1
                fetch_block(cache_ref, table_ref.at[sequence], head, block, last, [keys, values], slot, run)

            return done + end - begin

        def consume(lap: jax.Array, done: jax.Array) -> jax.Array:
            head, _, _, first, last, target = read(lap)
            begin, end = lax.div(first, BLOCK), lax.div(last, BLOCK) + 1
            plgpu.barrier_wait(queries.full.at[lap & 1])

            def step(block: jax.Array, state: State) -> State:
                slot, low, high = (done + block - begin) & 1, first - block * BLOCK, last - block * BLOCK
                plgpu.barrier_wait(keys.full.at[slot])

                def score(acc: Ref) -> jax.Array:
                    plgpu.wgmma(acc, queries.smem.at[lap & 1], keys.smem.at[slot].transpose((1, 0)))
                    return acc[...]

                scores = pl.run_scoped(score, plgpu.ACC((WGMMA_ROWS, BLOCK), jnp.float32))
                plgpu.barrier_arrive(keys.free.at[slot])
                masked = lax.cond(
                    (low > 0) | (high < BLOCK - 1),
                    lambda: jnp.where(
                        (softmax.index(1) >= low) & (softmax.index(1) <= high), scores, -jnp.inf
                    ),
                    lambda: scores,
                )
                weights, state = softmax.weigh(state, masked, q.dtype)
                plgpu.barrier_wait(values.full.at[slot])
                state = softmax.add_values(state, weights, values.smem.at[slot])
                plgpu.barrier_arrive(values.free.at[slot])
                return state

            def one_segment(segment: jax.Array, state: State) -> State:
                start = segment * (SEGMENT // BLOCK)
                stop = jnp.minimum(end, start + SEGMENT // BLOCK)
                blocks = jnp.maximum(start, begin), stop
                return softmax.fold(state, lax.fori_loop(*blocks, step, softmax.fresh(dim)))

            segments = lax.div(begin, SEGMENT // BLOCK), lax.div(last, SEGMENT) + 1
            state = lax.fori_loop(*segments, one_segment, softmax.fresh(dim))
            plgpu.barrier_arrive(queries.free.at[lap & 1])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for smem, value in zip(out_smem, state, strict=True):
                smem[...] = value
            plgpu.commit_smem()
            acc, top, total = (ref.at[target, head] for ref in out_refs)
            for smem, gmem in zip(out_smem, (acc.at[:, :dim], top, total), strict=True):
                plgpu.copy_smem_to_gmem(smem.at[:height], gmem)
            return done + end - begin

        def producer() -> None:
            lax.fori_loop(0, laps, produce, jnp.int32(0))
            for ring in rings:
                ring.close()

        def consumer() -> None:
            for ring in rings:
                ring.open()
            lax.fori_loop(0, laps, consume, jnp.int32(0))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        lax.cond(lax.axis_index("wg") == 1, producer, consumer)

    lead, column = (len(work), kv_heads, height), plgpu.SMEM((WGMMA_ROWS,), jnp.float32)
    kernel = plgpu.kernel(
        decode_kernel,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*lead, STATE_WIDTH), lead, lead)],
        scratch_types=[
            ring_type((WGMMA_ROWS, dim), q.dtype, copies=1, consumers=1),
            *kv_ring_types(cache, run, consumers=1),
            (swizzled((WGMMA_ROWS, dim), jnp.float32), column, column),
        ],
        grid=(sms,),
        grid_names=("sm",),
        num_threads=2,
        thread_name="wg",
        compiler_params=compiler_params(),
    )
    return State(*kernel(q, cache, page_table, work))


def _fold_parts(states: State, parts: jax.Array, heads: Heads, dtype: Any) -> jax.Array:
    # A block keeps several loads in flight: of one head's parts if rows are few, else of several heads.
    unroll, together = (16, 1) if len(parts) <= FEW_ROWS else (3, math.gcd(heads.group, 4))

    def fold_kernel(acc_ref: Ref, top_ref: Ref, total_ref: Ref, parts_ref: Ref, out_ref: Ref) -> None:
        row, first_head = lax.axis_index("row"), lax.axis_index("heads") * together
        first, count = parts_ref[row, 0], parts_ref[row, 1]
        kv_head, within = lax.div(first_head, heads.group), lax.rem(first_head, heads.group)

        def spread(value: Any) -> jax.Array:
            layout = plgpu.Layout.WG_STRIDED((STATE_WIDTH,), vec_size=1)
            return plgpu.layout_cast(jnp.full((STATE_WIDTH,), value, jnp.float32), layout)

        def load(part: jax.Array, head: int) -> State:
            at = first + jnp.minimum(part, count - 1), kv_head, within + head
            # Past the last part, an empty maximum gives that part a weight of exactly zero.
            return State(
                acc_ref[at], spread(jnp.where(part < count, top_ref[at], EMPTY)), spread(total_ref[at])
            )

        def some_parts(lap: jax.Array, folded: list[State]) -> list[State]:
            loaded = [[load(lap * unroll + i, head) for i in range(unroll)] for head in range(together)]
            return [reduce(softmax.fold, own, state) for own, state in zip(loaded, folded, strict=True)]

        @pl.when(count > 0)
        def _() -> None:
            empty = [State(spread(0), spread(EMPTY), spread(0)) for _ in range(together)]
            for head, state in enumerate(
                lax.fori_loop(0, lax.div(count + (unroll - 1), unroll), some_parts, empty)
            ):
                out_ref[row, first_head + head] = softmax.normalise(state).astype(dtype)

    return plgpu.kernel(
        fold_kernel,
        out_type=jax.ShapeDtypeStruct((len(parts), heads.query, STATE_WIDTH), dtype),
        grid=(len(parts), heads.query // together),
        grid_names=("row", "heads"),
        compiler_params=compiler_params(),
    )(*states, parts)[:, :, : heads.dim]
