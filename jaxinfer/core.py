"""One loaded model and its engine. Every method runs on the worker thread."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from jaxinfer.checkpoint import find_tokenizer, open_checkpoint
from jaxinfer.checkpoint.drafters import open_drafter
from jaxinfer.config import EngineOptions
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.scheduler import Limits
from jaxinfer.engine.stats import Stats
from jaxinfer.fingerprint import fingerprint_of, fingerprint_parts
from jaxinfer.intake import Intake
from jaxinfer.jobs import Job, derive_seed
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.kv_transfer import Export, check_fingerprint, import_bundle
from jaxinfer.models.config import ModelConfig
from jaxinfer.runtime.assembly import assemble
from jaxinfer.runtime.hosts import check_same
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


def _quantized(config: ModelConfig, kind: str | None) -> ModelConfig:
    """An option that only names what the checkpoint already is changes nothing."""
    stored = sorted({scheme.dtype for scheme in config.schemes().values()})
    if kind is None or (stored and kind == "compressed-tensors") or stored == [kind]:
        return config
    if stored or kind == "compressed-tensors":
        raise ValueError(
            f"quantization={kind!r} does not describe this checkpoint, which is "
            f"{' and '.join(stored) or 'unquantised'}. Leave quantization unset."
        )
    return config.quantized(kind)


def _as_stored(parts: dict[str, Any]) -> dict[str, Any]:
    """A copy of a fingerprint's parts, as a bundle holds them."""
    return json.loads(json.dumps(parts))


