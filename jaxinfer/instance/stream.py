"""Carries the news of some jobs from the loop to whoever reads them, at the reader's pace.

A sample's results only grow, so the loop sends none of them. It leaves a mark that says how far they are
whole. The next mark replaces it, so a slow reader gets fewer and larger updates, and nothing queues.
"""

import contextlib
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from jaxinfer.instance.jobs import Job
from jaxinfer.instance.outputs import Mark, Reader, reader_for
from jaxinfer.sampling_params import RequestOutputKind

Place = tuple[int, int]  # of a job in its stream, and of a sample in that job


class Stream(ABC):
    """Any thread may make one, and one thread reads it."""

    call_soon: Callable[..., Any] = operator.call  # runs `signal` on a thread where it may run

    def __init__(
        self,
        jobs: Iterable[Job],
        kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY,
        request_id: str | None = None,
    ) -> None:
        self._kind, self._request_id = kind, request_id
        self.final_only = kind is RequestOutputKind.FINAL_ONLY
        self.jobs: dict[int, Job] = {}  # those whose last output has not been read, by their places
        self.marks: dict[Place, Mark] = {}
        self._readers: dict[int, Reader] = {}
        self._places = itertools.count()
        self._errors: list[BaseException] = []
        self.add(jobs)

    def add(self, jobs: Iterable[Job]) -> dict[int, Job]:
        """Returns them by their places, as `Instance.submit` takes them."""
        added = {next(self._places): job for job in jobs}
        self._readers |= {
            place: reader_for(job, self._kind, self._request_id) for place, job in added.items()
        }
        self.jobs |= added
        return added

    @abstractmethod
    def signal(self) -> None:
        """Ends the reader's wait."""

    def fail(self, error: BaseException) -> None:
        """The reader raises it."""
        self._errors.append(error)
        wake([self])

    def engine_failed(self, error: BaseException) -> None:
        self.fail(error)

    def take(self) -> dict[int, Any]:
        """An output for each job that has news, by the job's place."""
        news: dict[int, dict[int, Mark]] = {}
        while self.marks:
            (place, index), mark = self.marks.popitem()  # atomic, unlike a loop over the dict
            news.setdefault(place, {})[index] = mark
        if self._errors:
            raise self._errors.pop(
                0
            )  # kept here, it would form a cycle with its traceback, and hold the model
        outputs = {}
        for place in sorted(news):
            if output := self._readers[place].read(news[place]):
                outputs[place] = output
                if self._readers[place].finished:
                    del self._readers[place], self.jobs[place]
        return outputs


class BlockingStream(Stream):
    def __init__(self, jobs: Iterable[Job], kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY) -> None:
        super().__init__(jobs, kind)
        self._signals: SimpleQueue[None] = SimpleQueue()  # unlike an Event, Ctrl-C cannot tear it

    def signal(self) -> None:
        self._signals.put(None)

    def read(self) -> dict[int, Any]:
        """Waits for news."""
        while not (outputs := self.take()):
            self._signals.get()
        return outputs

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self.jobs:
            yield from self.read().items()


def wake(streams: Iterable[Stream]) -> None:
    """Tells the readers of news, with one call for each event loop, since each such call is slow."""
    groups: dict[Callable[..., Any], list[Stream]] = {}
    for stream in streams:
        groups.setdefault(stream.call_soon, []).append(stream)
    for call_soon, group in groups.items():
        with contextlib.suppress(RuntimeError):  # the event loop is closed, so nobody waits
            call_soon(_signal_all, group)


def _signal_all(streams: list[Stream]) -> None:
    for stream in streams:
        stream.signal()
