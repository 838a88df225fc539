"""A model's tokens as grammars see them, and sets of tokens as masks: bit t % 32 of int32 number t // 32."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
from llguidance import LLExecutor, LLTokenizer, TokenizerWrapper

from jaxinfer.text.tokenizer import Tokenizer


def open_masks(rows: int, vocab_size: int) -> np.ndarray:
    """They allow every token."""
    return np.full((rows, -(-vocab_size // 32)), -1, np.int32)


def allows(mask: np.ndarray, token: int) -> bool:
    return token >= 0 and bool(int(mask[token // 32]) >> token % 32 & 1)


class Vocabulary:
    """A token is the bytes that it adds to an output's text, so a grammar matches just what users read.

    Special tokens and those with no bytes match no text. llguidance's own reading of a tokenizer would
    count <think> and its like among them.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> None:
        self.size, self.eos_ids, self.eos_mask = size, eos_ids, _mask_of(eos_ids, size)
        self.spellings = [tokenizer.token_bytes(token) for token in range(size)]
        self.added = {text: token for token, text in tokenizer.pieces.added.items() if token < size}
        textless = tokenizer.pieces.special | eos_ids
        self.special = {text: token for text, token in self.added.items() if token in textless}
        source = _Source(tokenizer, self.spellings, textless, min(eos_ids))
        self.trie = LLTokenizer(TokenizerWrapper(source), eos_token=sorted(eos_ids))
        self.threads = LLExecutor()
        self.masks_before = lru_cache(8)(self._masks_before)

    def _masks_before(self, marker: bytes) -> dict[bytes, np.ndarray]:
        """For each start of the marker that a text may end with, all tokens but those that run past it."""
        suspects = [(token, text) for token, text in enumerate(self.spellings) if marker[-1] in text[:-1]]
        return {
            start: ~_mask_of([token for token, text in suspects if marker in start + text[:-1]], self.size)
            for start in (marker[:length] for length in range(len(marker)))
        }


def _mask_of(tokens: Collection[int], size: int) -> np.ndarray:
    chosen = np.zeros(size + -size % 32, bool)
    chosen[list(tokens)] = True
    return np.packbits(chosen, bitorder="little").view("<i4")


class _Source:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, spellings: list[bytes], textless: frozenset[int], eos: int
    ) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos
        self.tokens = [text or b"<[%d]>" % token for token, text in enumerate(spellings)]
        self.special_token_ids = [t for t, text in enumerate(spellings) if t in textless or not text]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
