"""From scoring requests to batches, on the host: which sequences go together, and in which rows."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

import jax
import numpy as np

from jaxinfer.engine.masks import fill_for_scores
from jaxinfer.engine.request import Request
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.layers import padded
from jaxinfer.models.rope import rope_tables
from jaxinfer.runtime.sampling.sampler import Stage
from jaxinfer.runtime.seats import Option, option_columns, options_width
from jaxinfer.runtime.step_rows import Targets
from jaxinfer.text.guide import Guide
from jaxinfer.text.vocabulary import open_masks
from jaxinfer.training.batch import Batch, Inputs, Scored, Tables
from pallas_kernels.page_tree import PageTree

LEAST_ROWS = 256
_rope_tables = lru_cache(4)(rope_tables)


def _sizes() -> Iterator[int]:
    """Each size is a compilation, so there are only two to an octave."""
    return (LEAST_ROWS // 2 * step << octave for octave in itertools.count() for step in (2, 3))


def _fed(request: Request) -> int:
    """How many of its tokens go through the layers. The last one predicts nothing."""
    return len(request.token_ids) - 1 if request.asked.room else 0


class Share:
    """The sequences that one device takes at a time. A page is held once for all that reach it alike."""

    def __init__(self, rows: int, page_size: int, first_place: int) -> None:
        self.rows, self.page_size, self.first_place = rows, page_size, first_place
        self.requests: list[Request] = []
        self.paths: list[list[int]] = []  # each sequence's pages, by number
        self.pages: dict[tuple[int, bytes], int] = {}  # numbers, by the page before and the page's tokens
        self._scored = 0

    def add(self, request: Request) -> bool:
        """Says whether it fitted. If not, nothing has changed."""
        tokens = np.frombuffer(request.token_ids, np.int32)[: _fed(request)]
        new: dict[tuple[int, bytes], int] = {}
        path = [-1]
        for page in np.pad(tokens, (0, -len(tokens) % self.page_size)).reshape(-1, self.page_size):
            key = path[-1], page.tobytes()
            path.append(
                self.pages[key] if key in self.pages else new.setdefault(key, len(self.pages) + len(new))
            )
        pages = max(len(self.pages) + len(new), len(self.requests) + 1)  # a page brings a row of the tables
        if max(pages * self.page_size, self._scored + request.asked.room) > self.rows:
            return False
        self.pages |= new
        self.paths.append(path[1:])
        self.requests.append(request)
        self._scored += request.asked.room
        return True

    def lay_out(self) -> tuple[np.ndarray, PageTree, list[np.ndarray]]:
        """The tokens of each page, the tree, and each sequence's pages. A spare page is a tree of its own."""
        count = self.rows // self.page_size
        depth_first = dict.fromkeys(itertools.chain.from_iterable(sorted(self.paths)))
        place = np.argsort(list(depth_first))
        tokens = np.zeros((count, self.page_size), np.int32)
        for (_, page), number in self.pages.items():
            tokens[place[number]] = np.frombuffer(page, np.int32)
        depth, end = np.zeros(count, np.int32), np.arange(1, count + 1, dtype=np.int32)
        paths = [place[path] for path in self.paths]
        for path in paths:
            depth[path] = np.arange(len(path))
            end[path] = np.maximum(end[path], path[-1:] + 1)
        return tokens, PageTree(depth, end), paths  # type: ignore[arg-type]


