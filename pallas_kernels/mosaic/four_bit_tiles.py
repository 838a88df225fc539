"""Which tiling a matmul with 4-bit weights gets. The choice changes its speed and never its bits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from pallas_kernels.mosaic.card import Card
from pallas_kernels.mosaic.common import THREADS
from pallas_kernels.mosaic.expert_work import Grouped
from pallas_kernels.mosaic.nibbles import STRIP, Kind
from pallas_kernels.mosaic.operands import MMA_BYTES, MMA_ROWS, PANEL
from pallas_kernels.mosaic.problem import Problem
from pallas_kernels.mosaic.strips import WARPS
from pallas_kernels.mosaic.tiles import LATENCY, MOST_SUMS, REGISTERS, SM_BYTES, Tiles, rates_of

_MMA_DEPTH = MMA_BYTES // 2
_MOST_IN_A_STEP = 2**15  # weights, since a step's instructions are written out


@dataclass(frozen=True)
class FourBitTiles(Tiles):
    kind: Kind
    spare: int = 0  # bytes of shared memory that only keep further blocks off the SM

    @property
    def m_warps(self) -> int:
        """So that no two warps expand the same weights."""
        return 1

    def reads_eight_rows(self, rows: int) -> bool:
        """Shared memory holds up only the narrowest tile, and for others the moves would cost more."""
        return rows <= MMA_ROWS // 2 and self.n == WARPS * STRIP

    @property
    def weight_bytes(self) -> int:
        """Of shared memory. Pallas rounds each buffer up to a KiB, and there may be two."""
        return -(-(self.stages * self.kind.size(self.n, self.k) + self.spare) // 2048) * 2048

    @property
    def shared_bytes(self) -> int:
        return self.stages * 2 * self.m * self.k + self.weight_bytes


def _resident(tiles: FourBitTiles, card: Card) -> int:
    """Blocks on one SM."""
    registers = min(256, 96 + 2 * tiles.sums)
    return min(REGISTERS // (THREADS * registers), card.blocks_that_fit(tiles.shared_bytes))


def _blocks(problem: Problem, tiles: Tiles) -> int:
    widths = [sum(problem.widths)] if problem.gated else problem.widths
    return -(-problem.rows // tiles.m) * sum(-(-width // tiles.n) for width in widths)


def candidates(problem: Problem, kind: Kind, card: Card) -> Iterator[FourBitTiles]:
    """Every tiling that suits the problem and fits an SM."""
    heights = [m for m in (16, 32, 64, 96, 128) if problem.rows % m == 0 or problem.rows < m == 16]
    depths = [k for k in range(64, 512 + 1, 64) if problem.depth % k == 0 and k % min(kind.group, k) == 0]
    for m, n, k, stages in itertools.product(heights, (32, 64, 96, 128, 192, 256), depths, range(3, 13)):
        tiles, out_n = FourBitTiles(m, n, k, stages, kind), n // 2 if problem.gated else n
        if (
            out_n <= min(problem.widths)
            and out_n % (WARPS * STRIP) == 0
            and tiles.sums <= MOST_SUMS
            and n * k <= _MOST_IN_A_STEP
            and _resident(tiles, card) > 0
        ):
            yield tiles


def estimated_cycles(problem: Problem, tiles: FourBitTiles, card: Card) -> float:
    """As for other weights, but expanding them takes instructions. Their counts are from the disassembly."""
    rates, kind, depths = rates_of(card), tiles.kind, tiles.k // _MMA_DEPTH
    own_strips, own_rows = tiles.n // (WARPS * STRIP), tiles.m // MMA_ROWS
    weights, row_tiles = kind.size(tiles.n, tiles.k), -(-problem.rows // tiles.m)
    fetched = 2 * min(problem.rows, tiles.m) * tiles.k + weights
    rows_read = tiles.m // (1 + tiles.reads_eight_rows(problem.rows))
    through_shared = (tiles.m + WARPS * rows_read) * 2 * tiles.k + 2 * weights
    issuing = depths * (own_strips * ((10 if kind.name == "int4" else 13) + 2 * own_rows) + 2 * own_rows)
    multiplying = tiles.m * tiles.n * tiles.k / rates.products
    on_sm = max(multiplying, issuing, through_shared / PANEL, fetched / SM_BYTES) + issuing / 8
    alone = 80 + max(on_sm + min(multiplying, issuing) / 4, depths * 28)
    stretches = tiles.n // STRIP * len(kind.sections)  # short ones read slower
    on_card = max((weights + 10 * stretches) / row_tiles / rates.memory, fetched / rates.cache)

    def wave(blocks: int) -> float:
        together = -(-blocks // card.sms)
        times = max(together * on_sm, alone), LATENCY / (tiles.stages - 1.5), blocks / card.sms * on_card
        step = sum(time**6 for time in times) ** (1 / 6)
        filling = (tiles.stages - 1) * together * fetched / SM_BYTES / 2  # holds up the first product
        return problem.depth // tiles.k * step + filling + LATENCY + 20 * tiles.sums

    at_once = card.sms * _resident(tiles, card)
    waves, rest = divmod(_blocks(problem, tiles), at_once)
    return waves * wave(at_once) + (wave(rest) if rest else 0)


def spread_out(problem: Problem, tiles: FourBitTiles, card: Card) -> FourBitTiles:
    """Blocks that start early take the first SMs with room, so none may have room for more than its share."""
    share = -(-_blocks(problem, tiles) // card.sms)
    if share >= _resident(tiles, card):
        return tiles
    return replace(tiles, spare=card.shared_memory // (share + 1) - tiles.shared_bytes + 2048)


@cache
def tiles_for(problem: Problem, kind: Kind, card: Card, early_start: bool) -> FourBitTiles:
    best = min(candidates(problem, kind, card), key=lambda tiles: estimated_cycles(problem, tiles, card))
    return spread_out(problem, best, card) if early_start else best


def expert_candidates(problem: Grouped, kind: Kind, card: Card) -> Iterator[FourBitTiles]:
    height = min(problem.height, 64)  # the addresses of 128 gathered rows would spill
    one_expert = Problem(height, (problem.width,), problem.depth, problem.gated)
    return (tiles for tiles in candidates(one_expert, kind, card) if tiles.m == height)


@cache
def expert_tiles_for(problem: Grouped, kind: Kind, card: Card) -> FourBitTiles:
    choices = expert_candidates(problem, kind, card)
    return min(choices, key=lambda tiles: estimated_cycles(problem.dense(tiles.m, tiles.n), tiles, card))
