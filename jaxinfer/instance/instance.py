"""One loaded model: its weights, its KV pool and its loop. Any thread may call its public methods."""

import copy
import functools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from jaxinfer.checkpoint.weight_sources import checked_one_by_one, checked_tensors, is_streamed
from jaxinfer.engine.limits import Limits
from jaxinfer.engine.stats import Stats
from jaxinfer.instance.adapter_library import AdapterLibrary
from jaxinfer.instance.bars import showing_speed
from jaxinfer.instance.intake import Intake
from jaxinfer.instance.jobs import Job, derive_seed
from jaxinfer.instance.kv_transfer import Export, check_fingerprint, check_routed_experts, import_bundle
from jaxinfer.instance.loop import Loop
from jaxinfer.instance.plan import Plan, make_plan
from jaxinfer.instance.stream import Stream
from jaxinfer.instance.worker import Worker
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.models.shapes import tensor_shapes
from jaxinfer.options.engine import EngineOptions
from jaxinfer.runtime.device_memory import refusing_when_full, return_free_memory
from jaxinfer.runtime.fingerprint import fingerprint_of
from jaxinfer.runtime.hosts import check_same
from jaxinfer.system.progress import waiting
from jaxinfer.text import grammar

P = ParamSpec("P")
T = TypeVar("T")


