"""Where bodies are read and replies are written, so that small requests never wait behind large ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

    async def write(self, entries: int, function: Callable[..., T], *args: Any) -> T:
        if entries <= _SMALL_REPLY_ENTRIES:
            return function(*args)
        threads = self._large_replies if entries > LARGE_REPLY_ENTRIES else None
        return await asyncio.get_running_loop().run_in_executor(threads, function, *args)
