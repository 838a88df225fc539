"""A sample's text with the markers that are special tokens, which its detokeniser has skipped."""

from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text._pieces import TextStream
from jaxinfer.text.tokenizer import Tokenizer


class MarkedText:
    """Decodes the tokens again to find their places. The text that it is given decides where a stop cuts."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], params: SamplingParams, markers: Sequence[str]
    ) -> None:
        pieces, skips = tokenizer.pieces, params.skip_special_tokens
        markers = [marker[: marker.find(">") + 1] or marker for marker in markers]  # less a word after a tag
        ids = {pieces.backend.token_to_id(marker): marker for marker in markers}
        self._skipped = {token: marker for token, marker in ids.items() if skips and token in pieces.special}
        self._stream = TextStream(pieces, prompt_ids, skips)
        self._waiting: deque[tuple[int, str]] = deque()  # each marker, after so many of the given characters
        self._decoded = self._given = 0  # the text lags behind its tokens where a stop string may begin
        self._starts = [0]  # of each token, with the markers
        self.length = 0

    def add(self, text: str, token_ids: Sequence[int]) -> str:
        for token in token_ids:
            self._decoded += (size := len(self._stream.step(token)))
            if marker := self._skipped.get(token, ""):
                self._waiting.append((self._decoded, marker))
            self._starts.append(self._starts[-1] + size + len(marker))
        parts, start = [], 0
        while self._waiting and (place := self._waiting[0][0] - self._given) <= len(text):
            parts += [text[start:place], self._waiting.popleft()[1]]
            start = place
        self._given += len(text)
        self.length += len(marked := "".join(parts) + text[start:])
        return marked

    def tokens_before(self, place: int) -> int:
        return bisect_left(self._starts, place, hi=len(self._starts) - 1)
