"""Sequences as the arrays that a policy takes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.runtime.sampling.sampler import Stage
from jaxinfer.runtime.step_rows import Targets
from pallas_kernels.page_tree import PageTree


class Inputs(NamedTuple):
    """The rows that go through the layers. Padding is tokens like any others, so nothing holds NaN."""

    tokens: Any
    rope: Any
    tree: PageTree


class Scored(NamedTuple):
    """A row for each token of a continuation. Padding repeats the last, with no grammar."""

    source: Any  # the row of the inputs that predicts it
    token: Any
    targets: Targets
    allowed: Any  # the grammars' masks, or None if there is no grammar


class Tables(NamedTuple):
    """A row for each sequence, as in the engine's `Seats`."""

    options: Any
    tokens: Any  # None unless some option reads them


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Every array is the parts of `shards` devices end to end, and each part stands alone."""

    mask: Any  # whether a row predicts a token of a continuation
    sequence: Any  # that continuation's place in the input
    lengths: Any  # of the continuations in this batch, then -1s
    inputs: Inputs
    scored: Scored
    tables: Tables
    stages: Stage = field(metadata={"static": True})
    shards: int = field(metadata={"static": True})

    def unpack(self, values: Any) -> list[list[Any]]:
        """From a value for each row to a list for each continuation in this batch, in the input's order."""
        values, mask, lengths = np.asarray(values), np.asarray(self.mask), np.asarray(self.lengths)
        if values.shape[:1] != mask.shape:
            raise ValueError(f"This batch has {len(mask)} rows, but the values' shape is {values.shape}.")
        return [part.tolist() for part in np.split(values[mask], lengths[lengths >= 0].cumsum())[:-1]]
