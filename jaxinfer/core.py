"""One loaded model and its engine. Every method runs on the worker thread."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from jaxinfer.checkpoint import find_tokenizer, open_checkpoint
from jaxinfer.config import EngineOptions
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.stats import Stats
from jaxinfer.fingerprint import fingerprint_of, fingerprint_parts
from jaxinfer.intake import Intake
from jaxinfer.jobs import Job, derive_seed
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.kv_transfer import Export, check_fingerprint, import_bundle
from jaxinfer.runtime.device import choose_backend, choose_dtype, open_device, usable_bytes
from jaxinfer.runtime.kv_pages import KVPages
from jaxinfer.runtime.layout import plan_layout
from jaxinfer.runtime.runner import Runner
from jaxinfer.sampling_params import SamplingParams, sampling_defaults
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxinfer")


@contextmanager
def _refusing_when_full(what: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise ValueError(
            f"{what} does not fit in the device's free memory. Free some, or lower gpu_memory_utilization."
        ) from None


def _load_tokenizer(model: str | os.PathLike, options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    revision = options.tokenizer_revision or (None if options.tokenizer else options.revision)
    if folder := find_tokenizer(options.tokenizer or model, revision):
        return Tokenizer(folder)
    if options.tokenizer:
        raise ValueError(f"{options.tokenizer} has no tokenizer files. Name one that has a tokenizer.json.")
    logger.warning(f"{model} has no tokenizer, so prompts must be token ids, and outputs have no text.")
    return None


class Core:
    def __init__(self, model: str | os.PathLike, options: EngineOptions) -> None:
        """Checks and plans. `load` does the slow part."""
        self.options, self.stats = options, Stats()
        self._checkpoint = checkpoint = open_checkpoint(model, options.revision)
        self.config = config = checkpoint.config
        self.sampling_defaults = (
            sampling_defaults(checkpoint.generation_config) if options.generation_config == "auto" else {}
        )
        device = open_device(options.gpu_memory_utilization)
        self._dtype = dtype = choose_dtype(options, checkpoint.stored_dtype, device)
        backend = choose_backend(options, config, dtype, device)
        memory = usable_bytes(device, options.gpu_memory_utilization)
        self.layout = layout = plan_layout(options, config, dtype, backend, device.platform == "cpu", memory)
        logger.info(
            f"{backend.name} backend on {device.device_kind} in {dtype}, with {layout.limits.pages} "
            f"KV blocks of {layout.limits.page_size} tokens and max_model_len={layout.max_length}"
        )

        tokenizer = _load_tokenizer(model, options)
        eos_ids = {*checkpoint.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
        eos = frozenset(token for token in eos_ids if token is not None and 0 <= token < config.vocab_size)
        self.intake = Intake(layout, config.vocab_size, eos, tokenizer)
        self.runner = Runner(config, dtype, backend, layout, device, options.logprobs_mode, self.stats)
        self.engine = Engine(self.runner, layout.limits, self.stats)
        self.fingerprint_parts = fingerprint_parts(
            weights="",
            config=config,
            tokenizer=tokenizer.digest if tokenizer else None,
            generation={"defaults": self.sampling_defaults, "eos": sorted(eos)},
            dtype=dtype.name,
            backend=backend.name,
            device=device,
            logprobs_mode=options.logprobs_mode,
        )
        self.fingerprint = ""  # empty while the weights are incomplete
        self._submitted = 0
        self._exports: set[Export] = set()  # submitted, and not yet read or aborted

    def default_sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self.sampling_defaults)
        except ValueError as error:
            raise ValueError(f"In generation_config.json, {error} Pass SamplingParams of your own.") from None

    def load(self) -> Iterator[None]:
        """Yields after each tensor."""
        with _refusing_when_full("The model"):
            if self.options.load_format == "dummy":
                yield from self.runner.weights.load_dummy(self.config.tensor_shapes())
            else:
                yield from self.runner.weights.load(self._checkpoint.tensors())
        self._renew_fingerprint()
        self.wake_up()

    def _renew_fingerprint(self) -> None:
        self.fingerprint_parts["weights"] = self.runner.weights.digest
        self.fingerprint = fingerprint_of(self.fingerprint_parts)

    def check_ready(self) -> None:
        if not self.runner.caches:
            raise ValueError("This LLM is asleep. Call wake_up() first.")
        if not self.fingerprint:
            raise ValueError("The last update_weights failed half way. Call it again with a whole source.")

    def submit(self, jobs: Sequence[Job]) -> None:
        self.check_ready()
        for job in jobs:
            job.number, job.fingerprint = self._submitted, self.fingerprint
            self._submitted += 1
            seed = job.samples[0].params.seed
            seed = derive_seed(self.options.seed, job.number) if seed is None else seed
            for index, sample in enumerate(job.samples):
                sample.seed = seed + index
            self.engine.add(sample for sample in job.samples if not sample.done)
            if isinstance(job, Export):
                job.fingerprint_parts = self._plain_fingerprint_parts()
                self._exports.add(job)

    def abort(self, jobs: Sequence[Job]) -> None:
        self.engine.abort(sample for job in jobs for sample in job.samples)
        self._exports.difference_update(jobs)

    def read_export(self, export: Export) -> bool:
        """Copies one more slice of a finished export to the host. Returns whether more is left."""
        if export in self._exports:
            with _refusing_when_full("A slice of the KV"):
                if not export.read_slice(self._kv_pages(), self._dtype):
                    self.abort([export])
        return export in self._exports

    def import_kv(self, bundle: KVBundle, cache_salt: str | None) -> int:
        """The caller has verified the bundle. This is one call, so no step, sleep or update comes between."""
        self.check_ready()
        check_fingerprint(bundle, self.fingerprint, self._plain_fingerprint_parts())
        with _refusing_when_full("A slice of the KV"):
            return import_bundle(bundle, cache_salt, self.engine.scheduler, self._kv_pages(), self._dtype)

    def _kv_pages(self) -> KVPages:
        return KVPages(self.runner._programs, self.runner.caches)

    def _plain_fingerprint_parts(self) -> dict[str, Any]:
        """A copy, as a bundle stores them."""
        return json.loads(json.dumps(self.fingerprint_parts))

    def step(self) -> None:
        try:
            self.engine.step()
        except BaseException as error:
            # Buffers may have been donated and pages published for work that never ran: start afresh.
            for request in self.engine.unfinished:
                request.error = error
            for export in self._exports:
                export.samples[0].error, export.samples[0].kept_pages = error, []
            self._exports.clear()
            self._drop_pool()
            self.wake_up()
            raise

    def warm_up(self) -> Iterator[float]:
        progress = self.runner.warm_up()
        while True:
            self.check_ready()  # another thread may have put us to sleep
            if (done := next(progress, None)) is None:
                self._kv_pages().warm_up()
                return
            yield done

    def reset_prefix_cache(self) -> None:
        self.engine.scheduler.pool.forget()

    def _drain(self) -> None:
        """Other threads' requests finish on the weights that they started with."""
        while self.engine.unfinished or self._exports:
            self.step()
            for export in [export for export in self._exports if export.finished]:
                self.read_export(export)  # a waiting request may need its pages

    def _drop_pool(self) -> None:
        self.engine = Engine(self.runner, self.layout.limits, self.stats)
        self.runner.release()

    def update_weights(self, tensors: Mapping[str, Any]) -> None:
        self._drain()
        self.reset_prefix_cache()
        self.fingerprint = ""
        with _refusing_when_full("A copy of the largest tensor"):
            for _ in self.runner.weights.load(tensors):
                pass
        self._renew_fingerprint()

    def sleep(self, release_weights: bool) -> None:
        self._drain()
        self._drop_pool()
        if release_weights:
            self.runner.weights.park()

    def wake_up(self, pool: bool = True) -> None:
        with _refusing_when_full("The model"):
            self.runner.weights.restore()
        if pool and not self.runner.caches:
            with _refusing_when_full("The KV pool"):
                self.runner.allocate()
