"""Keeps an engine stepping on its own thread for as long as a stream needs it."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from jaxinfer.client import Client
from jaxinfer.engine.request import Request
from jaxinfer.stream import Place, Stream, wake

logger = logging.getLogger("jaxinfer")


class EngineDeadError(RuntimeError):
    pass


@dataclass(eq=False, slots=True)
class Track:
    """One sample as the engine's thread last saw it. Times are those of `time.monotonic`."""

    request: Request
    stream: Stream
    place: Place
    length: int
    arrived: float
    admitted: float | None = None
    first_token: float | None = None
    last_token: float | None = None


class Stepper:
    """Each step queues the next on the worker, so arrivals and aborts get their turn between two steps.

    The private methods run on the worker's thread, and the public ones on any.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        # Hears, on the worker's thread, of each sample that has grown or ended, before its track changes.
        self.observer: Callable[[Track, float], None] | None = None
        self.cause_of_death = ""  # empty while the engine lives
        self._streams: set[Stream] = set()
        self._waiting: OrderedDict[Request, Track] = OrderedDict()
        self._admitted: dict[Request, Track] = {}
        self._stepping = False

    def check_alive(self) -> None:
        if self.cause_of_death:
            raise EngineDeadError(self.cause_of_death)

    @contextmanager
    def running(self, stream: Stream, arrived: float) -> Iterator[None]:
        """Submits the stream's jobs, and on any way out aborts those that have not finished."""
        self._streams.add(stream)  # first, so that a death cannot slip between the check and this
        try:
            self.check_alive()
            self.client.worker.start(self._add, stream, arrived)
            yield
        finally:
            self._streams.remove(stream)
            if stream.unfinished:
                self.abort([stream])

    def abort(self, streams: Iterable[Stream] | None = None) -> Future[None]:
        """Those streams, or all. Their pages are free once the future is done."""
        return self.client.worker.start(self._abort, list(self._streams if streams is None else streams))

    def die(self, cause: str) -> None:
        """Fails every open stream, and all later ones."""
        self.cause_of_death = self.cause_of_death or f"The engine is dead: {cause}. Start a new one."
        for stream in list(self._streams):
            stream.fail(EngineDeadError(self.cause_of_death))

    def _add(self, stream: Stream, arrived: float) -> None:
        try:
            self.client.core.submit(stream.jobs)
        except Exception as error:
            stream.fail(error)
            return
        for place, job in enumerate(stream.jobs):
            for index, sample in enumerate(job.samples):
                self._waiting[sample] = Track(sample, stream, (place, index), sample.prompt_length, arrived)
        if not self._stepping:
            self._stepping = True
            self.client.worker.start(self._step)

    def _abort(self, streams: list[Stream]) -> None:
        jobs = [job for stream in streams for job in stream.jobs]
        samples = [sample for job in jobs for sample in job.samples]
        try:
            self.client.core.abort(jobs)
            tracks = [self._waiting.pop(sample, None) or self._admitted.get(sample) for sample in samples]
            self._publish([track for track in tracks if track])
        except BaseException as error:
            self._crash(error)

    def _step(self) -> None:
        core, began = self.client.core, time.monotonic()
        try:
            if core.engine.unfinished:
                core.step()
            # Admission is first come, first served, so a long queue costs a step nothing.
            while self._waiting:
                sample, track = next(iter(self._waiting.items()))
                if sample.cached_tokens is None and not sample.error:
                    break
                track.admitted = began
                self._admitted[sample] = self._waiting.pop(sample)
            self._publish(list(self._admitted.values()))
        except BaseException as error:
            self._crash(error)
        self._stepping = bool(self._waiting or self._admitted)
        if self._stepping:
            self.client.worker.start(self._step)

    def _publish(self, tracks: list[Track]) -> None:
        now = time.monotonic()
        changed: dict[Stream, None] = {}
        for track in tracks:
            request, stream = track.request, track.stream
            length = len(request.token_ids)
            if length == track.length and not request.done:
                if request.error:  # in a step that another user of this engine asked for
                    raise request.error
                continue
            if self.observer:
                self.observer(track, now)
            track.length, track.first_token, track.last_token = length, track.first_token or now, now
            if request.done:
                self._admitted.pop(request, None)
            elif stream.final_only:
                continue
            parts = len(request.detokenizer.stable_parts) if request.detokenizer else 0
            stream.marks[track.place] = length, parts, request.done
            changed[stream] = None
        wake(changed)

    def _crash(self, error: BaseException) -> None:
        if not self.cause_of_death:
            logger.error("The engine failed, and takes no more requests.", exc_info=error)
        self._waiting.clear()
        self._admitted.clear()
        self.die(f"it raised {type(error).__name__}, which the log shows in full")
