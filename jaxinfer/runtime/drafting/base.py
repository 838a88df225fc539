"""What every drafter offers, and the check of its drafts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxinfer.engine.engine import Purpose
from jaxinfer.engine.scheduler import Step
from jaxinfer.runtime.compile.programs import Programs
from jaxinfer.runtime.decoder import LayerOutputs
from jaxinfer.runtime.layout import Layout
from jaxinfer.runtime.sampling.sampler import Sampler
from jaxinfer.runtime.step_rows import StepRows, Targets
from jaxinfer.runtime.weights import Weights
from jaxinfer.runtime.workspace import Workspace
from pallas_kernels.spans import running_total

NO_DRAFT = -1  # a token that no draw equals
Logits = tuple[jax.Array, Targets]  # with the token that each row predicts


class Drafter(ABC):
    taps: tuple[int, ...] = ()  # the model's layers whose input it needs
    reads_final_states = False  # whether it needs the last layer's output for rows that draw no token too
    weights: Weights | None = None

    def __init__(self, programs: Programs, sampler: Sampler, layout: Layout) -> None:
        self._programs, self._sampler, self._layout = programs, sampler, layout

    def load(self, tensors: Mapping[str, Any] | None) -> Iterator[None]:
        """None gives dummy weights."""
        return self.weights.load(tensors) if self.weights else iter(())

    def allocate(self) -> Any:
        return None

    @abstractmethod
    def propose(self, workspace: Workspace, step: Step) -> None:
        """Before the model runs, writes the drafts that the step asks for."""

    def absorb(  # noqa: B027
        self, workspace: Workspace, batch: jax.Array, outputs: LayerOutputs, decode_only: bool
    ) -> None:
        """After every pass of the model, once the seats' lengths are settled."""

    @abstractmethod
    def rehearsals(self) -> list[Callable[[Workspace], object]]:
        """Calls on padding alone that, together, run every program of `propose`."""

    def _draw_drafts(
        self, workspace: Workspace, step: Step, logits_of: Callable[[int, list[int]], Logits]
    ) -> None:
        """One pass for each draft, over the seats that want it. The model's own sampler and noise draw it."""
        requests = {request for request, _ in step.drafts}
        needs = replace(self._sampler.needs(Purpose.DRAW, requests), top=None)
        for index in range(step.drafts[0][1]):
            wanted = (request.progress.seat for request, count in step.drafts if count > index)
            seats = [seat for seat in wanted if seat is not None]
            logits, targets = logits_of(index, seats)
            workspace.seats = self._sampler.sample(workspace.run, logits, workspace.seats, targets, needs)[0]


def fed_tokens(computed: jax.Array, tokens: jax.Array, batch: jax.Array, *, rows: int) -> jax.Array:
    """Each row's token, drafts among them. The pass gives them too, but too late to make masks from."""
    step = StepRows(batch, computed, rows, decode_only=True)
    return tokens[step.seat, step.position]


def accept(
    computed: jax.Array, tokens: jax.Array, batch: jax.Array, targets: Targets, fed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A row counts if its token, and each draft before it, is what the model has now drawn for that place.

    Returns the seats' lengths without the other rows and, for each row, whether it counts and had a draft.
    """
    step = StepRows(batch, computed, len(fed), decode_only=True)
    wrong = (step.ahead > 0) & (fed != tokens[targets.seat, targets.position - 1])
    wrong_so_far = running_total(wrong.astype(jnp.int32))
    kept = wrong_so_far == wrong_so_far[jnp.arange(len(fed)) - step.ahead]
    return computed.at[step.seat, 0].add(jnp.where(kept, 0, -1)), jnp.stack([kept, fed != NO_DRAFT])
