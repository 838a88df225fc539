"""Pallas Mosaic GPU kernels for the H100 and H200, which use wgmma and the copy engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from pallas_kernels.backend import Heads, Projection
from pallas_kernels.hopper.attention_gradients import PAGE, attention_gradients
from pallas_kernels.hopper.decode_attention import attend_parts
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.prefill_attention import plan_prefill, prefill_attention
from pallas_kernels.hopper.shared_attention import attend_shared
from pallas_kernels.hopper.tiles import estimated_us, tiles_for
from pallas_kernels.mosaic.base import GpuBackend
from pallas_kernels.mosaic.common import ROW_GROUP, Ref
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.mosaic.shared_placement import Placed
from pallas_kernels.quantize import Rows
from pallas_kernels.spans import Spans

EARLY_START_US = 10  # if its MLP's last matmul takes this long, a layer outlasts the launches of its kernels


@dataclass(frozen=True)
class Hopper(GpuBackend):
    sms: int

    name: ClassVar[str] = "hopper"
    chunk_alignment: ClassVar[int] = ROW_GROUP
    tree_page: ClassVar[int] = PAGE
    checks_card: ClassVar[bool] = False

    attention_gradients = staticmethod(attention_gradients)

    @property
    def instructions(self) -> Instructions:
        return Instructions(early_start=True, fp8=True)

    def workers(self, heads: Heads) -> int:
        return self.sms

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        (width, depth), dtype = down_weight.shape, down_weight.dtype
        problem = Problem(rows, (width,), depth, dtype=dtype.name)
        return estimated_us(problem, tiles_for(problem, self.sms), self.sms) >= EARLY_START_US

    def multiply(
        self, problem: Problem, x: Rows, projections: Sequence[Projection], live: jax.Array, **options: Any
    ) -> jax.Array:
        tiles = tiles_for(problem, self.sms)
        return matmul(x, projections, live, tiles=tiles, sms=self.sms, gated=problem.gated, **options)

    def plan_chunks(self, spans: Spans, rows: int, heads: Heads) -> jax.Array:
        return plan_prefill(spans, rows, heads)

    def attend_chunks(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, work: Any, heads: Heads
    ) -> jax.Array:
        return prefill_attention(q, cache, page_table, work, heads, self.sms)

    def attend_slabs(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, placed: Placed
    ) -> jax.Array:
        return attend_shared(q, cache, page_table, placed)

    def attend_parts(
        self,
        q: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        work: jax.Array,
        heads: Heads,
        rows: int,
        out_ref: Ref = None,
        shared: jax.Array | None = None,
    ) -> jax.Array:
        return attend_parts(q, cache, page_table, work, heads.log2_scale, self.sms, rows, out_ref, shared)
