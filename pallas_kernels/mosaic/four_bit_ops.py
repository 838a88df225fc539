"""4-bit weights in the mosaic matmuls, which both GPU backends use for them.

Only the way of the weights differs from bfloat16's, so the bits are those that the expanded weights give.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pallas_kernels.backend import Projection
from pallas_kernels.four_bit import FourBit
from pallas_kernels.mosaic import nibbles
from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.common import Ref
from pallas_kernels.mosaic.expert_matmul import expert_matmul
from pallas_kernels.mosaic.expert_work import Grouped
from pallas_kernels.mosaic.four_bit_tiles import FourBitTiles, expert_tiles_for, tiles_for
from pallas_kernels.mosaic.linear_ops import LinearOps
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.nibbles import Kind
from pallas_kernels.mosaic.operands import ShortTile, Tile
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.mosaic.staging import Staging
from pallas_kernels.mosaic.strips import Strips
from pallas_kernels.routing import Routes


@dataclass(frozen=True)
class _Staging(Staging):
    depth: int = 0

    def _weight_bytes(self, tiles: FourBitTiles, dtype: Any) -> int:
        return tiles.weight_bytes

    def operands(self, tiles: FourBitTiles, dtype: Any, memories: Sequence[Ref], rows: int) -> list[Any]:
        (x_memory, *others), x_tile = memories, ShortTile if tiles.reads_eight_rows(rows) else Tile
        strips = (
            Strips(memory, tiles.n // len(others), tiles.k, tiles.kind, self.depth) for memory in others
        )
        return [x_tile(x_memory, tiles.m, tiles.k, dtype), *strips]


def _kind_of(weights: Sequence[FourBit], x: jax.Array) -> Kind:
    (coding,) = {weight.coding for weight in weights}
    assert coding.depth == x.shape[1]
    return Kind.of(coding)


def _as_projection(packed: FourBit) -> Projection:
    """Any experts' rows come one after the other."""
    bias = None if packed.bias is None else packed.bias.ravel()
    return Projection(packed.weight.reshape(-1, packed.weight.shape[-1]), bias)


class FourBitOps(LinearOps):
    """One more option of each product is its `tiles`, in place of the cost model's."""

    @property
    @abstractmethod
    def gpu(self) -> Card: ...

    def pack_four_bit(self, weight: FourBit, onto: jax.Array | None = None) -> FourBit:
        return weight._replace(weight=nibbles.pack(weight, onto), scales=None, zeros=None)

    def _with_tiles(self, tiles: FourBitTiles, depth: int, options: dict[str, Any]) -> dict[str, Any]:
        staging = _Staging(self.instructions.early_start, depth)
        return {"tiles": tiles, "has_fp8": False, "staging": staging} | options

    def multiply_four_bit(
        self, x: Any, projections: Sequence[FourBit], live: jax.Array, **options: Any
    ) -> jax.Array:
        problem = Problem(len(x), tuple(len(p.weight) for p in projections), x.shape[1], options["gated"])
        tiles = tiles_for(problem, _kind_of(projections, x), self.gpu, self.instructions.early_start)
        return matmul(
            x, [*map(_as_projection, projections)], live, **self._with_tiles(tiles, problem.depth, options)
        )

    def multiply_four_bit_experts(
        self, x: Any, projections: Sequence[FourBit], routes: Routes, **options: Any
    ) -> jax.Array:
        (rows, k), (experts, width, _) = routes.ids.shape, projections[0].weight.shape
        problem = Grouped(rows, k, experts, width, x.shape[1], gated=len(projections) == 2)
        tiles = expert_tiles_for(problem, _kind_of(projections, x), self.gpu)
        options = self._with_tiles(tiles, problem.depth, options)
        return expert_matmul(problem, x, [*map(_as_projection, projections)], routes.plan, **options)