def on_worker(method: Callable[Concatenate["Instance", P], T]) -> Callable[Concatenate["Instance", P], T]:
    """The method runs on the worker's thread, between two steps, and its caller waits."""

    @functools.wraps(method)
    def call(self: "Instance", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.worker.call(functools.partial(method, self, *args, **kwargs))

    return call


def _adapter_part(digest: str | None) -> dict[str, str]:
    return {"adapter": digest} if digest else {}


class Instance:
    """Its private methods run on the worker's thread, unless they say otherwise."""

    def __init__(self, model: str | os.PathLike, options: EngineOptions) -> None:
        self.worker = Worker()
        with waiting(f"Opening {model}"):
            plan = self.worker.call(make_plan, model, options)
        self.description, self.runner, self._parts = plan.description, plan.runner, plan.fingerprint_parts
        self.intake = Intake(self.description)
        self.adapters = AdapterLibrary(self.description, self.runner.model.build.dtype)
        self.loop = Loop(
            self.worker, self.runner, self.description.layout.limits, plan.stats, plan.speculation
        )
        self._submitted = 0
        loaded, total = 0, len(tensor_shapes(self.description.config))
        with waiting(lambda: f"Loading tensor {min(loaded + 1, total)} of {total}"):
            for _ in self.worker.iterate(self._load(plan)):
                loaded += 1
            self.wake_up()

    @property
    def fingerprint_parts(self) -> dict[str, Any]:
        """The tokenizer is read afresh, since a user may assign it a chat template."""
        tokenizer = self.description.tokenizer
        parts = self._parts | {"tokenizer": tokenizer.digest if tokenizer else None}
        return parts | {"weights": ""} if self.runner.weights.missing else parts

    def stored_parts(self) -> dict[str, Any]:
        """A copy of the fingerprint's parts, as files hold them."""
        return json.loads(json.dumps(self.fingerprint_parts))

    @property
    def fingerprint(self) -> str:
        """Empty while the weights are incomplete."""
        return "" if self.runner.weights.missing else fingerprint_of(self.fingerprint_parts)

    def fingerprint_for(self, job: Job) -> str:
        """That of its outputs, which adds what only some requests depend on."""
        parts = self.fingerprint_parts | _adapter_part(job.asked.namespace.adapter)
        return fingerprint_of(parts | ({"grammar": grammar.VERSIONS} if job.asked.grammar else {}))

    @on_worker
    def stats(self) -> Stats:
        return copy.deepcopy(self.loop.stats)

    @contextmanager
    def running(self, stream: Stream, arrived: float | None = None) -> Iterator[None]:
        """Submits the stream's jobs, and on any way out aborts those that have not finished."""
        try:
            submitted = self.submit(stream, dict(stream.jobs), arrived)
            if not stream.jobs:  # so nobody would read a refusal
                submitted.result()
                stream.take()
            yield
        finally:
            if stream.jobs:
                self.abort([stream])

    def submit(self, stream: Stream, jobs: Mapping[int, Job], arrived: float | None = None) -> Future[None]:
        """Takes jobs by their places in the stream, which hears of any refusal."""
        return self.worker.start(self._submit, stream, jobs, arrived or time.monotonic())

    def abort(self, streams: Iterable[Stream]) -> Future[None]:
        """Their pages are free once the future is done."""
        return self.worker.start(
            self.loop.abort, [job for stream in streams for job in [*stream.jobs.values()]]
        )

    def import_kv(self, bundle: KVBundle, cache_salt: str | None = None) -> int:
        """Returns the prompt tokens that are now cached."""
        bundle.verify()  # on the caller's thread, so that steps go on meanwhile
        return self.worker.call(self._import_kv, bundle, cache_salt)

    def showing_progress(self, bar: Any) -> AbstractContextManager[None]:
        return showing_speed(bar, self.loop.stats, self.runner.compiling)

    def warm_up(self, brief: bool = False) -> None:
        done = 0.0
        with waiting(lambda: self.runner.compiling() or f"Warming up, {done:.0%} done"):
            for done in self.worker.iterate(self._warm_up(brief)):  # noqa: B007 (the line above reads it)
                pass

    def update_weights(self, source: Any, partial: bool = False) -> None:
        config = self.description.config
        try:
            with waiting("Updating the weights"), refusing_when_full("A copy of the largest tensor"):
                if is_streamed(source):  # it can be read only once, so each tensor is checked as it goes in
                    self.worker.feed(
                        lambda pairs: self._swap(checked_one_by_one(pairs, config), partial), source
                    )
                else:
                    self._check_and_swap(source, partial)
        except BaseException as error:
            if self.worker.call(lambda: self.runner.weights.missing):
                error.add_note("Requests are refused until update_weights has been given every tensor again.")
            raise

    def _check_and_swap(self, source: Any, partial: bool) -> None:
        """On the caller's thread, so that steps go on during the checks."""
        config, options = self.description.config, self.description.options
        tensors = self.worker.call(checked_tensors, source, config, partial, options)
        for _ in self.worker.iterate(self.runner.weights.check(tensors)):
            pass
        swap = self.worker.start(self._swap, [tensors], partial)
        try:
            swap.result()
        except KeyboardInterrupt as interrupt:
            if not swap.cancel():  # stopping half way would leave a mixture of two models
                swap.result()
                interrupt.add_note("The swap had begun, so it was finished: the new weights are serving.")
            raise
        finally:
            del swap  # with an error, it would form a cycle that holds the model

    @on_worker
    def read_weights(self) -> dict[str, Any]:
        self._check_whole()
        with refusing_when_full("A float32 copy of the model"):
            return self.runner.weights.in_float32()

    @on_worker
    def lend_weights(self) -> dict[str, Any]:
        """The arrays themselves, as the devices hold them. An update replaces them, and changes none."""
        self._check_whole()
        if not self.runner.weights.on_devices:
            raise ValueError(
                "The base model is asleep in host memory. "
                'Sleep with keep_weights=True, or call wake_up(["weights"]) first.'
            )
        return dict(self.runner.weights.arrays)

    @on_worker
    def reset_prefix_cache(self) -> None:
        self.loop.engine.scheduler.paging.forget()

    @on_worker
    def restart(self, limits: Limits, overlap: bool = True) -> None:
        """For checking the contract: schedules within tighter limits, with no loading and no compiling."""
        self.loop.drain()
        self.loop.restart(limits)
        self.loop.engine.overlap = overlap

    @on_worker
    def sleep(self, keep_weights: bool = False) -> None:
        self.loop.drain()
        self.loop.restart()
        self.runner.release()
        if not keep_weights:
            for weights in self.runner.all_weights:
                weights.park()
        return_free_memory(self.runner.mesh)

    def is_sleeping(self) -> bool:
        return not self.runner.caches

    @on_worker
    def wake_up(self, pool: bool = True) -> None:
        with refusing_when_full("The model"):
            for weights in self.runner.all_weights:
                weights.restore()
        if pool and self.is_sleeping():
            with refusing_when_full("The KV pool"):
                self.runner.allocate()

    def _load(self, plan: Plan) -> Iterator[None]:
        """Yields after each tensor."""
        dummy = self.description.options.load_format == "dummy"
        with refusing_when_full("The model"):
            yield from self.runner.model.load(None if dummy else plan.checkpoint.tensors())
            if plan.draft and self.runner.drafter:
                try:
                    yield from self.runner.drafter.load(None if dummy else plan.draft.tensors())
                except ValueError as error:
                    raise ValueError(f"For the drafter in speculative_config: {error}") from None
        self._renew_fingerprint()

    def _swap(self, parts: Iterable[Mapping[str, Any]], partial: bool) -> None:
        """This is one call, so no request sees half of it."""
        self.loop.drain()
        self.loop.engine.scheduler.paging.forget()
        with self.runner.weights.updating(whole=not partial):
            for tensors in parts:
                for _ in self.runner.model.load(tensors):
                    pass
                del tensors  # before the next is made
        self._renew_fingerprint()

    def _renew_fingerprint(self) -> None:
        self._parts["weights"] = self.runner.weights.digest
        if (model := self.description).spans_hosts:
            digests = [weights.digest for weights in self.runner.all_weights]  # a drafter's too
            settings = (
                self.fingerprint,
                digests,
                model.layout,
                model.options.speculative_config,
                self.runner.routed,
            )
            check_same("weights, options or software", repr(settings).encode())

    def _check_ready(self) -> None:
        if self.is_sleeping():
            raise ValueError("This LLM is asleep. Call wake_up() first.")
        self._check_whole()

    def _check_whole(self) -> None:
        if missing := self.runner.weights.missing:
            raise ValueError(
                f"An update_weights failed half way. Give every tensor again: {len(missing)} are left, "
                f"such as {min(missing)}."
            )

    def _warm_up(self, brief: bool) -> Iterator[float]:
        self._check_ready()
        for done in self.runner.warm_up(brief):
            yield done
            self._check_ready()  # another thread may have put us to sleep

    def _submit(self, stream: Stream, jobs: Mapping[int, Job], arrived: float) -> None:
        try:
            self._check_ready()
            self._stamp(list(jobs.values()))
        except Exception as error:
            stream.fail(error)
        else:
            self.loop.add(stream, jobs, arrived)

    def _stamp(self, jobs: list[Job]) -> None:
        """Gives each job its number, its seeds and the fingerprint."""
        base_seed, fingerprint = self.description.options.seed, self.fingerprint
        if self.description.spans_hosts:
            asked = [
                (j.samples[0].token_ids, j.asked.max_length, j.asked.params, j.asked.namespace) for j in jobs
            ]
            check_same("requests or seeds", repr((asked, base_seed, self._submitted)).encode())
        for job in jobs:
            adds_parts = job.asked.grammar or job.asked.adapter
            job.fingerprint = self.fingerprint_for(job) if adds_parts else fingerprint
            job.number = self._submitted
            self._submitted += 1
            seed = job.asked.params.seed
            seed = derive_seed(base_seed, job.number) if seed is None else seed
            for index, sample in enumerate(job.samples):
                sample.seed = seed + index
            if isinstance(job, Export):
                job.fingerprint_parts = self.stored_parts() | _adapter_part(job.asked.namespace.adapter)

    def _import_kv(self, bundle: KVBundle, cache_salt: str | None) -> int:
        """This is one call, so no step, sleep or update comes between the checks and the copy."""
        self._check_ready()
        if self.description.spans_hosts:
            check_same("KV to import", repr((bundle.digest, cache_salt)).encode())
        parts = self.stored_parts() | _adapter_part(bundle.adapter_digest)
        check_fingerprint(bundle, fingerprint_of(parts), parts)
        engine = self.loop.engine
        if routed := engine.routed_experts if self.runner.routed else None:
            check_routed_experts(bundle, self.description.config)
        with refusing_when_full("A slice of the KV"):
            return import_bundle(bundle, cache_salt, engine.scheduler, self.runner.kv_pages(), routed)
