"""The backward pass of attention over a tree of pages, as two kernels.

In each, a block holds two pages, one for each consumer, while the pages that meet them stream past. The
first holds queries, and the second keys. So every sum has one owner and one order, and gradients repeat.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Heads, State
from pallas_kernels.hopper.consumer_pair import CONSUMERS
from pallas_kernels.mosaic import online_softmax as softmax
from pallas_kernels.mosaic.common import WGMMA_ROWS, Ref, load_as, store_to, swizzled
from pallas_kernels.mosaic.launch import await_inputs, call_kernel
from pallas_kernels.mosaic.online_softmax import COLUMN, WGMMA, per_row
from pallas_kernels.page_tree import Attended, PageTree, is_visible, pages_meet

PAGE = WGMMA_ROWS
STAGES = 4
_SQUARE = (PAGE, PAGE)
_VISITS = 1 + CONSUMERS  # the column of the work list that counts a block's visits


def attention_gradients(attended: Attended, tree: PageTree, heads: Heads) -> tuple[jax.Array, ...]:
    leads, means = tree.leads(PAGE), attended.mean_d_weight.T
    d_q, log_totals = _query_gradients(attended, means, _work_list(leads, heads), heads)
    return d_q, *_key_gradients(attended, means, log_totals, _work_list(leads.T, heads), heads)


def _work_list(leads: jax.Array, heads: Heads) -> jax.Array:
    """For each block and visit: the passing page, its lead with each held page, and the number of visits."""
    by_block = leads.reshape(-1, CONSUMERS, len(leads)).mT
    met = pages_meet(by_block, PAGE, heads.window).any(2, keepdims=True)
    pages = jnp.argsort(~met, axis=1, stable=True)
    visits = jnp.broadcast_to(met.sum(1, keepdims=True), pages.shape)
    return jnp.concatenate([pages, jnp.take_along_axis(by_block, pages, 1), visits], axis=2)


def _products(held: Sequence[Ref], passing: Sequence[Ref]) -> list[jax.Array]:
    """The scores and the weights' gradients: each held page times the transpose of a passing one."""

    def multiply(*accs: Ref) -> list[jax.Array]:
        for acc, own, other in zip(accs, held, passing, strict=False):
            plgpu.wgmma(acc, own, other.transpose((1, 0)))
        return [acc[...] for acc in accs]

    return pl.run_scoped(multiply, *[plgpu.ACC(_SQUARE, jnp.float32)] * len(held))


def _masked(scores: jax.Array, lead: jax.Array, query_axis: int, window: int | None) -> jax.Array:
    def hide(scores: jax.Array) -> jax.Array:
        query, key = (
            plgpu.broadcasted_iota(jnp.int32, _SQUARE, axis, layout=WGMMA)
            for axis in (query_axis, 1 - query_axis)
        )
        return jnp.where(is_visible(lead + query - key, window), scores, -jnp.inf)

    at_edge = (lead < PAGE) | (lead + PAGE > window) if window else lead < PAGE
    return lax.cond(at_edge, hide, lambda scores: scores, scores)


def _query_gradients(attended: Attended, means: jax.Array, work: jax.Array, heads: Heads) -> Any:
    """It runs the softmax again as it goes, and so also gives the log2 of each query's sum of weights."""
    q, k, v, _, d_out = attended

    def consume(held: Any, sweep: Any, mean_refs: Any, total_refs: Any) -> list[jax.Array]:
        mean = load_as(mean_refs[0], COLUMN)

        def visit(passing: Any, lead: jax.Array, state: State) -> State:
            scores, d_weights = _products(held, passing)
            scores = _masked(scores, lead, 0, heads.window)
            weights, state = softmax.weigh(state, scores, heads.log2_scale, jnp.float32)
            d_scores = weights * (d_weights - per_row(mean, weights))
            return softmax.add_values(state, d_scores.astype(q.dtype), passing[0])

        state = sweep(visit, softmax.fresh(heads.dim))
        store_to(total_refs[0], state.top + jnp.log(state.total) * math.log2(math.e))
        return [softmax.normalise(state) * (heads.log2_scale * math.log(2))]

    return _sweep("query_gradients", consume, work, (q, d_out), (k, v), [means], [q, means])


