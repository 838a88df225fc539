"""Finds the keys that several one-token rows have in common, from their page tables. It runs on the host.

A page is shared only with all that comes before it, so the rows form a tree of prefixes. Its branches are
cut at whole segments, whose softmax states do not depend on each other. Only a row's last range may end
inside a segment, and the row then takes that segment's softmax on from there.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pallas_kernels.backend import SEGMENT, SharedRange


@dataclass(frozen=True)
class PageTables:
    """For each row, its pages, and how many of its first keys are sure to come before its own."""

    pages: Sequence[Sequence[int]]
    settled: Sequence[int]
    page_size: int

    def groups(self, rows: Iterable[int], end: int) -> list[list[int]]:
        """Those of the rows that share all keys before `end` with another, in groups."""
        index, by_page = (end - 1) // self.page_size, defaultdict(list)
        for row in rows:
            if self.settled[row] >= end:
                by_page[self.pages[row][index]].append(row)
        return [group for group in by_page.values() if len(group) > 1]

    def common_end(self, rows: list[int], end: int) -> int:
        """The last whole segment's end that the rows all share, given that they share the keys to `end`."""
        further = range(end + SEGMENT, min(self.settled[row] for row in rows) + 1, SEGMENT)

        def parted(end: int) -> bool:
            index = (end - 1) // self.page_size
            return len({self.pages[row][index] for row in rows}) > 1

        return end + SEGMENT * bisect_left(further, True, key=parted)


def shared_ranges(tables: PageTables, block: int) -> list[SharedRange]:
    """A row's ranges follow each other from key 0 on, and come in that order. Each ends at a whole `block`.

    Rows that share only one block are left out: resuming from it would cost them as much as reading it.
    """
    ranges: list[SharedRange] = []
    branches = deque(SharedRange(rows, 0, 0) for rows in tables.groups(range(len(tables.pages)), 2 * block))
    while branches:
        rows, first, end = branches.popleft()
        end = tables.common_end(rows, end)
        own_end, deeper, left = end, [], rows
        # Each row joins those with which it shares the most of the next segment.
        for reach in range(end + SEGMENT, end, -block):
            groups = tables.groups(left, reach)
            if groups == [rows]:
                own_end = reach
            elif reach == end + SEGMENT:
                branches += [SharedRange(group, end, reach) for group in groups]
            else:
                deeper += [SharedRange(group, end, reach) for group in groups]
            taken = {row for group in groups for row in group}
            if len(left := [row for row in left if row not in taken]) < 2:
                break
        if own_end > first:
            ranges.append(SharedRange(rows, first, own_end))
        ranges += deeper
    return ranges
