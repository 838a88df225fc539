"""Pads a scheduled step to its bucket and launches its programs, without waiting for any of them."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.engine.engine import Purpose, Readout
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import Step
from jaxinfer.engine.stats import Stats
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.llama import attention_heads
from jaxinfer.models.rope import rope_table
from jaxinfer.runtime.forward import Forward, States
from jaxinfer.runtime.layout import Layout, smallest_fit
from jaxinfer.runtime.logprobs import Report
from jaxinfer.runtime.programs import Programs, Run
from jaxinfer.runtime.sampler import Needs, Sampler
from jaxinfer.runtime.seats import WRITE_BUCKETS, Seats, cells_for, table_widths, write_cells
from jaxinfer.runtime.weights import Weights
from pallas_kernels.backend import Backend

FEW_DISPATCHES = 10


class Runner:
    def __init__(
        self,
        config: ModelConfig,
        dtype: np.dtype,
        backend: Backend,
        layout: Layout,
        device: jax.Device,
        logprobs_mode: str,
        stats: Stats,
    ) -> None:
        self._config, self._dtype, self._backend = config, dtype, backend
        self._layout, self._stats = layout, stats
        page_size = layout.limits.page_size
        self._programs = Programs(device, repr((config, dtype, backend)), stats)
        self._run: Run = self._programs.run
        self._forward = Forward(config, dtype, backend, page_size, layout.table_length)
        self._sampler = Sampler(layout, config.vocab_size, logprobs_mode, device.platform == "cpu")
        self._table_widths = table_widths(layout, config.vocab_size)
        self.weights = Weights(self._programs, dtype, backend, self._forward.parts.shapes())
        self.caches: list[jax.Array] = []

    def allocate(self) -> None:
        """Make the KV pool and the other buffers, all empty."""
        config, limits, bits = self._config, self._layout.limits, np.dtype(f"u{self._dtype.itemsize}")

        def zeros(shape: tuple[int, ...], dtype: np.dtype | type = np.int32) -> jax.Array:
            return self._run(("zeros", shape, np.dtype(dtype).name), partial(jnp.zeros, shape, dtype))

        rows = max(self._layout.prefill_buckets[-1], self._layout.decode_buckets[-1], 1024)
        self._states = States(zeros((rows, config.hidden_size), bits), zeros((rows,)), zeros((rows,)))
        self._seats = Seats(*(zeros((self._layout.table_rows, width)) for width in self._table_widths))
        rope = rope_table(config, self._layout.table_length, self._dtype)
        self._rope = jax.device_put(rope.view(bits), self._programs.device)
        cache = self._backend.cache_type(limits.pages, limits.page_size, attention_heads(config), self._dtype)
        self.caches = jax.block_until_ready(
            [zeros(cache.shape, cache.dtype) for _ in range(config.num_layers)]
        )

    def release(self) -> None:
        self.caches = []
        for name in ("_states", "_seats", "_rope"):
            vars(self).pop(name, None)

    def launch(self, step: Step) -> list[Readout]:
        if step.admitted or step.grown:
            cells = cells_for(step, self._table_widths, self._config.vocab_size)
            for start in range(0, cells.shape[1], WRITE_BUCKETS[-1]):
                some = cells[:, start : start + WRITE_BUCKETS[-1]]
                self._write(some, smallest_fit(WRITE_BUCKETS, some.shape[1]))
        decode_only = step.decodes == len(step.chunks)
        rows = smallest_fit(
            self._layout.decode_buckets if decode_only else self._layout.prefill_buckets, step.rows
        )
        self._stats.steps_by_bucket["decode" if decode_only else "prefill", rows] += 1
        self._run_model(step, rows, decode_only)
        return [readout for purpose, wanted in rows_to_read(step) for readout in self._read(purpose, wanted)]

    def warm_up(self) -> Iterator[float]:
        """Compile every program, then run each once on padding alone. Yields the share that is done."""
        layout, empty = self._layout, Step()
        calls: list[Callable[[Runner], object]] = [
            partial(Runner._run_model, step=empty, rows=n, decode_only=True) for n in layout.decode_buckets
        ]
        calls += [
            partial(Runner._run_model, step=empty, rows=n, decode_only=False) for n in layout.prefill_buckets
        ]
        calls += [partial(Runner._write, cells=np.empty((3, 0), np.int32), size=n) for n in WRITE_BUCKETS]
        calls += [
            partial(Runner._sample, rows=[], size=n, needs=needs)
            for n, needs in self._sampler.every_program()
        ]

        rehearsal = copy.copy(self)  # takes shapes in place of results, and leaves our buffers alone
        rehearsal._run = self._programs.prepare
        for done, call in enumerate(calls):
            call(rehearsal)
            yield done / len(calls) / 2
        for _ in self._programs.finish_compiling():
            yield 0.5
        for done, call in enumerate(calls, len(calls) + 1):
            call(self)
            jax.block_until_ready(self._states)
            yield done / len(calls) / 2

    def _weights(self, names: list[str]) -> list[jax.Array]:
        return [self.weights.arrays[name] for name in names]

    def _write(self, cells: np.ndarray, size: int) -> None:
        padded = np.full((3, size), self._layout.table_rows, np.int32)  # no such seat
        padded[:, : cells.shape[1]] = cells
        self._seats = self._run(("write", size), write_cells, self._seats, padded, donate=(0,))

    def _run_model(self, step: Step, rows: int, decode_only: bool) -> None:
        forward, parts, seats, bucket = self._forward, self._forward.parts, self._seats, (rows, decode_only)
        batch = np.zeros(1 + 3 * min(rows, self._layout.table_rows), np.int32)
        batch[0] = step.decodes
        chunks = [(chunk.request.seat, chunk.row, chunk.count) for chunk in step.chunks]
        batch[1:].reshape(3, -1).T[: len(chunks)] = np.array(chunks, np.int32).reshape(-1, 3)
        computed, x, residual, context, targets = self._run(
            ("begin", *bucket, self._layout.limits.page_size),
            partial(forward.begin, rows=rows, decode_only=decode_only),
            *seats[:3],
            self._weights(parts.embedding_names),
            self._rope,
            self._programs.upload(batch),
            donate=(0,),
        )
        self._seats = seats._replace(computed=computed)

        caches, depth = [], self._layers_per_program(decode_only)
        for start in range(0, len(self.caches), depth):
            weights = [self._weights(names) for names in parts.layer_names[start : start + depth]]
            args = self.caches[start : start + depth], x, residual, weights, seats.pages, context
            updated, x, residual = self._run(("layers", *bucket), forward.layers, *args, donate=(0, 1, 2))
            caches += updated
        self.caches = caches

        norm = self._weights(parts.norm_names)
        self._states = self._run(
            ("finish", rows),
            forward.finish,
            self._states,
            x,
            residual,
            norm,
            context.live,
            targets,
            donate=(0,),
        )

    def _layers_per_program(self, decode_only: bool) -> int:
        """Fewer layers compile sooner, but cost more dispatches, which show in short steps."""
        layers, hopper = self._config.num_layers, self._backend.name == "hopper"
        dispatches = 1 if hopper and decode_only else FEW_DISPATCHES if hopper or decode_only else layers
        return min(n for n in range(1, layers + 1) if layers % n == 0 and layers // n <= dispatches)

    def _read(self, purpose: Purpose, wanted: list[tuple[int, Request]]) -> Iterator[Readout]:
        rows, requests = zip(*wanted, strict=True)
        needs = self._sampler.needs(purpose, set(requests))
        buckets = self._sampler.buckets(needs)
        for start in range(0, len(rows), buckets[-1]):
            some = slice(start, start + buckets[-1])
            results = self._sample(list(rows[some]), smallest_fit(buckets, len(rows[some])), needs)
            yield Readout(purpose, list(requests[some]), *jax.copy_to_host_async(results))

    def _sample(self, rows: list[int], size: int, needs: Needs) -> tuple[jax.Array | None, Report | None]:
        padded = self._programs.upload(np.array(rows + [-1] * (size - len(rows)), np.int32))
        head = self._weights(self._forward.parts.head_names)
        logits, targets = self._run(("head", size), self._forward.head, self._states, head, padded)
        self._seats, tokens, report = self._sampler.sample(self._run, logits, self._seats, targets, needs)
        return tokens, report


def rows_to_read(step: Step) -> list[tuple[Purpose, list[tuple[int, Request]]]]:
    """Scores come before draws, so that a request has them all by the time a token ends it."""
    rows: dict[Purpose, list] = {Purpose.SCORE_PROMPT: [], Purpose.SCORE_OUTPUT: [], Purpose.DRAW: []}
    for request, row, position, count, draws, scored in step.chunks:
        if scored:
            purpose = Purpose.SCORE_PROMPT if scored.start < request.prompt_length else Purpose.SCORE_OUTPUT
            rows[purpose] += [(row + token - 1 - position, request) for token in scored]
        if draws:
            rows[Purpose.DRAW].append((row + count - 1, request))
    return [(purpose, wanted) for purpose, wanted in rows.items() if wanted]
