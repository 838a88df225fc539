"""The one loop that drives the engine: it steps while any stream has a job, and tells streams their news.

It runs on the worker's thread. Each turn queues the next, so arrivals and aborts come between two steps.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.limits import Limits
from jaxinfer.engine.request import Request
from jaxinfer.engine.speculation import Speculation
from jaxinfer.engine.stats import Stats
from jaxinfer.instance.jobs import Job
from jaxinfer.instance.kv_transfer import Export
from jaxinfer.instance.outputs import Mark
from jaxinfer.instance.stream import Place, Stream, wake
from jaxinfer.instance.worker import Worker
from jaxinfer.runtime.device_memory import refusing_when_full
from jaxinfer.runtime.runner import Runner


@dataclass(eq=False, slots=True)
class Track:
    """One sample as its stream last heard of it. Times are those of `time.monotonic`."""

    request: Request
    job: Job
    stream: Stream
    place: Place
    length: int
    arrived: float
    admitted: float | None = None
    first_token: float | None = None
    last_token: float | None = None


class Loop:
    def __init__(
        self, worker: Worker, runner: Runner, limits: Limits, stats: Stats, speculation: Speculation | None
    ) -> None:
        self._worker, self._runner, self._limits, self._speculation = worker, runner, limits, speculation
        self.stats = stats
        # Hears of each sample that has grown or ended, before its track changes.
        self.observer: Callable[[Track, float], None] | None = None
        self.step_observer: Callable[[int], None] | None = None  # hears how many tokens each step computes
        self._tracks: dict[Request, Track] = {}
        self._exports: dict[Request, Export] = {}  # with KV left to read
        self._turn_is_queued = False
        self.restart()

    def restart(self, limits: Limits | None = None) -> None:
        """A new engine, with nothing cached. `limits` may be tighter than the runner's own."""
        self.engine = Engine(self._runner, limits or self._limits, self.stats, self._speculation)

    def add(self, stream: Stream, jobs: Mapping[int, Job], arrived: float) -> None:
        fresh = {
            sample: Track(sample, job, stream, (place, index), job.asked.prompt_length, arrived)
            for place, job in jobs.items()
            for index, sample in enumerate(job.samples)
        }
        self._tracks |= fresh
        self._exports |= {job.samples[0]: job for job in jobs.values() if isinstance(job, Export)}
        self.engine.add(sample for sample in fresh if not sample.result.finish_reason)
        self._publish(sample for sample in fresh if sample.result.finish_reason)  # nothing to score
        self._queue_turn()

    def abort(self, jobs: Iterable[Job]) -> None:
        samples = [sample for job in jobs for sample in job.samples if sample in self._tracks]
        self._guarded(self._end, samples)

    def drain(self) -> None:
        """Finishes every job now, so that it keeps the weights and the pages that it started with."""
        while self._tracks:
            self._guarded(self._step)

    def _queue_turn(self) -> None:
        if self._tracks and not self._turn_is_queued:
            self._turn_is_queued = True
            self._worker.start(self._turn)

    def _turn(self) -> None:
        self._turn_is_queued = False
        self._guarded(self._step)
        self._queue_turn()

    def _step(self) -> None:
        if self.engine.unfinished:
            began, computed = time.monotonic(), self.stats.computed_tokens
            admitted, changed = self.engine.step()
            if self.step_observer and self.stats.computed_tokens > computed:
                self.step_observer(self.stats.computed_tokens - computed)
            for track in map(self._tracks.__getitem__, admitted):
                track.admitted = track.admitted or began
            self._publish(changed)
        if self._exports and (ready := next((e for e in self._exports.values() if e.can_read), None)):
            self._read_slice(ready.samples[0], ready)

    def _read_slice(self, request: Request, export: Export) -> None:
        """One slice a turn, so that a long export stalls nobody."""
        try:
            with refusing_when_full("A slice of the KV"):
                if export.read_slice(self._runner.kv_pages()):
                    return
        except (ValueError, MemoryError) as error:
            self._tracks[request].stream.fail(error)
        self._end([request])

    def _end(self, samples: list[Request]) -> None:
        self.engine.abort(samples)
        self._publish(samples)

    def _publish(self, changed: Iterable[Request]) -> None:
        now = time.monotonic()
        streams: dict[Stream, None] = {}
        finished = []
        for request in changed:
            track, ended, length = self._tracks[request], request.result.finish_reason, len(request.token_ids)
            if ended and request.progress.kept_pages and request in self._exports:
                continue
            if not ended and length == track.length:  # only its prompt was scored
                continue
            if self.observer:
                self.observer(track, now)
            track.length, track.first_token, track.last_token = length, track.first_token or now, now
            if ended:
                finished.append(request)
            if ended or not track.stream.final_only:
                track.stream.marks[track.place] = Mark.of(request)
                streams[track.stream] = None
        wake(streams)
        for request in finished:  # last, so that a failure above still finds their streams
            del self._tracks[request]
            self._exports.pop(request, None)

    def _guarded(self, work: Callable[..., None], *args: object) -> None:
        try:
            work(*args)
        except BaseException as error:
            # Buffers may have been donated, and pages published for work that never ran: start afresh.
            streams, self._tracks, self._exports = {t.stream for t in self._tracks.values()}, {}, {}
            for stream in streams:
                stream.engine_failed(error)
            self.restart()
            self._runner.release()
            self._runner.allocate()
