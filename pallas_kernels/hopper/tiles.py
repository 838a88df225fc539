"""Which tiling a matmul gets. The choice changes its speed and never its bits."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pallas_kernels.hopper.common import WGMMA_ROWS

TABLE = Path(__file__).with_name("tiles.json")
FP8_RUN = 128  # elements of K that an FP8 accumulator takes; 8-bit operands are padded to it
MAX_STAGES = 24  # enough to fill an SM, so that blocks which start early cannot crowd onto the same one
SHARED_MEMORY = 226 * 1024  # of an SM's 228 KiB, leaving room for barriers and the driver


@dataclass(frozen=True)
class Tiles:
    m: int
    n: int  # weight rows; in a gated matmul, half are the gate's
    k: int
    stages: int
    cluster_m: int = 1  # blocks that share one copy of a weight tile
    cluster_n: int = 1  # blocks that share one copy of an input tile
    resident: int = 1  # blocks on each SM

    @property
    def consumers(self) -> int:
        return 2 if self.m == 256 else self.m // WGMMA_ROWS

    def out_staging(self, gated: bool, itemsize: int) -> tuple[int, int]:
        """The width and the number of the buffers through which a consumer stores its results."""
        out_n = self.n // 2 if gated else self.n
        piece = math.gcd(out_n, (128 if self.m < 256 else 64) // itemsize)
        return piece, out_n // piece if out_n // piece % 2 else 2


@dataclass(frozen=True)
class Problem:
    rows: int
    widths: tuple[int, ...]
    depth: int
    gated: bool = False
    out_itemsize: int = 2
    dtype: str = "bfloat16"

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else 1

    @property
    def name(self) -> str:
        widths = ("*" if self.gated else "+").join(map(str, self.widths))
        operands, out = f" {self.dtype}" * (self.itemsize == 1), " float32" * (self.out_itemsize == 4)
        return f"{self.rows} x {self.depth}{operands} -> {widths}{out}"


def candidates(problem: Problem) -> Iterator[Tiles]:
    """Every tiling that divides the problem and fits an SM, each with as many stages as fit."""
    clusters = ((1, 1), (2, 1), (1, 2), (2, 2))
    for m, n, k_bytes, (cluster_m, cluster_n), resident in itertools.product(
        (64, 128, 192, 256), (32, 64, 128, 224, 256), (128, 256, 512), clusters, (1, 2)
    ):
        k = k_bytes // problem.itemsize
        tiles = Tiles(m, n, k, 0, cluster_m, cluster_n, resident)
        out_n = n // 2 if problem.gated else n
        piece, slots = tiles.out_staging(problem.gated, problem.out_itemsize)
        room = SHARED_MEMORY // resident - 2048 - m * piece * slots * problem.out_itemsize
        height = min(m, problem.rows)
        stages = min(MAX_STAGES, (room - (m - height) * k_bytes) // ((height + n) * k_bytes))
        rows_fit = problem.rows % (m * cluster_m) == 0 or (problem.rows < m == WGMMA_ROWS and cluster_m == 1)
        registers_fit = (m == 64 or resident == 1) and (n <= 128 or (m <= 128 and resident == 1))
        if problem.itemsize == 1:  # scales, and FP8's sums, need registers too
            registers_fit &= n <= (64 if resident == 2 or m == 192 else 256 if m == 128 else 128)
        if (
            rows_fit
            and registers_fit
            and stages >= 3
            and problem.depth % k == 0
            and (n != 224 or (m == 128 and problem.gated and problem.itemsize == 2))  # it cuts 14336 in 128
            and all(width % (out_n * cluster_n) == 0 for width in problem.widths)
        ):
            yield replace(tiles, stages=stages)


def estimated_cycles(problem: Problem, tiles: Tiles, sms: int) -> float:
    """A rough model for shapes that the table lacks: a block waits for its tensor cores or for its copies."""
    height = min(problem.rows, tiles.m)
    blocks = problem.rows // height * sum(problem.widths) // tiles.n
    usable = sms if tiles.cluster_m * tiles.cluster_n < 4 else sms - 12
    compute = tiles.m * max(tiles.n, 64) / 2048
    copies = 2 * (height / tiles.cluster_n**0.5 + tiles.n / tiles.cluster_m) / 40
    overhead = (16 + 8 * (tiles.cluster_m * tiles.cluster_n - 1)) / (tiles.k * problem.itemsize / 2)
    return math.ceil(blocks / usable) * problem.depth * (max(compute, copies) + 0.1 * copies + overhead)


@cache
def _table() -> dict[str, list[int]]:
    return json.loads(TABLE.read_bytes())


def tiles_for(problem: Problem, sms: int) -> Tiles:
    """The table's entry, else that of more or fewer rows with the same bottleneck, else the best estimate."""
    alike = 8 if problem.rows <= WGMMA_ROWS else 8192 if problem.rows >= 2048 else problem.rows
    for name in (problem.name, replace(problem, rows=alike).name):
        if name in _table():
            return Tiles(*_table()[name])
    return min(candidates(problem), key=lambda tiles: estimated_cycles(problem, tiles, sms))


def fills_gpu(problem: Problem, sms: int) -> bool:
    """Whether nearly every SM has work, in a block that is meant to have the SM to itself."""
    tiles = tiles_for(problem, sms)
    blocks = -(-problem.rows // tiles.m) * sum(problem.widths) // tiles.n
    return tiles.resident == 1 and blocks >= 0.95 * sms
