"""Pallas Mosaic GPU kernels for every NVIDIA GPU since the A100, made of `mma.sync` and `cp.async`.

They have the Hopper kernels' arithmetic and plans, and need JAX 0.11.2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from pallas_kernels.backend import Heads, Projection
from pallas_kernels.mosaic.attention import AttentionKernels, DecodeKernel, mma_attention, mma_decode
from pallas_kernels.mosaic.base import GpuBackend
from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.expert_matmul import expert_matmul
from pallas_kernels.mosaic.expert_work import Grouped
from pallas_kernels.mosaic.four_bit_ops import FourBitOps
from pallas_kernels.mosaic.launch import Instructions
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.mosaic.tiles import expert_tiles_for, tiles_for
from pallas_kernels.quantize import Rows

HAS_MMA = jax.__version_info__ >= (0, 11, 2)


def suits(device: Any) -> bool:
    major = str(getattr(device, "compute_capability", "")).split(".")[0]  # AMD's have letters
    return major.isdecimal() and int(major) >= 8


@dataclass(frozen=True)
class Mosaic(FourBitOps, GpuBackend):
    card: Card

    name: ClassVar[str] = "mosaic"
    chunk_alignment: ClassVar[int] = 1
    tree_page: ClassVar[int] = 16
    checks_card: ClassVar[bool] = True

    @property
    def instructions(self) -> Instructions:
        return Instructions(early_start=False, fp8=self.card.converts_fp8)

    @property
    def gpu(self) -> Card:
        return self.card

    def attention_kernels(self, heads: Heads) -> AttentionKernels:
        return mma_attention(heads, self.card, self.instructions)

    def decode_kernel(self, heads: Heads, rows: int, resumes: bool) -> DecodeKernel:
        return mma_decode(heads, self.card, self.instructions)

    def starts_early(self, rows: int, down_weight: jax.ShapeDtypeStruct) -> bool:
        return False

    def multiply(
        self, problem: Problem, x: Rows, projections: Sequence[Projection], live: jax.Array, **options: Any
    ) -> jax.Array:
        tiles, has_fp8 = tiles_for(problem, self.card), self.card.multiplies_fp8
        return matmul(x, projections, live, tiles=tiles, has_fp8=has_fp8, gated=problem.gated, **options)

    def multiply_experts(
        self, problem: Grouped, x: Rows, projections: Sequence[Projection], lists: Any, **options: Any
    ) -> jax.Array:
        tiles, has_fp8 = expert_tiles_for(problem, self.card), self.card.multiplies_fp8
        return expert_matmul(problem, x, projections, lists, tiles=tiles, has_fp8=has_fp8, **options)
