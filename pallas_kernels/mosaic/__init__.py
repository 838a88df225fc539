"""Pallas Mosaic GPU kernels for every NVIDIA GPU since the A100, made of `mma.sync` and `cp.async`.

They have the Hopper kernels' arithmetic and plans, and need JAX 0.11.2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from pallas_kernels.backend import Heads, Projection
from pallas_kernels.mosaic.base import GpuBackend
from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.common import Ref
from pallas_kernels.mosaic.decode_attention import attend_parts, resident_blocks
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.prefill_attention import plan_prefill, prefill_attention
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.mosaic.shared_attention import attend_shared
from pallas_kernels.mosaic.shared_placement import Placed
from pallas_kernels.mosaic.tiles import tiles_for
from pallas_kernels.page_tree import Attended, PageTree
from pallas_kernels.portable.attention_gradients import attention_gradients
from pallas_kernels.quantize import Rows
from pallas_kernels.spans import Spans

HAS_MMA = jax.__version_info__ >= (0, 11, 2)


def suits(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).split(".")[0]  # AMD's have letters
    return major.isdecimal() and int(major) >= 8


@dataclass(frozen=True)
class Mosaic(GpuBackend):
    card: Card

    name: ClassVar[str] = "mosaic"
    chunk_alignment: ClassVar[int] = 1
    tree_page: ClassVar[int] = 16
    checks_card: ClassVar[bool] = True

    @property
    def instructions(self) -> Instructions:
        return Instructions(early_start=False, fp8=self.card.converts_fp8)

    def workers(self, heads: Heads) -> int:
        return self.card.sms * resident_blocks(heads, self.card)

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        return False

    def multiply(
        self, problem: Problem, x: Rows, projections: Sequence[Projection], live: jax.Array, **options: Any
    ) -> jax.Array:
        tiles, has_fp8 = tiles_for(problem, self.card), self.card.multiplies_fp8
        return matmul(x, projections, live, tiles=tiles, has_fp8=has_fp8, gated=problem.gated, **options)

    def plan_chunks(self, spans: Spans, rows: int, heads: Heads) -> jax.Array:
        return plan_prefill(spans, rows, heads)

    def attend_chunks(
        self, q: jax.Array, cache: jax.Array, page_table: jax.Array, work: Any, heads: Heads
    ) -> jax.Array:
        return prefill_attention(q, cache, page_table, work, heads)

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
        return attend_parts(q, cache, page_table, work, heads, self.workers(heads), out_ref, shared)

    def attention_gradients(self, attended: Attended, tree: PageTree, heads: Heads) -> tuple[jax.Array, ...]:
        """In XLA, since only the forward pass's bits are promised."""
        return attention_gradients(attended, tree, heads, most_rows=512)
