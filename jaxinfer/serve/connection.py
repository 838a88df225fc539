"""Drops a client that stalls where no route can see it: in its headers, or before a reply has left."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

_LOOKS = 4  # in each timeout


def timed_protocol(timeout: float) -> type[asyncio.Protocol]:
    """uvicorn times only idle connections, and its `close` waits for ever until all has been sent."""
    base: Any = AutoHTTPProtocol

    class Connection(base):
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._look(None, 0)

        def connection_lost(self, error: Exception | None) -> None:
            self._next_look.cancel()
            super().connection_lost(error)

        def _look(self, seen: object, stalls: int) -> None:
            unsent = self.transport.get_write_buffer_size()
            answering = self.cycle is not None and not self.cycle.response_complete
            mid_request = not answering and self.timeout_keep_alive_task is None
            # A trickle of header bytes changes neither of these, so it buys no time.
            progress = (self.cycle, unsent) if unsent or mid_request else None
            stalls = stalls + 1 if progress and progress == seen else 0
            if stalls == _LOOKS:
                self.transport.abort()
            else:
                self._next_look = self.loop.call_later(timeout / _LOOKS, self._look, progress, stalls)

    return Connection
