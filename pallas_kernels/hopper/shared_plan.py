"""How the runs of keys that rows share are dealt out to the SMs. It runs on the host, and changes no bit.

A pack is as many of a run's rows as fill a block's queries. A lane is one SM for each KV head, and each lane
gets an equal stretch of the packs' segments, as items. An item leaves each segment's softmax states in a slab
of memory, except that it folds the segments with which its rows begin.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.backend import SEGMENT, Heads, SharedRun
from pallas_kernels.hopper.common import WGMMA_ROWS
from pallas_kernels.hopper.consumer_pair import CONSUMERS

SLAB_ROWS = CONSUMERS * WGMMA_ROWS  # states in a slab, for each KV head
MOST_SLABS = 4096  # of all KV heads together, which makes 285 MB
ITEM_COST = 256  # starting an item takes as long as this many keys


class Item(NamedTuple):
    first: int
    end: int
    first_stored: int  # the first segment after which it stores its states
    slab: int  # for that segment; the later ones get the next slabs
    members: int


class SharedPlan(NamedTuple):
    """A state is named by its place among one KV head's, which is that of its row's first query head."""

    lanes: Any  # each lane's first item, and then the number of items
    items: Any
    members: Any  # each item's rows; the first stands in for those that it lacks
    states: Any  # every row's states of whole segments, in order
    parts: Any  # for each row: where its entries of `states` begin, and how many it has
    # For each row: the key from which it reads on alone, and the two states from which it does so, or -1.
    # They are the fold of its whole segments, and the segment that is still open.
    resume: Any


@dataclass(frozen=True)
class SharedSizes:
    rows: int
    heads: Heads
    max_length: int
    sms: int

    @cached_property
    def lanes(self) -> int:
        return max(1, self.sms // self.heads.kv)

    @cached_property
    def share(self) -> int:
        """The rows of one consumer."""
        return min(WGMMA_ROWS // self.heads.group, self.rows)

    @cached_property
    def slabs(self) -> int:
        return min(MOST_SLABS // max(self.heads.kv, 4), self.rows * -(-self.max_length // SEGMENT))

    @cached_property
    def items(self) -> int:
        return min(self.slabs, self.rows + self.lanes)

    @property
    def state_count(self) -> int:
        """The slabs, a place for each row's fold, and a margin, since a row's are read with what follows."""
        return self.slabs * SLAB_ROWS + self.rows * self.heads.group + WGMMA_ROWS

    @cached_property
    def shapes(self) -> SharedPlan:
        pack = CONSUMERS * self.share
        return SharedPlan(
            lanes=(self.lanes + 1,),
            items=(self.items, len(Item._fields)),
            members=(self.items, pack),
            states=(self.slabs * pack,),
            parts=(self.rows, 2),
            resume=(self.rows, 3),
        )

    def unpack(self, numbers: Any) -> SharedPlan:
        """Views of a flat array, on the host or on the device."""
        fields, start = [], 0
        for shape in self.shapes:
            fields.append(numbers[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return SharedPlan(*fields)


class Pack(NamedTuple):
    rows: list[int]
    first: int
    end: int
    leads: bool  # whether its rows see nothing before it


def _packs(runs: Sequence[SharedRun], lowest: list[int], size: int) -> Iterator[Pack]:
    for rows, first, end in runs:
        count = -(-len(rows) // size)
        for some in (rows[i * len(rows) // count : (i + 1) * len(rows) // count] for i in range(count)):
            seen = min(lowest[row] for row in some)
            if seen < end:
                yield Pack(some, max(first, seen - seen % SEGMENT), end, leads=first <= seen)


def _stored(pack: Pack) -> range:
    """The segments after which it stores its states. The fold is not associative, so only a leader folds."""
    first = pack.first // SEGMENT
    return range(max(first, pack.end // SEGMENT - 1) if pack.leads else first, -(-pack.end // SEGMENT))


def _affordable(packs: Iterator[Pack], slabs: int, items: int) -> list[Pack]:
    """Parents come first, so what is left out is the end of some rows' runs, which they then read apart."""
    kept: list[Pack] = []
    for pack in packs:
        slabs -= len(_stored(pack))
        if slabs < 0 or len(kept) == items:
            break
        kept.append(pack)
    return kept