class Packer:
    def __init__(self, config: ModelConfig, dtype: np.dtype, page_size: int) -> None:
        self._config, self._dtype, self._page_size = config, dtype, page_size

    def batches(
        self, requests: Sequence[Request], stages: Stage, shards: int, max_tokens: int | None
    ) -> list[Batch]:
        """At least one, all of one shape, with the sequences in their order."""
        longest = max(map(_fed, requests), default=0)
        if max_tokens and longest > max_tokens:
            raise ValueError(
                f"Request {[*map(_fed, requests)].index(longest)} needs {longest} rows, more than "
                f"max_tokens={max_tokens}. Raise max_tokens, as a sequence is never cut."
            )
        most_rows = max_tokens and padded(max_tokens, 2 * self._page_size)  # kernels take pages in pairs
        for size in (size for size in _sizes() if size >= longest):
            rows = min(size, most_rows or size)
            shares = list(
                itertools.islice(self._deal(requests, rows), None if rows == most_rows else shards + 1)
            )
            if len(shares) <= shards or rows == most_rows:
                break
        shares += [Share(rows, self._page_size, 0)] * (-len(shares) % shards)
        length = max(LEAST_ROWS, 1 << longest.bit_length())
        parts = [self._part(share, stages, shards, length) for share in shares]
        return [
            jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts[start : start + shards])
            for start in range(0, len(parts), shards)
        ]

    def _deal(self, requests: Sequence[Request], rows: int) -> Iterator[Share]:
        share = Share(rows, self._page_size, 0)
        for place, request in enumerate(requests):
            while not share.add(request):
                yield share
                share = Share(rows, self._page_size, place)
        yield share

    def _part(self, share: Share, stages: Stage, shards: int, length: int) -> Batch:
        """No sequence is longer than `length`."""
        tokens, tree, paths = share.lay_out()
        page_size, config = self._page_size, self._config
        rope = _rope_tables(config.rotations, length, self._dtype)
        rope = rope.reshape(-1, page_size, rope.shape[1])[tree.depth].reshape(share.rows, -1)

        masks = self._masks(share) if Stage.MASK in stages else None
        columns, lengths, count = np.zeros((4, share.rows), np.int32), np.full(len(tokens), -1, np.int32), 0
        for seat, (request, path) in enumerate(zip(share.requests, paths, strict=True)):
            position = np.arange(request.asked.prompt_length, len(request.token_ids))
            page, offset = np.divmod(position - 1, page_size)
            ids = np.frombuffer(request.token_ids, np.int32)[position]
            own = np.broadcast_arrays(path[page] * page_size + offset, ids, seat, position)
            columns[:, count : count + len(position)], lengths[seat] = own, len(position)
            count += len(position)
        columns[:, count:] = columns[:, count - 1, None]
        source, token, *targets = columns
        return Batch(
            np.arange(share.rows) < count,
            share.first_place + targets[0],
            lengths,
            Inputs(tokens.ravel(), rope, tree),
            Scored(source, token, Targets._make(targets), masks),
            self._tables(share.requests, stages, len(tokens), length),
            stages,
            shards,
        )

    def _masks(self, share: Share) -> np.ndarray:
        masks = open_masks(share.rows, self._config.vocab_size)
        for request in share.requests:
            request.guide = Guide(request.asked.grammar) if request.asked.grammar else None
        fill_for_scores(masks, [request for request in share.requests for _ in range(request.asked.room)])
        return masks

    def _tables(self, requests: Sequence[Request], stages: Stage, seats: int, length: int) -> Tables:
        vocab_size = self._config.vocab_size
        width = options_width(vocab_size) if Stage.CONSTRAIN in stages else Option.BIAS_IDS
        options = np.zeros((seats, width), np.int32)
        history = np.zeros((seats, length), np.int32) if stages & (Stage.CONSTRAIN | Stage.PENALISE) else None
        for seat, request in enumerate(requests):
            for column, values in option_columns(request, vocab_size).items():
                if column < width:
                    options[seat, column : column + len(values)] = values
            if history is not None:
                history[seat, : len(request.token_ids)] = request.token_ids[:length]
        # Greedy rows are not scaled, as at 1. But 0 would put NaN in the gradient of the branch not taken.
        temperatures = options[:, Option.TEMPERATURE].view(np.float32)
        temperatures[temperatures == 0] = 1
        return Tables(options, history)