class Core:
    def __init__(self, model: str | os.PathLike, options: EngineOptions) -> None:
        """Checks and plans. `load` does the slow part."""
        self.options, self.stats = options, Stats()
        self._checkpoint = checkpoint = open_checkpoint(model, options.revision)
        self.config = config = _quantized(checkpoint.config, options.quantization)
        self.sampling_defaults = (
            sampling_defaults(checkpoint.generation_config) if options.generation_config == "auto" else {}
        )
        spec, self._dummy = options.speculative_config, options.load_format == "dummy"
        self._draft = open_drafter(spec, checkpoint, dummy=self._dummy) if spec else None
        self.runner, self.layout, mesh, self.speculation = assemble(
            options, config, checkpoint.stored_dtype, self._draft, self.stats
        )
        self.spans_hosts, build = mesh.is_multi_process, self.runner.model.build
        self._dtype = build.dtype

        tokenizer = _load_tokenizer(model, options)
        eos_ids = {*checkpoint.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
        eos = frozenset(token for token in eos_ids if token is not None and 0 <= token < config.vocab_size)
        self.intake = Intake(self.layout, config.vocab_size, eos, tokenizer)
        self.restart(self.layout.limits)
        self._parts = fingerprint_parts(
            weights="",  # empty while they are incomplete
            config=config,
            tokenizer=tokenizer.digest if tokenizer else None,
            generation={"defaults": self.sampling_defaults, "eos": sorted(eos)},
            dtype=build.dtype.name,
            backend=build.backend.name,
            device=mesh.local_devices[0],
            logprobs_mode=options.logprobs_mode,
        )
        self._submitted = 0
        self._exports: set[Export] = set()  # submitted, and not yet read or aborted

    @property
    def fingerprint_parts(self) -> dict[str, Any]:
        """A user may assign a chat template at any time. Any thread may read this and `fingerprint`."""
        tokenizer = self.intake.tokenizer
        return self._parts | {"tokenizer": tokenizer.digest if tokenizer else None}

    @property
    def fingerprint(self) -> str:
        """Empty while the weights are incomplete."""
        parts = self.fingerprint_parts
        return fingerprint_of(parts) if parts["weights"] else ""

    def restart(self, limits: Limits) -> None:
        """A new scheduler, with nothing cached. Its limits may be tighter than the layout's."""
        self.engine = Engine(self.runner, limits, self.stats, self.speculation)

    def default_sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(**self.sampling_defaults)
        except ValueError as error:
            raise ValueError(f"In generation_config.json, {error} Pass SamplingParams of your own.") from None

    def load(self) -> Iterator[None]:
        """Yields after each tensor."""
        with _refusing_when_full("The model"):
            yield from self.runner.model.load(None if self._dummy else self._checkpoint.tensors())
            if self._draft and self.runner.drafter:
                try:
                    yield from self.runner.drafter.load(None if self._dummy else self._draft.tensors())
                except ValueError as error:
                    raise ValueError(f"For the drafter in speculative_config: {error}") from None
        self._renew_fingerprint()
        self.wake_up()

    def _renew_fingerprint(self) -> None:
        self._parts["weights"] = self.runner.weights.digest
        if self.spans_hosts:
            digests = [weights.digest for weights in self.runner.all_weights]  # a drafter's too
            settings = self.fingerprint, digests, self.layout, self.options.speculative_config
            check_same("weights, options or software", repr(settings).encode())

    def check_ready(self) -> None:
        if not self.runner.caches:
            raise ValueError("This LLM is asleep. Call wake_up() first.")
        if not self._parts["weights"]:
            raise ValueError("The last update_weights failed half way. Call it again with a whole source.")

    def submit(self, jobs: Sequence[Job]) -> None:
        self.check_ready()
        if self.spans_hosts:
            asked = [(s.token_ids, s.max_length, s.params, s.cache_salt) for job in jobs for s in job.samples]
            check_same("requests or seeds", repr((asked, self.options.seed, self._submitted)).encode())
        parts = self.fingerprint_parts
        fingerprint = fingerprint_of(parts)
        for job in jobs:
            job.number, job.fingerprint = self._submitted, fingerprint
            self._submitted += 1
            seed = job.samples[0].params.seed
            seed = derive_seed(self.options.seed, job.number) if seed is None else seed
            for index, sample in enumerate(job.samples):
                sample.seed = seed + index
            self.engine.add(sample for sample in job.samples if not sample.done)
            if isinstance(job, Export):
                job.fingerprint_parts = _as_stored(parts)
                self._exports.add(job)

    def abort(self, jobs: Sequence[Job]) -> None:
        self.engine.abort(sample for job in jobs for sample in job.samples)
        self._exports.difference_update(jobs)

    def read_export(self, export: Export) -> bool:
        """Copies one more slice of a finished export to the host. Returns whether more is left."""
        if export in self._exports:
            with _refusing_when_full("A slice of the KV"):
                if not export.read_slice(self.runner.kv_pages(), self._dtype):
                    self.abort([export])
        return export in self._exports

    def import_kv(self, bundle: KVBundle, cache_salt: str | None) -> int:
        """The caller has verified the bundle. This is one call, so no step, sleep or update comes between."""
        self.check_ready()
        if self.spans_hosts:
            check_same("KV to import", repr((bundle.digest, cache_salt)).encode())
        check_fingerprint(bundle, self.fingerprint, _as_stored(self.fingerprint_parts))
        with _refusing_when_full("A slice of the KV"):
            return import_bundle(
                bundle, cache_salt, self.engine.scheduler, self.runner.kv_pages(), self._dtype
            )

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
        self.restart(self.layout.limits)
        self.runner.release()

    def check_weights(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        """Reads every value, and replaces none. Yields after each tensor."""
        with _refusing_when_full("A copy of the largest tensor"):
            yield from self.runner.weights.check(tensors)

    def update_weights(self, tensors: Mapping[str, Any]) -> None:
        self._drain()
        self.reset_prefix_cache()
        self._parts["weights"] = ""
        with _refusing_when_full("A copy of the largest tensor"):
            for _ in self.runner.model.load(tensors):
                pass
        self._renew_fingerprint()

    def sleep(self, release_weights: bool) -> None:
        self._drain()
        self._drop_pool()
        if release_weights:
            for weights in self.runner.all_weights:
                weights.park()

    def wake_up(self, pool: bool = True) -> None:
        with _refusing_when_full("The model"):
            for weights in self.runner.all_weights:
                weights.restore()
        if pool and not self.runner.caches:
            with _refusing_when_full("The KV pool"):
                self.runner.allocate()