def _key_gradients(
    attended: Attended, means: jax.Array, log_totals: jax.Array, work: jax.Array, heads: Heads
) -> Any:
    """Here the scores have a row for each key."""
    q, k, v, _, d_out = attended

    def per_query(ref: Ref) -> jax.Array:
        return lax.broadcast_in_dim(load_as(ref, WGMMA.reduce(0)), _SQUARE, [1])

    def consume(held: Any, sweep: Any, *_: Any) -> list[jax.Array]:
        def visit(passing: Any, lead: jax.Array, sums: Any) -> Any:
            queries, d_outs, log_total, mean = passing
            scores, d_weights = _products(held, passing)
            scores = _masked(scores, lead, 1, heads.window)
            weights = jnp.exp2(scores * heads.log2_scale - per_query(log_total))
            d_scores = weights * (d_weights - per_query(mean))
            d_scores, weights = d_scores.astype(q.dtype), weights.astype(q.dtype)

            def add(accs: Any) -> None:
                plgpu.wgmma(accs[0], d_scores, queries)
                plgpu.wgmma(accs[1], weights, d_outs)

            return pl.run_state(add)(tuple(map(plgpu.ACC.init, sums)))

        d_k, d_v = sweep(visit, (softmax.fresh(heads.dim).acc, softmax.fresh(heads.dim).acc))
        return [d_k * (heads.log2_scale * math.log(2)), d_v]

    return _sweep("key_gradients", consume, work, (k, v), (q, d_out, log_totals, means), [], [k, v])


def _page_of(ref: Ref, page: jax.Array, head: jax.Array) -> Ref:
    """Of `[rows, heads, dim]`, or of a number for each query, `[heads, rows]`."""
    rows = pl.ds(page * PAGE, PAGE)
    return ref.at[rows, head] if len(ref.shape) == 3 else ref.at[head, rows]


def _sweep(
    name: str,
    consume: Callable[..., list[jax.Array]],
    work: jax.Array,
    held: Sequence[jax.Array],
    passing: Sequence[jax.Array],
    numbers: Sequence[jax.Array],
    outputs_like: Sequence[jax.Array],
) -> Any:
    """Calls `consume(held, sweep, numbers, the numbers to write)` with a consumer's page of each.

    `sweep(visit, state)` folds `visit(passing, lead, state)` over the pages that meet the block's.
    `consume` returns its page of the first outputs, which have the shapes of what is held.
    """
    (_, held_heads, dim), passing_heads = held[0].shape, passing[0].shape[1]
    repeats = max(1, passing_heads // held_heads)  # a key meets each query head of its group

    def kernel(held_refs: Any, passing_refs: Any, number_refs: Any, work_ref: Ref, *refs: Any) -> None:
        out_refs, held_smem, rings, arrived, full, free = refs
        block, head, wg = lax.axis_index("block"), lax.axis_index("head"), lax.axis_index("wg")
        await_inputs()
        steps = work_ref[block, 0, _VISITS] * repeats

        def producer() -> None:
            plgpu.set_max_registers(24, action="decrease")
            for ref, smem in zip(held_refs, held_smem, strict=True):
                for i in range(CONSUMERS):
                    plgpu.copy_gmem_to_smem(_page_of(ref, block * CONSUMERS + i, head), smem.at[i], arrived)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage, page = lax.rem(step, STAGES), work_ref[block, lax.div(step, repeats), 0]
                other = lax.div(head * passing_heads, held_heads) + lax.rem(step, repeats)
                pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(free.at[stage]))
                for ref, ring in zip(passing_refs, rings, strict=True):
                    plgpu.copy_gmem_to_smem(_page_of(ref, page, other), ring.at[stage], full.at[stage])

            # Every arrival must be awaited before the block ends.
            pl.loop(0, jnp.minimum(steps, STAGES))(lambda stage: plgpu.barrier_wait(free.at[stage]))

        def sweep(visit: Callable[..., Any], state: Any) -> Any:
            def one_step(step: jax.Array, state: Any) -> Any:
                stage, lead = lax.rem(step, STAGES), work_ref[block, lax.div(step, repeats), 1 + wg]
                plgpu.barrier_wait(full.at[stage])
                state = visit([ring.at[stage] for ring in rings], lead, state)
                plgpu.barrier_arrive(free.at[stage])
                return state

            return lax.fori_loop(0, steps, one_step, state)

        def consumer() -> None:
            plgpu.set_max_registers(240, action="increase")
            page, own = block * CONSUMERS + wg, [smem.at[wg] for smem in held_smem]
            read, written = ([_page_of(ref, page, head) for ref in some] for some in (number_refs, out_refs))
            plgpu.barrier_wait(arrived)
            results = consume(own, sweep, read, [ref for ref in written if len(ref.shape) == 1])
            for result, smem, gmem in zip(results, own, written, strict=False):
                smem[...] = result.astype(smem.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(smem, gmem)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(wg == CONSUMERS, producer, consumer)

    def buffers(count: int, x: jax.Array) -> Any:
        return swizzled((count, PAGE, dim), x.dtype) if x.ndim == 3 else plgpu.SMEM((count, PAGE), x.dtype)

    return call_kernel(
        kernel,
        (held, passing, numbers, work),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs_like],
        [
            [buffers(CONSUMERS, x) for x in held],
            [buffers(STAGES, x) for x in passing],
            plgpu.Barrier(num_arrivals=CONSUMERS * len(held)),
            plgpu.Barrier(num_arrivals=len(passing), num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES),
        ],
        name=name,
        grid={"block": len(work), "head": held_heads},
        warpgroups=CONSUMERS + 1,
    )
