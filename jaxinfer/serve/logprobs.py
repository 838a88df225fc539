"""Logprobs in the three shapes that replies give them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from jaxinfer.outputs import Logprob
from jaxinfer.text.tokenizer import Tokenizer

Position = dict[int, Logprob]  # the actual token first, and then the likeliest

_FLOOR = -9999.0


def _value(entry: Logprob) -> float:
    """JSON has no infinity."""
    return min(entry.logprob, sys.float_info.max) if entry.logprob > _FLOOR else _FLOOR


def by_token_id(positions: Sequence[Position | None] | None) -> list[dict[int, Any] | None] | None:
    """The shape of vLLM's `prompt_logprobs`."""
    if positions is None:
        return None
    return [
        position and {token: vars(entry) | {"logprob": _value(entry)} for token, entry in position.items()}
        for position in positions
    ]


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: Tokenizer | None
    as_token_ids: bool
    top: int

    def for_completion(
        self, token_ids: Sequence[int], positions: Sequence[Position | None], offset: int
    ) -> tuple[dict[str, list], int]:
        """Also returns the offset of the next token."""
        columns: dict[str, list] = {"tokens": [], "token_logprobs": [], "text_offset": [], "top_logprobs": []}
        for token, position in zip(token_ids, positions, strict=True):
            if position is None:  # nothing predicts a prompt's first token
                text = self.tokenizer.token_text(token, []) if self.tokenizer else None
                value, best = None, None
            else:
                text = position[token].decoded_token
                value, best = _value(position[token]), self._by_text(token, position)
            for column, item in zip(
                columns.values(), (self._name(token, text), value, offset, best), strict=True
            ):
                column.append(item)
            offset += len(text or "")
        return columns, offset

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[Position]) -> dict[str, list]:
        return {
            "content": [
                self._described(token, position[token])
                | {"top_logprobs": [self._described(*item) for item in islice(position.items(), self.top)]}
                for token, position in zip(token_ids, positions, strict=True)
            ]
        }

    def _name(self, token: int, text: str | None) -> str:
        return f"token_id:{token}" if self.as_token_ids or text is None else text

    def _by_text(self, actual: int, position: Position) -> dict[str, float]:
        """Of two tokens with one text, the likelier stays: lm-eval looks for the largest value here."""
        best: dict[str, float] = {}
        for token, entry in position.items():
            if token == actual or (entry.rank or 0) <= self.top:
                name = self._name(token, entry.decoded_token)
                best[name] = max(_value(entry), best.get(name, _FLOOR))
        return best

    def _described(self, token: int, entry: Logprob) -> dict[str, Any]:
        spelling = list(self.tokenizer.token_bytes(token)) if self.tokenizer else None
        return {"token": self._name(token, entry.decoded_token), "logprob": _value(entry), "bytes": spelling}
