"""Who holds which KV page, and which pages can be found again by their contents."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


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
    def __init__(self, size: int) -> None:
        self.holders = [0] * size
        self.free = OrderedDict.fromkeys(range(size))  # next to be reused first; may still be cached
        self.page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self.imported: set[int] = set()  # filled from a bundle, which holds the model's KV and no drafter's

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        found = []
        for key in hashes:
            if key not in self.page_by_hash:
                break
            found.append(self.page_by_hash[key])
        return found

    def acquire(self, cached: Sequence[int], fresh: int) -> list[int] | None:
        """Hold the cached pages and that many more. Takes nothing if there are too few."""
        if fresh + sum(page in self.free for page in cached) > len(self.free):
            return None
        pages = list(cached)
        for page in cached:
            self.free.pop(page, None)
        for _ in range(fresh):
            page, _ = self.free.popitem(last=False)
            if page in self._hash_by_page:
                del self.page_by_hash[self._hash_by_page.pop(page)]
            self.imported.discard(page)
            pages.append(page)
        for page in pages:
            self.holders[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._hash_by_page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self.page_by_hash:
            self.page_by_hash[key] = page
            self._hash_by_page[page] = key

    def forget(self) -> None:
        self.page_by_hash.clear()
        self._hash_by_page.clear()
