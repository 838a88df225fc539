"""Watching a drafter: its logits, round by round, and the drafts that they must have given."""

from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from jaxinfer.runtime.sampling.draw import gumbel_noise
from tests.contract.speculation.heads import VOCAB
from tests.support.helpers import generate


class Round(NamedTuple):
    position: int  # of the first draft
    logits: list[np.ndarray]


@contextmanager
def watching(llm):
    """Collects each pass of the drafter: its index, and its rows' seats, predicted positions and logits."""
    passes, drafter = [], llm._instance.runner.drafter
    draw_drafts = drafter._draw_drafts

    def watched(workspace, step, logits_of):
        def recorded(index, seats):
            logits, targets = logits_of(index, seats)
            passes.append((index, *map(np.array, (*targets, logits))))
            return logits, targets

        draw_drafts(workspace, step, recorded)

    with patch.object(drafter, "_draw_drafts", watched):
        yield passes


def observed(llm, prompts, sampling):
    """The outputs, and each one's rounds. The engine must be fresh, so that request i has seat i."""
    with watching(llm) as passes:
        outputs = generate(llm, prompts, sampling)
    rounds = defaultdict(list)
    for index, *columns in passes:
        for seat, position, logits in zip(*columns, strict=True):
            # A step launched before the end was known may draft past it.
            if seat < 0 or position >= len(tokens_of(outputs[seat])):
                continue
            if index == 0:
                rounds[seat].append(Round(int(position), []))
            assert position == rounds[seat][-1].position + index
            rounds[seat][-1].logits.append(logits)
    return outputs, [rounds[seat] for seat in range(len(prompts))]


def tokens_of(output):
    return output.prompt_token_ids + output.outputs[0].token_ids


def drafts_of(round, sampling):
    """What drawing with the target's noise and temperature gives."""
    scores = np.stack(round.logits)
    if sampling.temperature:
        positions = round.position + np.arange(16, dtype=np.int32)[:, None]
        noise = gumbel_noise(np.int32([[sampling.seed]]), np.int32([[0]]), positions, VOCAB)
        scores = scores / sampling.temperature + np.asarray(noise)[: len(scores)]
    return scores.argmax(1).tolist()


def count_accepted(drafts, round, tokens):
    right = [draft == token for draft, token in zip(drafts, tokens[round.position :], strict=False)]
    return [*right, False].index(False)
