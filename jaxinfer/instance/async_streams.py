"""Streams that an event loop reads, as `AsyncLLM` and the server have them."""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from jaxinfer.instance.instance import Instance
from jaxinfer.instance.jobs import Job
from jaxinfer.instance.stream import Stream
from jaxinfer.outputs import RequestOutput

logger = logging.getLogger("jaxinfer")


class EngineDeadError(RuntimeError):
    pass


class AsyncStream(Stream):
    def __init__(
        self, owner: "AsyncStreams", jobs: Sequence[Job], request_id: str, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(jobs, jobs[0].asked.params.output_kind, request_id)
        self._owner, self._changed, self.call_soon = owner, asyncio.Event(), loop.call_soon_threadsafe

    def signal(self) -> None:
        self._changed.set()

    def engine_failed(self, error: BaseException) -> None:
        if not self._owner.cause_of_death:
            logger.error("The engine failed, and takes no more requests.", exc_info=error)
        self._owner.die(f"it raised {type(error).__name__}, which the log shows in full")

    async def read(self) -> dict[int, RequestOutput]:
        """Waits for news."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            if outputs := self.take():
                return outputs


class AsyncStreams:
    """The open streams of one service. It dies when a step fails, so that its supervisor starts another."""

    def __init__(self, instance: Instance) -> None:
        if instance.description.spans_hosts:
            raise ValueError(
                "AsyncLLM and the server cannot drive an engine that spans several processes, since each "
                "would see requests arrive at other steps. Use LLM, or only the devices of one process."
            )
        self.instance = instance
        self.cause_of_death = ""  # empty while it lives
        self._open: set[AsyncStream] = set()

    def check_alive(self) -> None:
        if self.cause_of_death:
            raise EngineDeadError(self.cause_of_death)

    @contextmanager
    def running(self, stream: AsyncStream, arrived: float | None = None) -> Iterator[None]:
        self._open.add(stream)  # first, so that a death cannot slip between the check and this
        try:
            self.check_alive()
            with self.instance.running(stream, arrived):
                yield
        finally:
            self._open.remove(stream)

    def abort(self, streams: Iterable[AsyncStream] | None = None) -> Future[None]:
        """Those streams, or all. Their pages are free once the future is done."""
        return self.instance.abort(list(self._open if streams is None else streams))

    def die(self, cause: str) -> None:
        """Fails every open stream, and all later ones."""
        self.cause_of_death = self.cause_of_death or f"The engine is dead: {cause}. Start a new one."
        for stream in list(self._open):
            stream.fail(EngineDeadError(self.cause_of_death))
