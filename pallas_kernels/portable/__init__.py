"""The ops as fixed-shape XLA tiles, for CPUs, for float32 and for GPUs that our kernels do not suit.

Every sum is a matmul, because XLA's own reductions change their order with their size. A CPU has a matmul and
an attention of our own. Elsewhere the matmul is XLA's, which keeps its bits with one tile shape and no
autotuning. XLA does not promise that, so the tests check it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.adapters import Adapters, Deltas
from pallas_kernels.backend import Heads, SharedRange, SharedWork, State, Weight
from pallas_kernels.cpu.attention import attend as attend_on_cpu
from pallas_kernels.cpu.attention import register_attention
from pallas_kernels.cpu.matmul import register_matmuls
from pallas_kernels.delta import DeltaHeads, DeltaState, Runs, pool_type
from pallas_kernels.four_bit import FourBit
from pallas_kernels.kv_cache import FP8, rotate_and_store
from pallas_kernels.norms import gain
from pallas_kernels.page_tree import Attended, PageTree
from pallas_kernels.portable.adapters import SlotPlan, narrow, plan_adapters, plus, widen
from pallas_kernels.portable.attention import TOKENS, attend, attend_ranges, normalise
from pallas_kernels.portable.attention_gradients import attention_gradients
from pallas_kernels.portable.delta import delta_net, times_sigmoid
from pallas_kernels.portable.dense import ROW_TILE, by_row_tile, gated, project, row_sum
from pallas_kernels.portable.experts import by_expert, choose, pair_tiles, weighted_sum
from pallas_kernels.quantize import (
    BLOCK_INPUTS,
    Quantized,
    Quantizer,
    Rows,
    multiplied,
    scale_and_zero,
    static_scale,
    to_8_bits,
    unfused,
)
from pallas_kernels.routing import Routes, Routing
from pallas_kernels.spans import KeyRanges, QueryTiles, Spans, query_tiles

# In a layer this small, waking a CPU's thread takes longer than the op that it would share.
_FEW_ROWS, _SMALL_WEIGHT = 8, 2**22


def _bits(dtype: DTypeLike) -> np.dtype:
    """Pools hold integers, since on a CPU a bfloat16 scatter copies its whole operand."""
    return jnp.dtype(f"u{jnp.dtype(dtype).itemsize}")


@dataclass(frozen=True)
class Portable:
    on_cpu: bool

    name: ClassVar[str] = "portable"
    chunk_alignment: ClassVar[int] = 1
    shared_block: ClassVar[int] = 0
    tree_page: ClassVar[int] = 16
    extra_buckets: ClassVar[tuple[int, ...]] = ()
    checks_card: ClassVar[bool] = False
    opaque: ClassVar[bool] = False

    rotate_and_store = staticmethod(rotate_and_store)
    plan_adapters = staticmethod(plan_adapters)
    delta_net = staticmethod(delta_net)

    def __post_init__(self) -> None:
        if self.on_cpu:
            register_matmuls()

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        """Not with experts or quantised weights: XLA's own ops copy or widen those, and need the threads."""
        is_plain = down_weight.ndim == 2 and down_weight.dtype in (jnp.bfloat16, jnp.float32)
        return self.on_cpu and is_plain and rows <= _FEW_ROWS and down_weight.size <= _SMALL_WEIGHT

    def pack(self, weight: jax.Array) -> jax.Array:
        return weight

    def pack_scales(self, scale: jax.Array) -> jax.Array:
        return scale

    def pack_four_bit(self, weight: FourBit, onto: jax.Array | None = None) -> FourBit:
        return weight

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        return weight.at[ids].get(mode="clip")

    def quantize(self, x: jax.Array, quantizer: Quantizer, live: jax.Array) -> Quantized:
        if quantizer.in_blocks:
            blocks = jnp.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK_INPUTS)]).reshape(-1, BLOCK_INPUTS)
            each = self.quantize(blocks, Quantizer(quantizer.dtype), live)
            return Quantized(each.values.reshape(len(x), -1)[:, : x.shape[1]], each.scale.reshape(len(x), -1))
        wide = x.astype(jnp.float32)
        if quantizer.scale is None:
            scale, zero = scale_and_zero([wide], quantizer, axis=1)
        else:
            stored = quantizer.scale, quantizer.zero
            scale, zero = jax.tree.map(lambda value: jnp.tile(value, len(x)), stored)
            scale = static_scale(scale, [wide], axis=1)
        values = to_8_bits(wide, scale[:, None], None if zero is None else zero[:, None], quantizer.dtype)
        return Quantized(values, scale, zero)

    def narrow(self, x: jax.Array, adapters: Sequence[Adapters], plan: SlotPlan, live: jax.Array) -> Deltas:
        return narrow(x, adapters, plan, live, self.on_cpu)

    def _products(
        self,
        finish: Callable[[list[jax.Array]], jax.Array],
        x: Rows,
        projections: Sequence[Weight],
        live: jax.Array,
        deltas: Deltas | None,
    ) -> jax.Array:
        """`finish` of the float32 products, tile by tile."""

        def tile(rows: tuple[Rows, list[jax.Array | None]]) -> jax.Array:
            x, added = rows
            return finish(
                [plus(project(x, p, self.on_cpu), delta) for p, delta in zip(projections, added, strict=True)]
            )

        return by_row_tile(tile, (x, widen(deltas, len(projections), live, self.on_cpu)), live, self.on_cpu)

    def linear(
        self,
        x: Rows,
        projections: Sequence[Weight],
        live: jax.Array,
        out_dtype: DTypeLike,
        multiplier: float = 1.0,
        deltas: Deltas | None = None,
    ) -> jax.Array:
        def finish(products: list[jax.Array]) -> jax.Array:
            return jnp.hstack([multiplied(product, multiplier).astype(out_dtype) for product in products])

        return self._products(finish, x, projections, live, deltas)

    def add_linear(
        self,
        onto: jax.Array,
        x: Rows,
        projection: Weight,
        live: jax.Array,
        multiplier: float = 1.0,
        deltas: Deltas | None = None,
    ) -> jax.Array:
        return onto + self.linear(x, [projection], live, onto.dtype, multiplier, deltas)

    def swiglu(
        self,
        x: Rows,
        gate: Weight,
        up: Weight,
        live: jax.Array,
        out_dtype: DTypeLike,
        activation: str = "silu",
        deltas: Deltas | None = None,
    ) -> jax.Array:
        def finish(products: list[jax.Array]) -> jax.Array:
            return gated(products[0], products[1], activation).astype(out_dtype)

        return self._products(finish, x, [gate, up], live, deltas)

    def route(self, logits: jax.Array, routing: Routing, live: jax.Array) -> Routes:
        ids, weights = choose(logits, routing, live, self.on_cpu)
        twice_the_mean = 2 * -(-ids.size // routing.experts)
        height = min(ROW_TILE, twice_the_mean) if self.on_cpu else ROW_TILE
        return Routes(ids, weights, pair_tiles(ids, routing.experts, height))

    def expert_swiglu(
        self,
        x: Rows,
        gate: Weight,
        up: Weight,
        routes: Routes,
        out_dtype: DTypeLike,
        activation: str = "silu",
    ) -> jax.Array:
        def tile(x: Rows, expert: Sequence[Weight]) -> jax.Array:
            return gated(
                project(x, expert[0], self.on_cpu), project(x, expert[1], self.on_cpu), activation
            ).astype(out_dtype)

        return by_expert(tile, x, (gate, up), routes.plan, routes.ids.size)

    def expert_linear(self, x: Rows, projection: Weight, routes: Routes, out_dtype: DTypeLike) -> jax.Array:
        def tile(x: Rows, expert: Weight) -> jax.Array:
            return project(x, expert, self.on_cpu).astype(out_dtype)

        return by_expert(tile, x, projection, routes.plan, routes.ids.size)

    def combine(
        self,
        results: jax.Array,
        weights: jax.Array,
        live: jax.Array,
        multiplier: float = 1.0,
        onto: jax.Array | None = None,
    ) -> jax.Array:
        total = weighted_sum(results, weights, multiplier)
        if onto is None:
            return total
        return jnp.where(live > 0, onto + unfused(total.astype(jnp.float32)).astype(onto.dtype), onto)

    def rms_norm(
        self,
        x: jax.Array,
        weight: jax.Array,
        eps: float,
        live: jax.Array,
        quantizer: Quantizer | None = None,
        offset: float = 0.0,
    ) -> Any:
        width = x.shape[1]

        def tile(x: jax.Array) -> jax.Array:
            wide = x.astype(jnp.float32)
            # Adding before scaling leaves no multiply-add that one program might contract and another not.
            scale = jnp.sqrt(width / (row_sum(wide * wide, self.on_cpu) + width * eps))
            return (wide * scale * gain(weight, offset)).astype(x.dtype)

        normed = by_row_tile(tile, x, live, self.on_cpu)
        return self.quantize(normed, quantizer, live) if quantizer else normed

    def add_norm(
        self,
        onto: jax.Array,
        x: jax.Array,
        weight: jax.Array,
        eps: float,
        live: jax.Array,
        offset: float = 0.0,
        scale: jax.Array | None = None,
    ) -> jax.Array:
        normed = self.rms_norm(x, weight, eps, live, offset=offset)
        total = onto + unfused(normed.astype(jnp.float32)).astype(onto.dtype)
        if scale is not None:
            total = unfused(total.astype(jnp.float32) * scale.astype(jnp.float32)).astype(onto.dtype)
        return jnp.where(live > 0, total, onto)

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        if self.on_cpu:  # no program can attend to a cache before this has been asked
            register_attention(heads, dtype)
        shape = pages, 2, heads.kv, page_size, heads.dim
        return jax.ShapeDtypeStruct(shape, _bits(FP8 if heads.fp8 else dtype))

    def plan_sharing(
        self, ranges: Sequence[SharedRange], lowest: np.ndarray, rows: int, heads: Heads, max_length: int
    ) -> SharedWork:
        raise NotImplementedError("The portable backend reads every row's keys apart.")

    def plan_attention(
        self,
        spans: Spans,
        rows: int,
        heads: Heads,
        max_length: int,
        decode_only: bool,
        shared: jax.Array | None = None,
    ) -> KeyRanges | QueryTiles:
        if self.on_cpu:
            return spans.key_ranges(rows, heads.window)
        return query_tiles(spans, spans.count > 0, TOKENS, len(spans.row) + rows // TOKENS, heads.window)

    def attention(
        self,
        q: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: KeyRanges | QueryTiles,
        heads: Heads,
        sinks: jax.Array | None = None,
    ) -> jax.Array:
        if isinstance(plan, KeyRanges):
            return self.normalise(attend_on_cpu(q, cache, page_table, plan, heads), heads, q.dtype, sinks)
        out, finish = jnp.zeros(q.shape, jnp.float32), partial(normalise, sinks=sinks)
        return attend(q, cache, page_table, plan, out, heads, finish).astype(q.dtype)

    def attention_gradients(self, attended: Attended, tree: PageTree, heads: Heads) -> tuple[jax.Array, ...]:
        return attention_gradients(attended, tree, heads, most_rows=64 if self.on_cpu else 512)

    def attend_ranges(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, ranges: KeyRanges, heads: Heads
    ) -> State:
        return (attend_on_cpu if self.on_cpu else attend_ranges)(q, cache, page_table, ranges, heads)

    def normalise(
        self, state: State, heads: Heads, dtype: DTypeLike, sinks: jax.Array | None = None
    ) -> jax.Array:
        return normalise(state, sinks).astype(dtype)

    def sigmoid_gate(self, x: jax.Array, projected: jax.Array, live: jax.Array) -> jax.Array:
        gate = projected[:, -x.shape[1] :].astype(jnp.float32)
        return times_sigmoid(x.astype(jnp.float32), gate).astype(x.dtype)

    def delta_state_type(self, slots: int, heads: DeltaHeads, dtype: DTypeLike) -> DeltaState:
        return pool_type(slots, heads, _bits(dtype))

    def plan_delta(self, runs: Runs, rows: int, decode_only: bool) -> Runs:
        return runs.packed()
