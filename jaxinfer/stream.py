"""Turns the growing results of some jobs into outputs, at the pace of whoever reads them.

A sample's results only grow, so the engine's thread sends none of them. It leaves a mark that says how far
they are whole. The next mark replaces it, so a slow reader gets fewer and larger updates, and nothing queues.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence

from jaxinfer.engine.request import Request
from jaxinfer.jobs import Job, total_logprob
from jaxinfer.outputs import CompletionOutput, RequestOutput
from jaxinfer.sampling_params import RequestOutputKind

Place = tuple[int, int]  # of a job in its stream, and of a sample in that job
Mark = tuple[int, int, bool]  # a sample's tokens, its stable parts of text, and whether it has ended


class Stream:
    """Any thread may make one. Only its event loop reads it."""

    def __init__(self, jobs: Sequence[Job], request_id: str, loop: asyncio.AbstractEventLoop) -> None:
        self.jobs, self.loop = jobs, loop
        kind = jobs[0].samples[0].params.output_kind
        self.final_only = kind is RequestOutputKind.FINAL_ONLY
        self.marks: dict[Place, Mark] = {}
        self.unfinished = len(jobs)
        self._readers = [_JobReader(job, request_id, kind) for job in jobs]
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    async def read(self) -> dict[int, RequestOutput]:
        """Waits for news, and gives an output for each job that has some, by the job's place."""
        outputs: dict[int, RequestOutput] = {}
        while not outputs:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            changed = set()
            while self.marks:
                (place, index), mark = self.marks.popitem()  # atomic, unlike a loop over the dict
                self._readers[place].unread[index] = mark
                changed.add(place)
            for place in sorted(changed):
                if output := self._readers[place].read():
                    outputs[place] = output
                    self.unfinished -= output.finished
        return outputs

    def fail(self, error: Exception) -> None:
        self._error = error
        wake([self])


def wake(streams: Iterable[Stream]) -> None:
    """Tells the readers of new marks, from any thread, in one call for each event loop."""
    events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
    for stream in streams:
        events.setdefault(stream.loop, []).append(stream._changed)
    for loop, some in events.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed, so nobody waits
            loop.call_soon_threadsafe(_set_all, some)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class _JobReader:
    def __init__(self, job: Job, request_id: str, kind: RequestOutputKind) -> None:
        self.unread: dict[int, Mark] = {}
        self._job, self._request_id, self._kind = job, request_id, kind
        self._samples = [_SampleReader(index, sample) for index, sample in enumerate(job.samples)]
        self._unfinished, self._begun = len(job.samples), False
        first = job.samples[0]
        self._prompt_ids = first.token_ids[: first.prompt_length].tolist()
        self._prompt_logprobs: list | None = None

    def read(self) -> RequestOutput | None:
        first, deltas = self._job.samples[0], self._kind is RequestOutputKind.DELTA
        if not self._begun:
            if 0 not in self.unread:  # the first sample scores the prompt for them all
                return None
            self._begun = True
            if first.params.prompt_logprobs is not None:
                self._prompt_logprobs = [None, *first.prompt_logprobs]
        elif deltas:
            self._prompt_logprobs = None
        completions = []
        for index, mark in sorted(self.unread.items()):
            completions.append(self._samples[index].read(mark, deltas))
            self._unfinished -= mark[2]
        self.unread.clear()
        if self._unfinished and self._kind is RequestOutputKind.FINAL_ONLY:
            return None
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._job.prompt,
            prompt_token_ids=self._prompt_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=completions if deltas else [sample.latest for sample in self._samples],
            finished=not self._unfinished,
            num_cached_tokens=first.cached_tokens or 0,
            seed=first.seed,
            fingerprint=self._job.fingerprint,
        )


class _SampleReader:
    def __init__(self, index: int, request: Request) -> None:
        self._request, self._length, self._parts = request, request.prompt_length, 0
        reported = request.params.logprobs is not None
        self.latest = CompletionOutput(index, "", [], 0.0 if reported else None, [] if reported else None)

    def read(self, mark: Mark, delta: bool) -> CompletionOutput:
        request, before, (length, parts, ended) = self._request, self.latest, mark
        token_ids, text = request.token_ids[self._length : length].tolist(), ""
        if detokenizer := request.detokenizer:
            text = "".join(detokenizer.stable_parts[self._parts : parts])
            if ended:
                text += detokenizer.held_text
        logprobs, total = None, before.cumulative_logprob
        if total is not None:
            start = request.prompt_length
            logprobs = request.output_logprobs[self._length - start : length - start]
            chosen = (entries[token].logprob for token, entries in zip(token_ids, logprobs, strict=True))
            total = total_logprob(chosen, total)
        self._length, self._parts = length, parts
        if not delta:
            text, token_ids = before.text + text, before.token_ids + token_ids
            if logprobs is not None and before.logprobs:
                logprobs = before.logprobs + logprobs
        self.latest = CompletionOutput(before.index, text, token_ids, total, logprobs)
        if ended:
            self.latest.finish_reason, self.latest.stop_reason = request.finish_reason, request.stop_reason
        return self.latest
