"""Drives a `Core` from any thread. `LLM` and the commands are built on it; it is not public."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from jaxinfer._values import as_text, refusal
from jaxinfer.config import EngineOptions
from jaxinfer.core import Core
from jaxinfer.intake import Prompt
from jaxinfer.jobs import Job
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.kv_transfer import Export
from jaxinfer.runtime.worker import Worker
from jaxinfer.sampling_params import SamplingParams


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

    def export_kv(self, prompt: Prompt, cache_salt: str | None = None) -> KVBundle:
        export = self.export_job(prompt, cache_salt)
        with self.running([export]):
            return self.collect_kv(next(self.finish([export])))

    def export_job(self, prompt: Prompt, cache_salt: str | None = None) -> Export:
        """Submit it like any job. Even when finished it holds pages, until `collect_kv` or an abort."""
        job = self.core.intake.generation(
            prompt, SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        )
        job.samples[0].keeps_pages, job.samples[0].cache_salt = True, _checked_salt(cache_salt)
        return Export(job.prompt, job.samples)

    def collect_kv(self, export: Job) -> KVBundle:
        """The bundle of a finished `export_job`. It drives no step, but others' steps go on meanwhile."""
        assert isinstance(export, Export) and export.finished
        while self.worker.call(self.core.read_export, export):
            pass
        return export.bundle()

    def import_kv(self, bundle: KVBundle, cache_salt: str | None = None) -> int:
        """Returns the prompt tokens that are now cached. It drives no step, and hashes on other threads."""
        if not isinstance(bundle, KVBundle):
            raise refusal("bundle", "a KVBundle, from export_kv or KVBundle.load", bundle)
        cache_salt = _checked_salt(cache_salt)
        bundle.verify()
        return self.worker.call(self.core.import_kv, bundle, cache_salt)


def _checked_salt(cache_salt: str | None) -> str | None:
    return None if cache_salt is None else as_text("cache_salt", cache_salt)
