"""Drafts with a smaller decoder, whose KV lives in pages that go with the model's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from jaxinfer.engine.scheduler import Step
from jaxinfer.runtime.decoder import Decoder, Memory
from jaxinfer.runtime.drafting.base import Drafter
from jaxinfer.runtime.frame import Frame
from jaxinfer.runtime.layout import Bucket, Layout, smallest_fit
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.sampler import Sampler
from jaxinfer.runtime.step_rows import Targets, pack_batch


class DraftModel(Drafter):
    def __init__(
        self, programs: Programs, sampler: Sampler, layout: Layout, decoder: Decoder, vocab_size: int
    ) -> None:
        """`vocab_size` is the model's, whose padding may differ from this decoder's."""
        super().__init__(programs, sampler, layout)
        self._decoder, self._vocab_size, self.weights = decoder, vocab_size, decoder.weights

    def load(self, tensors: Mapping[str, Any] | None) -> Iterator[None]:
        return self._decoder.load(tensors)

    def allocate(self) -> Memory:
        return self._decoder.allocate()

    def propose(self, frame: Frame, step: Step) -> None:
        if step.catch_up:
            _, row, count, _ = step.catch_up[-1]
            self._run(frame, step.catch_up, self._layout.bucket_for(row + count, decode_only=False))
        if step.drafts:
            self._draw_drafts(frame, step, partial(self._logits, frame))

    def rehearsals(self) -> list[Callable[[Frame], object]]:
        calls: list[Callable[[Frame], object]] = []
        calls += [partial(self._run, spans=[], bucket=bucket) for bucket in self._layout.buckets]
        return calls + [partial(self._head, rows=0, size=size) for size in self._layout.draft_buckets]

    def _logits(self, frame: Frame, index: int, seats: list[int]) -> tuple[jax.Array, Targets]:
        # If all the last drafts were accepted, the last of them has not been through this decoder yet.
        places = [(seat, shift) for shift in ([index] if index else [0, -1]) for seat in seats]
        spans = [(seat, row, 1, shift) for row, (seat, shift) in enumerate(places)]
        self._run(frame, spans, self._layout.bucket_for(len(spans), decode_only=True))
        return self._head(frame, len(seats), smallest_fit(self._layout.draft_buckets, len(seats)))

    def _run(self, frame: Frame, spans: Sequence[tuple[int | None, int, int, int]], bucket: Bucket) -> None:
        batch = pack_batch(spans, len(spans) * bucket.decode_only, self._layout.span_capacity(bucket))
        args = frame.draft_memory, frame.seats, self._programs.upload(batch), bucket
        frame.seats = self._decoder.run(frame.run, *args, advance=False, read=[]).seats

    def _head(self, frame: Frame, rows: int, size: int) -> tuple[jax.Array, Targets]:
        return self._decoder.logits(frame.run, frame.draft_memory, list(range(rows)), size, self._vocab_size)
