"""The masks for the rows that a step reads. A request's rows lie side by side, and others' stay open."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from jaxinfer.engine.request import Request
from jaxinfer.text.guide import Guide, Walk, fill_masks


def fill_for_draws(masks: np.ndarray, requests: list[Request], fed: Sequence[int]) -> None:
    """Every token before this step must have been recorded. With drafts, `fed` has each row's token.

    A draft that its mask forbids cannot be drawn, so it is rejected like any other wrong one.
    """
    walks, forks = [], []
    for request, guide, rows in _guided(requests):
        for token in request.token_ids[request.asked.prompt_length + guide.followed :]:
            guide.follow(token)
        if len(rows) == 1:
            walks.append(Walk(guide, rows))
        else:
            forks.append((guide, fork := guide.fork()))
            walks.append(Walk(fork, rows, fed[rows.start + 1 : rows.stop]))
    fill_masks(masks, walks)
    for guide, fork in forks:
        guide.recover_from(fork)


def fill_for_scores(masks: np.ndarray, requests: list[Request]) -> None:
    walks = []
    for request, guide, rows in _guided(requests):
        start = request.asked.prompt_length + guide.followed
        walks.append(Walk(guide, rows, request.token_ids[start : start + len(rows)]))
    fill_masks(masks, walks)


def _guided(requests: list[Request]) -> Iterator[tuple[Request, Guide, range]]:
    row = 0
    for request, group in groupby(requests):
        rows = range(row, row := row + len(list(group)))
        if request.guide:
            yield request, request.guide, rows
