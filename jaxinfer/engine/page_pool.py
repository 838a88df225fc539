"""Who holds which KV page, and which pages can be found again by their contents."""

import hashlib
from array import array
from collections import ChainMap, OrderedDict
from collections.abc import Mapping, Sequence


def _root(salt: str | None) -> bytes:
    # Another hash function than the chain's, so that no salt can stand for a prefix.
    return bytes(32) if salt is None else hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()


def extend_hashes(
    hashes: list[bytes], token_ids: array, pages: int, page_size: int, salt: str | None
) -> None:
    """Grow `hashes` to cover `pages` pages. Each covers all the tokens before it too, as its KV does."""
    for page in range(len(hashes), pages):
        tokens = token_ids[page * page_size : (page + 1) * page_size]
        hashes.append(hashlib.sha256((hashes[-1] if hashes else _root(salt)) + tokens.tobytes()).digest())


class PagePool:
    """Page p is on rank `p % ranks`. A sequence takes a segment from each rank in turn, starting at any."""

    def __init__(self, size: int, ranks: int = 1, segment_pages: int = 1) -> None:
        self.holders, self._ranks, self._segment_pages = [0] * size, ranks, segment_pages
        # Each rank's free pages, in the order of their reuse. Until then, they stay in the prefix cache.
        self._free = [OrderedDict.fromkeys(range(rank, size, ranks)) for rank in range(ranks)]
        self.free: Mapping[int, None] = ChainMap(*self._free) if ranks > 1 else self._free[0]
        # By hash and rank, since requests that start on different ranks cannot use each other's pages.
        self.page_by_hash: dict[tuple[bytes, int], int] = {}
        self._hash_by_page: dict[int, tuple[bytes, int]] = {}
        self.imported: set[int] = set()  # filled from a bundle, which holds the model's KV and no drafter's
        self.drafted: set[int] = set()  # those that a draft model has read

    def _rank(self, first_page: int, index: int) -> int:
        return (first_page + index // self._segment_pages) % self._ranks

    def lookup(self, hashes: Sequence[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        return max((self._lookup_from(rank, hashes) for rank in range(self._ranks)), key=len)

    def _lookup_from(self, first_rank: int, hashes: Sequence[bytes]) -> list[int]:
        found: list[int] = []
        for index, page_hash in enumerate(hashes):
            if (page := self.page_by_hash.get((page_hash, self._rank(first_rank, index)))) is None:
                break
            found.append(page)
        return found

    def _first_rank(self, cached: Sequence[int]) -> int:
        """Where a sequence starts: with its cached prefix, or else on the emptiest rank."""
        if cached:
            return cached[0] % self._ranks
        return max(range(self._ranks), key=lambda rank: len(self._free[rank]))

    def room(self, cached: Sequence[int], wanted: int) -> int:
        """How many of the wanted pages can follow these."""
        left, first = [len(free) for free in self._free], self._first_rank(cached)
        for page in cached:
            left[page % self._ranks] -= not self.holders[page]
        for count in range(wanted):
            rank = self._rank(first, len(cached) + count)
            if not left[rank]:
                return count
            left[rank] -= 1
        return wanted

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """Hold the cached pages and that many more. Takes nothing if there are too few."""
        if self.room(cached, fresh) < fresh:
            return None
        first = self._first_rank(cached)
        for page in cached:
            self._free[page % self._ranks].pop(page, None)
            self.holders[page] += 1
        return [*cached, *(self._take(self._rank(first, len(cached) + i)) for i in range(fresh))]

    def acquire_next(self, held: Sequence[int]) -> int | None:
        rank = self._rank(held[0], len(held))
        return self._take(rank) if self._free[rank] else None

    def _take(self, rank: int) -> int:
        page, _ = self._free[rank].popitem(last=False)
        if page in self._hash_by_page:
            del self.page_by_hash[self._hash_by_page.pop(page)]
        self.imported.discard(page)
        self.drafted.discard(page)
        self.holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                free = self._free[page % self._ranks]
                free[page] = None
                free.move_to_end(page, last=page in self._hash_by_page)

    def publish(self, page: int, page_hash: bytes) -> None:
        key = page_hash, page % self._ranks
        if key not in self.page_by_hash:
            self.page_by_hash[key] = page
            self._hash_by_page[page] = key

    def forget(self) -> None:
        self.page_by_hash.clear()
        self._hash_by_page.clear()
