"""The ops as fixed-shape XLA tiles, for CPUs, for float32 and for GPUs other than Hopper.

Every sum is a matmul, because XLA's own reductions change their order with their size. On a CPU, a matmul
keeps its bits at any height from two rows up. Elsewhere it needs one tile shape, and no autotuning.
XLA promises neither, so the tests check both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Heads
from pallas_kernels.kv_cache import rotate_and_store
from pallas_kernels.portable.attention import attend
from pallas_kernels.portable.dense import by_row_tile, project, row_sum, take_rows, to_panels
from pallas_kernels.spans import QueryTiles, Spans, query_tiles

Plan = tuple[QueryTiles | None, QueryTiles | None]  # tiles of one token, and tiles of several


@dataclass(frozen=True)
class Portable:
    on_cpu: bool

    name: ClassVar[str] = "portable"
    chunk_alignment: ClassVar[int] = 1

    def pack(self, weight: jax.Array) -> jax.Array:
        return to_panels(weight) if self.on_cpu else weight

    def embed(self, weight: jax.Array, ids: jax.Array) -> jax.Array:
        return take_rows(weight, ids)

    def linear(
        self, x: jax.Array, weights: Sequence[jax.Array], live: jax.Array, out_dtype: DTypeLike
    ) -> jax.Array:
        def tile(x: jax.Array) -> jax.Array:
            return jnp.concatenate([project(x, w).astype(out_dtype) for w in weights], axis=1)

        return by_row_tile(tile, x, live, self.on_cpu)

    def swiglu(self, x: jax.Array, gate: jax.Array, up: jax.Array, live: jax.Array) -> jax.Array:
        def tile(x: jax.Array) -> jax.Array:
            gated = project(x, gate)
            return (gated * project(x, up) / (1 + jnp.exp(-gated))).astype(x.dtype)

        return by_row_tile(tile, x, live, self.on_cpu)

    def add_rms_norm(
        self, x: jax.Array, residual: jax.Array, weight: jax.Array, eps: float, live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        width = x.shape[1]

        def tile(x: jax.Array) -> jax.Array:
            wide = x.astype(jnp.float32)
            # Adding before scaling leaves no multiply-add that one program might contract and another not.
            scale = jnp.sqrt(width / (row_sum(wide * wide) + width * eps))
            return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)

        total = x + residual
        return by_row_tile(tile, total, live, self.on_cpu), total

    def cache_type(self, pages: int, page_size: int, heads: Heads, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        # Stored as integers, since on a CPU a bfloat16 scatter copies its whole operand.
        bits = jnp.dtype(f"u{jnp.dtype(dtype).itemsize}")
        return jax.ShapeDtypeStruct((pages, 2, heads.kv, page_size, heads.dim), bits)

    @property
    def _tile_tokens(self) -> int:
        return 32 if self.on_cpu else 16

    def plan_attention(
        self, spans: Spans, rows: int, heads: Heads, max_length: int, decode_only: bool
    ) -> Plan:
        count, size = len(spans.row), self._tile_tokens
        if not self.on_cpu:
            return None, query_tiles(spans, spans.count > 0, size, count + rows // size)
        chunks = None if decode_only else query_tiles(spans, ~spans.is_decode, size, count + rows // size)
        return query_tiles(spans, spans.is_decode, 1, count), chunks

    def attention(
        self,
        qkv: jax.Array,
        rope: jax.Array,
        slots: jax.Array,
        cache: jax.Array,
        page_table: jax.Array,
        plan: Plan,
        heads: Heads,
    ) -> tuple[jax.Array, jax.Array]:
        q, cache = rotate_and_store(qkv, rope, slots, cache, heads)
        out = jnp.zeros(q.shape, jnp.float32)
        singles, chunks = plan
        if singles is not None:
            tokens = 2 if heads.group == 1 else 1  # a matmul needs two rows
            out = attend(
                q, cache, page_table, singles, out, tokens=tokens, lanes=min(8, len(singles.row) // 2)
            )
        if chunks is not None:
            lanes = 1 if self.on_cpu else 16
            out = attend(q, cache, page_table, chunks, out, tokens=self._tile_tokens, lanes=lanes)
        return out.reshape(len(q), -1).astype(qkv.dtype), cache
