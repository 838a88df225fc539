"""The text of one sample as it grows, cut at its first stop string."""

from collections import deque
from collections.abc import Sequence

from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text._pieces import TextStream
from jaxinfer.text.tokenizer import Tokenizer


class Detokenizer:
    """A character joins the text once its last byte has come, even if its first is in the prompt.

    A stop string matches the text. It also matches across skipped special tokens that it spells in full.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], params: SamplingParams) -> None:
        self._params = params
        self._stream = TextStream(tokenizer.pieces, prompt_ids, params.skip_special_tokens)
        spaced = params.skip_special_tokens or params.spaces_between_special_tokens
        self._unspaced_tokens = {} if spaced else tokenizer.pieces.added
        self._previous_id: int | None = None
        self._num_tokens = 0
        # The text that no stop string can cut. It only grows, so another thread may read it.
        self.stable_parts: list[str] = []
        self._stops_by_last_char: dict[str, list[str]] = {}
        for stop in params.stop:
            self._stops_by_last_char.setdefault(stop[-1], []).append(stop)
        # The end of the text, as far back as a stop string that is still unfinished can begin.
        self._tail = ""
        self._max_tail = max(map(len, params.stop), default=1) - 1
        self._skipped = tokenizer.pieces.special if params.skip_special_tokens else frozenset()
        self._spellings = tokenizer.pieces.added
        # The latest skipped tokens, each after this many of the text's characters.
        self._hidden: deque[tuple[int, str]] = deque(maxlen=self._max_tail + 1)
        self._length = 0

    @property
    def held_text(self) -> str:
        """The rest of the text, which may yet turn out to begin a stop string."""
        return "" if self._params.include_stop_str_in_output else self._tail

    def add(self, token_id: int) -> str | None:
        """Append a token's text, and return the stop string that it completed, if any."""
        new_text = self._stream.step(token_id)
        if token_id in self._unspaced_tokens and self._previous_id in self._unspaced_tokens:
            new_text = self._unspaced_tokens[token_id]
        self._previous_id = token_id
        self._num_tokens += 1
        if not self._stops_by_last_char:
            self.stable_parts.append(new_text)
            return None
        if skipped := token_id in self._skipped:
            self._hidden.append((self._length, self._spellings[token_id]))
        return self._cut_at_stop(new_text, skipped)

    def _cut_at_stop(self, new_text: str, skipped: bool) -> str | None:
        window, start = self._tail + new_text, len(self._tail) - len(self.held_text)
        self._length += len(new_text)
        if self._num_tokens > self._params.min_tokens:
            # The match that ends first wins, and of those that end together, the one listed first.
            ends = (
                [(len(window), self._hidden[-1][1][-1])]
                if skipped
                else enumerate(new_text, len(self._tail) + 1)
            )
            for end, char in ends:
                for stop in self._stops_by_last_char.get(char, ()):
                    plain = not skipped and window.endswith(stop, 0, end)
                    begin = end - len(stop) if plain else self._match_with_hidden(stop, window, end)
                    if begin is not None:
                        kept = end if self._params.include_stop_str_in_output else begin
                        self.stable_parts.append(window[start:kept])
                        self._tail = ""
                        return stop
        self._tail = window[-self._max_tail :] if self._max_tail else ""
        self.stable_parts.append(window[start : len(window) - len(self.held_text)])
        return None

    def _match_with_hidden(self, stop: str, window: str, end: int) -> int | None:
        """Where in the window a match begins that ends at `end`, and takes in skipped tokens."""
        for length, spelling in reversed(self._hidden):
            place = len(window) - (self._length - length)
            if place < 0 or not stop.endswith(piece := spelling + window[place:end]):
                break
            stop, end = stop[: -len(piece)], place
            if window.endswith(stop, 0, end):
                return end - len(stop)
        return None
