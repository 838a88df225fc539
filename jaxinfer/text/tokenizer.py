"""A checkpoint's tokenizer, whose results depend on its files alone."""

import copy
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxinfer._values import as_text, refusal
from jaxinfer.text._chat import parse_messages, with_fixed_date
from jaxinfer.text._pieces import Pieces


class Tokenizer:
    """Safe to share between threads.

    `hf` is the transformers tokenizer for users. Calling it changes its padding and truncation, so we
    work on a copy, and read only `chat_template` from it.
    """

    def __init__(self, folder: Path) -> None:
        self.hf = _load(Path(folder))
        self._own = copy.deepcopy(self.hf)
        self._backend = self._own.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = self._own.split_special_tokens
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None  # BPE dropout tokenises at random
        self.eos_token_id: int | None = self._own.eos_token_id
        self.pieces = Pieces(self._backend)

    @cached_property
    def digest(self) -> str:
        """A hash of the tokenizer as loaded. A template assigned later counts as part of a request."""
        own = self._own
        settings = [own.special_tokens_map, own.split_special_tokens, own.chat_template]
        described = json.dumps(settings, sort_keys=True) + self._backend.to_str()
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def max_token_chars(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        batch = [as_text("The text", text)]
        try:
            # Unlike `encode`, this skips the offsets and lets other threads run.
            return self._backend.encode_batch_fast(batch, add_special_tokens=add_special_tokens)[0].ids
        except Exception as error:  # tokenizers raises no narrower class
            raise ValueError(f"The tokenizer cannot encode this text ({error}). Pass token ids.") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        """With its special tokens. An id that the tokenizer lacks has no text."""
        return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]

    def render_chat(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a conversation. It has its special tokens, so encode it without adding any."""
        messages = parse_messages(conversation)
        if add_generation_prompt and continue_final_message:
            raise ValueError("continue_final_message=True needs add_generation_prompt=False.")
        template = with_fixed_date(self._chat_template(chat_template, tools))
        try:
            return self._own.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                tokenize=False,
                **(chat_template_kwargs or {}),
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(
                f"The chat template failed ({type(error).__name__}: {error}). "
                "Check the messages, tools, chat_template and chat_template_kwargs."
            ) from error

    def _chat_template(self, chosen: str | None, tools: Sequence[Any] | None) -> str:
        if chosen is not None:
            as_text("chat_template", chosen)
        elif not self.hf.chat_template:
            raise ValueError("This tokenizer has no chat template. Pass chat_template, or use plain prompts.")
        template = self.hf.get_chat_template(chosen, tools)
        # A path or a misspelt name is valid Jinja, and would become the whole prompt.
        if not isinstance(template, str) or "{" not in template:
            raise refusal(
                "chat_template", "Jinja source or the name of one of the model's templates", template
            )
        return template

    def bad_word_ids(self, words: Iterable[str]) -> list[list[int]]:
        """The token sequences to ban, by vLLM's rule.

        Each word is banned as it is spelt with no leading space, and also with one if that changes its
        first token but not its number of tokens.
        """
        banned = []
        for word in words:
            stem = word.lstrip() or word
            bare = self.encode(stem, add_special_tokens=False)
            if not bare:
                raise ValueError(f"The bad_words entry {word!r} has no tokens to ban. Remove it.")
            banned.append(bare)
            spaced = self.encode(" " + stem, add_special_tokens=False)
            if len(spaced) == len(bare) and spaced[0] != bare[0]:
                banned.append(spaced)
        return banned

    def token_text(self, token_id: int, previous_ids: Sequence[int]) -> str:
        """The characters that a token finishes, with any leading space. Three previous ids are enough."""
        return self.pieces.text_after(token_id, previous_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token spells, which may be part of a character."""
        piece = self.pieces.piece(token_id)
        return piece.encode() if isinstance(piece, str) else piece


def _import_auto_tokenizer() -> Any:
    """Takes seconds. transformers would warn that no model can run without PyTorch, which is not so here."""

    def relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("PyTorch was not found")

    logger = logging.getLogger("transformers")
    logger.addFilter(relevant)
    try:
        from transformers import AutoTokenizer
    finally:
        logger.removeFilter(relevant)
    return AutoTokenizer


def _load(folder: Path) -> Any:
    def failure(cause: object) -> ValueError:
        return ValueError(
            f"Cannot load a tokenizer from {folder}: {cause}. "
            "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."
        )

    if not folder.is_dir():
        raise failure("there is no such folder")
    auto_tokenizer = _import_auto_tokenizer()
    try:
        # mistral_format would otherwise depend on whether mistral-common happens to be installed.
        loaded: Any = auto_tokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # each kind of damaged file raises its own class
        raise failure(" ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise failure(f"{type(loaded).__name__} is not built on the tokenizers library")
    # Given only a config, transformers makes up a tokenizer that has nothing but special tokens.
    if len(loaded) <= len(loaded.added_tokens_decoder):
        raise failure("it holds no vocabulary, such as a tokenizer.json")
    return loaded