def _deal(packs: list[Pack], sizes: SharedSizes) -> Iterator[tuple[int, Pack]]:
    """Cuts the packs where a lane is full, while slabs and items last. Yields each piece with its lane."""
    slabs, items = sizes.slabs - sum(len(_stored(pack)) for pack in packs), sizes.items - len(packs)
    load = sum(pack.end - pack.first + ITEM_COST for pack in packs) / sizes.lanes
    done = 0
    for pack in packs:
        done += ITEM_COST
        while True:
            # A segment belongs to the lane in which its middle lies.
            lane = min(int((done + min(SEGMENT, pack.end - pack.first) / 2) / load), sizes.lanes - 1)
            cut = pack.first + SEGMENT * max(1, round(((lane + 1) * load - done) / SEGMENT))
            head, rest = pack._replace(end=cut), pack._replace(first=cut, leads=False)
            more = len(_stored(head)) + len(_stored(rest)) - len(_stored(pack))
            if cut >= pack.end or more > slabs or not items:
                break
            yield lane, head
            slabs, items, done, pack = slabs - more, items - 1, done + cut - pack.first, rest
        yield lane, pack
        done += pack.end - pack.first


class SharedReads:
    def __init__(self, runs: Sequence[SharedRun], lowest: np.ndarray, sizes: SharedSizes) -> None:
        self.numbers = np.zeros(sum(map(math.prod, sizes.shapes)), np.int32)
        plan, pack_size = sizes.unpack(self.numbers), CONSUMERS * sizes.share
        packs = _affordable(_packs(runs, lowest.tolist(), pack_size), sizes.slabs, sizes.items)
        consumer, within = np.divmod(np.arange(pack_size), sizes.share)
        places = consumer * WGMMA_ROWS + within * sizes.heads.group  # of each member's states in a slab
        ends, folds, open_states = plan.resume.T
        open_states[:] = -1

        owners = np.full((sizes.slabs, pack_size), sizes.rows, np.int16)  # of the states of whole segments
        lanes, slab = [], 0
        for index, (lane, pack) in enumerate(_deal(packs, sizes)):
            rows, stored, is_open = np.array(pack.rows), _stored(pack), pack.end % SEGMENT > 0
            lanes.append(lane)
            plan.items[index] = Item(pack.first, pack.end, stored.start, slab, len(rows))
            plan.members[index] = pack.rows + pack.rows[:1] * (pack_size - len(rows))
            owners[slab : slab + len(stored) - is_open, : len(rows)] = rows
            slab += len(stored)
            ends[rows] = pack.end
            if is_open:
                open_states[rows] = (slab - 1) * SLAB_ROWS + places[: len(rows)]
        plan.lanes[:] = np.searchsorted(lanes, np.arange(sizes.lanes + 1))

        by_row = np.argsort(owners[:slab].ravel(), kind="stable")
        plan.states[: len(by_row)] = by_row // pack_size * SLAB_ROWS + places[by_row % pack_size]
        counts = np.bincount(owners[:slab].ravel(), minlength=sizes.rows)[: sizes.rows]
        plan.parts.T[:] = counts.cumsum() - counts, counts
        own_place = sizes.slabs * SLAB_ROWS + np.arange(sizes.rows) * sizes.heads.group
        only = plan.states.take(plan.parts[:, 0], mode="clip")
        folds[:] = np.where(counts > 1, own_place, np.where(counts == 1, only, -1))
        self._items, self._members = Item(*plan.items[: len(lanes)].T[:, :, None]), plan.members[: len(lanes)]

    def keys_saved(self, lowest: np.ndarray) -> int:
        items, members = self._items, self._members
        seen = (items.end - np.maximum(items.first, lowest[members])).clip(0)
        seen *= np.arange(members.shape[1]) < items.members
        return int(seen.sum() - seen.max(1).sum())
