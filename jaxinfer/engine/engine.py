"""The loop: schedule a step, launch it, and record the step before it while the device works."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from jaxinfer.engine.request import KV_POOL, Request
from jaxinfer.engine.scheduler import Limits, Scheduler, Step
from jaxinfer.engine.speculation import Speculation, Speculator
from jaxinfer.engine.stats import Stats

logger = logging.getLogger("jaxinfer")

NOT_FINITE = -1  # a row's drawn token and its rank, if the model's values overflowed


class Purpose(Enum):
    DRAW = auto()
    SCORE_PROMPT = auto()
    SCORE_OUTPUT = auto()


@dataclass
class Readout:
    """Results for some rows, one for each entry of `requests`. The arrays may still be on their way."""

    purpose: Purpose
    requests: list[Request]
    tokens: Any = None  # the drawn tokens or, for a scored output, the greedy ones
    report: Sequence[Any] | None = None  # each token's value and rank, and the top ids and values


class Launcher(Protocol):
    def launch(self, step: Step) -> list[Readout]: ...


class Engine:
    def __init__(
        self, launcher: Launcher, limits: Limits, stats: Stats, speculation: Speculation | None = None
    ) -> None:
        self._launcher, self._stats = launcher, stats
        self.scheduler = Scheduler(limits, stats)
        self._speculator = speculation and Speculator(speculation, self.scheduler, stats)
        self.unfinished: set[Request] = set()
        self.overlap = True  # without it, each step is read before the next is scheduled
        self._in_flight: tuple[Step, list[Readout]] = Step(), []

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.unfinished.add(request)
            self.scheduler.add(request)

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends those that have not finished, and frees the pages that any has kept."""
        for request in requests:
            if request in self.unfinished:
                request.finish_reason = "abort"
                self._retire(request)
            self.scheduler.release_kept(request)

    def step(self) -> None:
        step = self.scheduler.schedule()
        if self._speculator:
            self._speculator.extend(step)
        readouts = []
        if step.chunks:
            readouts = self._launcher.launch(step)
            self._stats.steps += 1
            self._stats.computed_tokens += sum(chunk.count for chunk in step.chunks)
        if self.overlap:
            (step, readouts), self._in_flight = self._in_flight, (step, readouts)
        kept = (
            iter(self._speculator.settle(step))
            if self._speculator and step.drafts
            else itertools.repeat(True)
        )
        for readout in readouts:
            self._record(readout, kept)

    def _record(self, readout: Readout, kept: Iterator[bool]) -> None:
        tokens = [] if readout.tokens is None else np.asarray(readout.tokens).tolist()
        values, ranks, top_ids, top_values = map(np.asarray, readout.report or [()] * 4)
        values, ranks = values.tolist(), ranks.tolist()

        def log(request: Request, row: int, logprobs: list, start: int, top: int) -> None:
            best = top_ids[row, :top].tolist(), top_values[row, :top].tolist()
            logprobs.append(request.logprobs_at(start + len(logprobs), values[row], ranks[row], *best))

        for row, request in enumerate(readout.requests):
            if not next(kept) or request.finish_reason:  # a wrong draft, or it ended meanwhile
                continue
            draws = readout.purpose is Purpose.DRAW
            request.unread -= draws
            if (tokens if draws else ranks)[row] == NOT_FINITE:
                request.fail()
            elif draws:
                request.append(tokens[row])
                self._stats.generated_tokens += 1
                if request.params.logprobs is not None:
                    log(request, row, request.output_logprobs, request.prompt_length, request.params.logprobs)
            elif readout.purpose is Purpose.SCORE_PROMPT:
                log(request, row, request.prompt_logprobs, 1, request.params.prompt_logprobs or 0)
            else:
                request.add_score(values[row], greedy_token=tokens[row])
            if request.finish_reason:
                _warn_if_cut_short(request)
                self._retire(request)

    def _retire(self, request: Request) -> None:
        self.unfinished.remove(request)
        self.scheduler.remove(request)
        request.done = True


def _warn_if_cut_short(request: Request) -> None:
    if request.finish_reason == "error":
        logger.warning(
            'A request ended with finish_reason="error", since the model\'s values became NaN or infinite. '
            "Check the weights: those of a training run may have diverged."
        )
    elif request.finish_reason == "length" and request.stop_reason == KV_POOL:
        logger.warning(
            f"An output was cut short at {request.max_length} tokens with its prompt, all that the KV pool "
            f'holds (stop_reason="{KV_POOL}"). Enlarge the pool, or set max_tokens or max_model_len.'
        )
