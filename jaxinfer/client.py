"""Drives a `Core` from any thread. `LLM` and the commands are built on it; it is not public."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from jaxinfer.config import EngineOptions
from jaxinfer.core import Core
from jaxinfer.jobs import Job
from jaxinfer.runtime.worker import Worker


class Client:
    def __init__(self, model: str | os.PathLike, options: EngineOptions) -> None:
        self.worker = Worker()
        self.core = self.worker.call(Core, model, options)
        loading, total = self.worker.iterate(self.core.load()), len(self.core.config.tensor_shapes())
        for _ in tqdm(loading, "Loading", total, leave=False, unit="tensor", disable=None):
            pass

    def submit(self, jobs: Sequence[Job]) -> None:
        self.worker.call(self.core.submit, jobs)

    def step(self) -> None:
        """Advances every thread's jobs, so concurrent callers share their batches."""
        self.worker.call(self.core.step)

    @contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Submits the jobs, and on any way out aborts those that have not finished."""
        try:
            self.submit(jobs)
            yield
        except BaseException:
            self.worker.start(self.core.abort, jobs)
            raise

    def finish(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Each submitted job in order, as soon as it has finished."""
        for job in jobs:
            while not job.finished:
                self.step()
            yield job
