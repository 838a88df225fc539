"""Drafts what followed the last time that the request's latest tokens occurred in it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer.engine.scheduler import Step
from jaxinfer.runtime.compile.programs import Programs
from jaxinfer.runtime.drafting.base import NO_DRAFT, Drafter
from jaxinfer.runtime.layout import Layout, smallest_fit
from jaxinfer.runtime.sampling.sampler import Sampler
from jaxinfer.runtime.step_rows import StepRows, pack_batch
from jaxinfer.runtime.workspace import Workspace


def look_up(
    tokens: jax.Array, computed: jax.Array, batch: jax.Array, *, shortest: int, longest: int, drafts: int
) -> jax.Array:
    """The longest match wins, and then the latest. A continuation that reaches the end starts over."""
    step = StepRows(batch, computed, len(batch) // 4, decode_only=True)
    own, last, length = tokens[step.seat], step.position[:, None], tokens.shape[1]
    end = jnp.arange(length)
    earlier = jnp.pad(own, [(0, 0), (longest, 0)], constant_values=-2)
    matching, size = end < last, jnp.zeros(own.shape, jnp.int32)
    for back in range(longest):
        shifted = lax.slice_in_dim(earlier, longest - back, longest - back + length, axis=1)
        matching &= shifted == jnp.take_along_axis(shifted, last, 1)
        size += matching
    best = jnp.where(size >= shortest, size * length + end, -1).max(1, keepdims=True)
    match, ahead = best % length, jnp.arange(drafts)
    guess = jnp.take_along_axis(own, match + 1 + ahead % jnp.maximum(last - match, 1), 1, mode="clip")
    seat = jnp.where(step.real, step.seat, len(tokens))[:, None]
    return tokens.at[seat, last + 1 + ahead].set(jnp.where(best < 0, NO_DRAFT, guess), mode="drop")


class Ngram(Drafter):
    def __init__(
        self, programs: Programs, sampler: Sampler, layout: Layout, shortest: int, longest: int, drafts: int
    ) -> None:
        super().__init__(programs, sampler, layout)
        self._constants: dict[str, Any] = {"shortest": shortest, "longest": longest, "drafts": drafts}

    def propose(self, workspace: Workspace, step: Step) -> None:
        if seats := [request.progress.seat for request, _ in step.drafts]:
            self._look_up(workspace, seats, smallest_fit(self._layout.draft_buckets, len(seats)))

    def rehearsals(self) -> list[Callable[[Workspace], object]]:
        return [partial(self._look_up, seats=[], size=size) for size in self._layout.draft_buckets]

    def _look_up(self, workspace: Workspace, seats: list[int | None], size: int) -> None:
        batch = pack_batch([(seat, row, 1, 0) for row, seat in enumerate(seats)], len(seats), size)
        program = ("ngram", size, *self._constants.values()), partial(look_up, **self._constants)
        args = workspace.seats.tokens, workspace.seats.computed, self._programs.upload(batch)
        workspace.seats = workspace.seats._replace(tokens=workspace.run(*program, *args, donate=(0,)))
