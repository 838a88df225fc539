"""Where each token begins in a choice's text. Tokens' own texts do not add up to it: a BOS has none there."""

import copy
from collections.abc import Sequence

from jaxinfer.instance.jobs import Job
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.tokenizer import Tokenizer


class Offsets:
    """Detokenises a sample again, as its tokens come. No stop string cuts this text."""

    def __init__(
        self, tokenizer: Tokenizer | None, prompt_ids: Sequence[int], params: SamplingParams, start: int
    ) -> None:
        params = copy.copy(params)
        params.stop = []
        self._detokenizer = tokenizer and Detokenizer(tokenizer, prompt_ids, params)
        self._tokenizer, self._length = tokenizer, start

    def of(self, token_ids: Sequence[int]) -> list[int]:
        return [self._add(token) for token in token_ids]

    def _add(self, token: int) -> int:
        start = self._length
        if not (self._tokenizer and self._detokenizer):
            return start
        self._detokenizer.add(token)
        added, own = "".join(self._detokenizer.stable_parts), self._tokenizer.pieces.piece(token)
        self._detokenizer.stable_parts.clear()
        self._length += len(added)
        # A character that the tokens before it left broken comes out with this one.
        return self._length - len(own) if isinstance(own, str) and added.endswith(own) else start


def prompt_offsets(job: Job, add_special_tokens: bool) -> list[int]:
    """In the prompt's text if it was given as that, or else in what its ids spell."""
    text, tokenizer = job.text, job.asked.tokenizer
    if text is None or tokenizer is None:
        spelt = Offsets(tokenizer, [], SamplingParams(skip_special_tokens=False), 0)
        return spelt.of(job.prompt_ids())
    (encoding,) = tokenizer.pieces.backend.encode_batch([text], add_special_tokens=add_special_tokens)
    offsets, covered = [], 0
    for start, end in encoding.offsets:
        # An added token spans nothing. Some tokenizers leave a word's space out of its span.
        offsets.append(min(start, covered) if end else covered)
        covered = max(covered, end)
    return offsets
