"""Pallas Mosaic GPU kernels for the H100 and H200, which use wgmma and the copy engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pallas_kernels.backend import SKIP_PADDING_FROM, Heads, Projection
from pallas_kernels.four_bit import FourBit
from pallas_kernels.hopper.attention_gradients import PAGE, attention_gradients
from pallas_kernels.hopper.decode_attention import attend_parts
from pallas_kernels.hopper.expansion import expand_weight
from pallas_kernels.hopper.expert_matmul import expert_matmul
from pallas_kernels.hopper.matmul import matmul
from pallas_kernels.hopper.prefill_attention import plan_prefill, prefill_attention
from pallas_kernels.hopper.shared_attention import attend_shared
from pallas_kernels.hopper.tiles import estimated_us, expert_tiles_for, tiles_for
from pallas_kernels.mosaic import HAS_MMA
from pallas_kernels.mosaic.attention import AttentionKernels, DecodeKernel, mma_attention, mma_decode
from pallas_kernels.mosaic.base import GpuBackend
from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.common import ROW_GROUP
from pallas_kernels.mosaic.expert_work import Grouped
from pallas_kernels.mosaic.fold import FEW_ROWS
from pallas_kernels.mosaic.four_bit_ops import FourBitOps
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.nibbles import CODES_DTYPE
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.page_tree import Attended, PageTree
from pallas_kernels.quantize import Rows

# Other heads take the mosaic kernels, which give the same bits.
WGMMA_HEAD_SIZES = 64, 128
WGMMA_PREFILL_SIZES = *WGMMA_HEAD_SIZES, 256
WGMMA_DECODE_ROWS = 64
EARLY_START_US = 10  # if its MLP's last matmul takes this long, a layer outlasts the launches of its kernels
EXPANDS_FROM = 512  # rows, where wgmma gains more than it costs to expand a 4-bit weight first


@dataclass(frozen=True)
class Hopper(FourBitOps, GpuBackend):
    sms: int

    name: ClassVar[str] = "hopper"
    chunk_alignment: ClassVar[int] = ROW_GROUP
    tree_page: ClassVar[int] = PAGE
    checks_card: ClassVar[bool] = False

    @property
    def instructions(self) -> Instructions:
        return Instructions(early_start=True, fp8=True)

    @property
    def gpu(self) -> Card:
        return Card((9, 0), self.sms, shared_memory=227 * 1024)

    def attention_kernels(self, heads: Heads) -> AttentionKernels:
        kernels = mma_attention(heads, self.gpu, self.instructions)
        if heads.dim in WGMMA_PREFILL_SIZES:
            kernels = kernels._replace(
                plan_chunks=partial(plan_prefill, heads=heads),
                attend_chunks=partial(prefill_attention, heads=heads, sms=self.sms),
            )
        if heads.dim in WGMMA_HEAD_SIZES:
            kernels = kernels._replace(sharers=self.sms, attend_slabs=attend_shared)
        return kernels

    def decode_kernel(self, heads: Heads, rows: int, resumes: bool) -> DecodeKernel:
        """wgmma ends a part sooner. The mosaic kernel has two blocks on an SM, so that one's start hides
        behind the other's reads. That wins with many parts or short ones, and it widens FP8 fastest."""
        many = HAS_MMA and rows > (FEW_ROWS if resumes else WGMMA_DECODE_ROWS)
        if many or heads.fp8 or heads.dim not in WGMMA_HEAD_SIZES:
            return mma_decode(heads, self.gpu, self.instructions)
        return DecodeKernel(
            self.sms, partial(attend_parts, rows=rows, log2_scale=heads.log2_scale, sms=self.sms)
        )

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        (*experts, width, depth), dtype = down_weight.shape, down_weight.dtype
        if dtype == CODES_DTYPE:  # as many bytes of bfloat16, in whole steps
            depth, dtype = -(-depth // 32) * 64, jnp.dtype(jnp.bfloat16)
        read = min(rows, *experts) if experts else 1  # roughly: the smallest step is one row with 8 choices
        problem = Problem(rows, (width * read,), depth, dtype=dtype.name)
        return estimated_us(problem, tiles_for(problem, self.sms), self.sms) >= EARLY_START_US

    def multiply(
        self, problem: Problem, x: Rows, projections: Sequence[Projection], live: jax.Array, **options: Any
    ) -> jax.Array:
        tiles = tiles_for(problem, self.sms)
        return matmul(x, projections, live, tiles=tiles, sms=self.sms, gated=problem.gated, **options)

    def multiply_four_bit(
        self, x: Any, projections: Sequence[FourBit], live: jax.Array, **options: Any
    ) -> jax.Array:
        multiply = super().multiply_four_bit if len(x) < EXPANDS_FROM else self.multiply_expanded
        return multiply(x, projections, live, **options)

    def multiply_expanded(
        self, x: Any, projections: Sequence[FourBit], live: jax.Array, **options: Any
    ) -> jax.Array:
        assert len(x) >= SKIP_PADDING_FROM  # or the matmul would fetch the weights before they are written
        expanded = [Projection(expand_weight(weight, x, live), weight.bias) for weight in projections]
        widths, out_dtype = tuple(len(p.weight) for p in expanded), jnp.dtype(options["out_dtype"])
        problem = Problem(len(x), widths, x.shape[1], options.pop("gated"), out_dtype.itemsize)
        return self.multiply(problem, x, expanded, live, **options)

    def multiply_experts(
        self, problem: Grouped, x: Rows, projections: Sequence[Projection], lists: Any, **options: Any
    ) -> jax.Array:
        tiles = expert_tiles_for(problem, self.sms)
        return expert_matmul(problem, x, projections, lists, tiles=tiles, sms=self.sms, **options)

    def attention_gradients(self, attended: Attended, tree: PageTree, heads: Heads) -> tuple[jax.Array, ...]:
        gradients = attention_gradients if heads.dim in WGMMA_HEAD_SIZES else super().attention_gradients
        return gradients(attended, tree, heads)
