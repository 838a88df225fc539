"""What each token adds to a text, and a stream that joins those pieces."""

import codecs
import functools
import re
from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
# An unfinished character has at most three bytes, so it began at most three tokens ago.
_MAX_UNFINISHED = 3
_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Pieces:
    """A token's piece is its text in mid-sentence, or its bytes if they are not whole characters."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.added = {token_id: token.content for token_id, token in added.items()}
        self.special = frozenset(token_id for token_id, token in added.items() if token.special)
        # Decoders strip the space that starts a text. Behind this plain token, they keep it.
        plain = (i for i in range(backend.get_vocab_size()) if backend.decode([i]).isalnum())
        self.anchor = [next(plain, 0)]
        self._anchor_length = len(backend.decode(self.anchor, skip_special_tokens=False))
        self.piece = functools.cache(self._piece)

    def _piece(self, token_id: int) -> str | bytes:
        token = self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if token is None:
            return ""
        text = self.backend.decode([*self.anchor, token_id], skip_special_tokens=False)
        if "\ufffd" not in text:
            return text[self._anchor_length :]
        if fallback := _BYTE_FALLBACK.fullmatch(token):
            return bytes.fromhex(fallback[1])
        if all(symbol in _BYTE_OF for symbol in token):
            return bytes(_BYTE_OF[symbol] for symbol in token)
        return text[self._anchor_length :].encode()  # the token really spells U+FFFD

    def text_after(self, token_id: int, previous_ids: Sequence[int]) -> str:
        piece = self.piece(token_id)
        if isinstance(piece, str):
            return piece
        utf8 = _Utf8Decoder("ignore")
        for previous in map(self.piece, previous_ids[-_MAX_UNFINISHED:]):
            utf8.decode(previous.encode() if isinstance(previous, str) else previous)
        return utf8.decode(piece)


class TextStream:
    """Decodes the tokens that follow a prompt, one at a time.

    `DecodeStream` sees only tokens that are whole characters. It would hold the others back, with any
    text that they do finish, and decode them all again at each step, for as long as invalid bytes last.
    """

    def __init__(self, pieces: Pieces, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._pieces = pieces
        self._skipped = pieces.special if skip_special_tokens else frozenset()
        self._utf8 = _Utf8Decoder("replace")
        self._after_bytes = False
        self._stream = DecodeStream(skip_special_tokens=False)
        tail: list[int] = []
        for token_id in reversed(prompt_ids):
            if token_id not in self._skipped and pieces.piece(token_id):
                tail.append(token_id)
                if len(tail) == _MAX_UNFINISHED:
                    break
        for token_id in reversed(tail):
            self.step(token_id)

    def step(self, token_id: int) -> str:
        """The characters that this token finishes."""
        piece = self._pieces.piece(token_id)
        if not piece or token_id in self._skipped:
            return ""
        if isinstance(piece, bytes):
            self._after_bytes = True
            return self._utf8.decode(piece)
        broken = ""
        if self._after_bytes:
            self._after_bytes = False
            broken = self._utf8.decode(b"", final=True)
            self._stream = DecodeStream(self._pieces.anchor, skip_special_tokens=False)
        try:
            return broken + (self._stream.step(self._pieces.backend, token_id) or "")
        except Exception:  # "Invalid prefix", which has no class: the decoder rewrote earlier text
            self._stream = DecodeStream([token_id], skip_special_tokens=False)
            return broken + piece
