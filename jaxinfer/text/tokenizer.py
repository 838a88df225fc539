"""A checkpoint's tokenizer, whose results depend on its files alone."""

import copy
import hashlib
import json
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from jaxinfer.options.values import as_text, refusal
from jaxinfer.text._chat import Message, read_messages, with_developer_as_system, with_fixed_date
from jaxinfer.text._pieces import Pieces
from jaxinfer.text._template import find_form, omissions, prompt_with_a_call

_REMEMBERED_WARNINGS = 100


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
        own = self._own
        self._form_of = form_of = lru_cache(32)(
            lambda template: find_form(partial(_render, own, chat_template=template))
        )
        self._call_in = lru_cache(32)(
            lambda template: prompt_with_a_call(
                partial(_render, own, chat_template=template), form_of(template)
            )
        )
        self._warned: dict[Any, Any] = {}

    @property
    def digest(self) -> str:
        """A hash of the tokenizer as loaded, with the chat template that it has now."""
        described = json.dumps([self._loaded_digest, self.hf.chat_template], sort_keys=True, default=repr)
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def _loaded_digest(self) -> str:
        settings = [self._own.special_tokens_map, self._own.split_special_tokens]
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
        messages, variables = read_messages(conversation), chat_template_kwargs or {}
        if add_generation_prompt and continue_final_message:
            raise ValueError("continue_final_message=True needs add_generation_prompt=False.")
        template = with_fixed_date(self.chat_template(chat_template, tools))
        form = self._form_of(template)
        if not re.search("""["']developer["']""", template):
            messages = with_developer_as_system(messages, merge=form.one_system_message)
        shaped = form.shaped(messages, tools)
        try:
            render = partial(
                _render,
                self._own,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                **variables,
            )
            prompt = render(shaped)
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(
                f"The chat template failed ({type(error).__name__}: {error}). "
                "Check the messages, tools, chat_template and chat_template_kwargs."
            ) from error
        missing = omissions(partial(render, continue_final_message=False), form, messages, tools)
        missing += [f"the variable {name[:40]!r}" for name in variables if name not in template]
        if missing:
            self._warn(
                f"The chat template leaves out {' and '.join(missing[:8])}, which the model will not see. "
                "Put that in a user's message, or pass a chat_template that shows it."
            )
        return prompt

    def prompt_with_a_call(self, chat_template: str | None) -> str:
        return self._call_in(with_fixed_date(self.chat_template(chat_template, tools=[{}])))

    def shows_calls(self, chat_template: str | None) -> bool:
        return self._form_of(with_fixed_date(self.chat_template(chat_template, tools=[{}]))).shows_calls

    def _warn(self, text: str) -> None:
        """Python remembers each warning to show it only once, and a server's clients can vary this one."""
        if len(self._warned) > _REMEMBERED_WARNINGS:
            self._warned.clear()
        warnings.warn_explicit(text, UserWarning, __file__, 0, __name__, self._warned)

    def chat_template(self, chosen: str | None, tools: Sequence[Any] | None) -> str:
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

    def bad_word_ids(self, words: Iterable[str], longest: int | None = None) -> list[list[int]]:
        """The token sequences to ban: each word's at the start of a line, and after a space."""
        banned = []
        for word in words:
            stem = word.lstrip() or word
            bare, spaced = self._in_running_text(stem), self._in_running_text(" " + stem)
            if not bare:
                raise ValueError(f"The bad_words entry {word!r} has no tokens to ban. Remove it.")
            if longest and (count := min(len(bare), len(spaced))) > longest:
                raise ValueError(f"An entry of bad_words has {count} tokens. Shorten it to {longest}.")
            # If only one spelling is too long, its end stands for it.
            for spelling in [bare] if spaced[-len(bare) :] == bare else [bare, spaced]:
                banned.append(spelling[-longest:] if longest else spelling)
        return banned

    def _in_running_text(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so encode it behind a newline, unless the two merge."""
        newline, ids = self.encode("\n", False), self.encode("\n" + text, False)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self.encode(text, False)

    def token_text(self, token_id: int, previous_ids: Sequence[int]) -> str:
        """The characters that a token finishes, with any leading space. Three previous ids are enough."""
        return self.pieces.text_after(token_id, previous_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token spells, which may be part of a character."""
        piece = self.pieces.piece(token_id)
        return piece.encode() if isinstance(piece, str) else piece


def _render(tokenizer: Any, messages: list[Message], /, **options: Any) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


@contextmanager
def _muting(logger_name: str, words: str) -> Iterator[None]:
    def relevant(record: logging.LogRecord) -> bool:
        return words not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(relevant)
    try:
        yield
    finally:
        logger.removeFilter(relevant)


def _from_pretrained(folder: Path) -> Any:
    # This takes seconds. It would warn that no model can run without PyTorch, which is not so here.
    with _muting("transformers", "PyTorch was not found"):
        from transformers import AutoTokenizer

    # mistral_format would otherwise depend on whether mistral-common happens to be installed.
    options = {"local_files_only": True, "trust_remote_code": False, "mistral_format": False}
    with _muting("transformers.tokenization_utils_tokenizers", "fix_mistral_regex"):
        loaded: Any = AutoTokenizer.from_pretrained(folder, **options)
    # transformers suspects every large vocabulary of a Mistral model. Its cure would break a borrowed one,
    # such as Llama 3's, so it is only for Mistral's own, which has [INST] among its control tokens.
    suspected = getattr(getattr(loaded, "backend_tokenizer", None), "fix_mistral_regex", None) is False
    if suspected and "[INST]" in loaded.get_added_vocab():
        return AutoTokenizer.from_pretrained(folder, **options, fix_mistral_regex=True)
    return loaded


def _load(folder: Path) -> Any:
    def failure(cause: object) -> ValueError:
        return ValueError(
            f"Cannot load a tokenizer from {folder}: {cause}. "
            "Name another with tokenizer=, or pass skip_tokenizer_init=True and use token ids."
        )

    if not folder.is_dir():
        raise failure("there is no such folder")
    try:
        loaded = _from_pretrained(folder)
    except Exception as error:  # each kind of damaged file raises its own class
        raise failure(" ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")) from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise failure(f"{type(loaded).__name__} is not built on the tokenizers library")
    # Given only a config, transformers makes up a tokenizer that has nothing but special tokens.
    if len(loaded) <= len(loaded.added_tokens_decoder):
        raise failure("it holds no vocabulary, such as a tokenizer.json")
    return loaded
