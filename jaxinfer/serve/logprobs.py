"""Logprobs in the three shapes that replies give them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.outputs import Logprob
from jaxinfer.text.tokenizer import Tokenizer

Position = dict[int, Logprob]  # the actual token first, and then the likeliest

_FLOOR = -9999.0


def _value(entry: Logprob) -> float | None:
    """JSON has no infinity and no NaN. The floor would make a failure pass for an unlikely token."""
    if math.isnan(entry.logprob):
        return None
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
        self, token_ids: Sequence[int], positions: Sequence[Position | None], offsets: list[int]
    ) -> dict[str, list]:
        names, values, likeliest = [], [], []
        for token, position in zip(token_ids, positions, strict=True):
            if position is None:  # nothing predicts a prompt's first token
                text = self.tokenizer.token_text(token, []) if self.tokenizer else None
                value, best = None, None
            else:
                text = position[token].decoded_token
                value, best = _value(position[token]), self._by_text(token, position)
            names.append(self._name(token, text))
            values.append(value)
            likeliest.append(best)
        return {"tokens": names, "token_logprobs": values, "text_offset": offsets, "top_logprobs": likeliest}

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[Position]) -> dict[str, list]:
        return {
            "content": [
                self._described(token, position[token])
                | {"top_logprobs": [self._described(*item) for item in self._likeliest(position)]}
                for token, position in zip(token_ids, positions, strict=True)
            ]
        }

    def _likeliest(self, position: Position) -> list[tuple[int, Logprob]]:
        return sorted(position.items(), key=lambda item: item[1].rank or 0)[: self.top]

    def _name(self, token: int, text: str | None) -> str:
        return f"token_id:{token}" if self.as_token_ids or text is None else text

    def _by_text(self, actual: int, position: Position) -> dict[str, float]:
        """Of two tokens with one text, the likelier stays: lm-eval looks for the largest value here."""
        best: dict[str, float] = {}
        for token, entry in position.items():
            if (token == actual or (entry.rank or 0) <= self.top) and (value := _value(entry)) is not None:
                name = self._name(token, entry.decoded_token)
                best[name] = max(value, best.get(name, _FLOOR))
        return best

    def _described(self, token: int, entry: Logprob) -> dict[str, Any]:
        spelling = list(self.tokenizer.token_bytes(token)) if self.tokenizer else None
        return {"token": self._name(token, entry.decoded_token), "logprob": _value(entry), "bytes": spelling}
