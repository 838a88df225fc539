"""Where bodies are read and replies are written, so that small requests never wait behind large ones."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any, TypeVar

T = TypeVar("T")

LARGE_BODY_BYTES = 2**18
LARGE_REPLY_ENTRIES = 2**15
_SMALL_REPLY_ENTRIES = 256  # these take less time to write than to hand to a thread


class Threads:
    """Large work takes turns, which also bounds its memory: tokenising needs hundreds of bytes a token."""

    def __init__(self) -> None:
        self._large_bodies = ThreadPoolExecutor(1, "jaxinfer-read")
        self._large_replies = ThreadPoolExecutor(1, "jaxinfer-write")

    async def read(self, function: Callable[[bytes], T], body: bytes) -> T:
        threads = self._large_bodies if len(body) > LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, function, body)

    async def write(self, entries: int, pieces: Callable[..., Iterable[str]], *args: Any) -> bytes:
        """Joins the pieces. Once it is cancelled, as when the client leaves, no more of them are made."""
        if entries <= _SMALL_REPLY_ENTRIES:
            return "".join(pieces(*args)).encode()
        abandoned = threading.Event()

        def join() -> bytes:
            return b"".join(map(str.encode, takewhile(lambda _: not abandoned.is_set(), pieces(*args))))

        threads = self._large_replies if entries > LARGE_REPLY_ENTRIES else None
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, join)
        finally:
            abandoned.set()
