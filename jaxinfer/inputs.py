"""The forms that a prompt may take."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypeAlias, TypedDict

from jaxinfer.options.values import as_text, as_token_ids, is_collection, plain, refusal

__all__ = ["PromptType", "TextPrompt", "TokensPrompt", "parse_prompt", "parse_prompts"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """Token ids, which are used as they are, even if their text is given too."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt

_FORMS = 'a string, a list of token ids, {"prompt": text} or {"prompt_token_ids": ids}'


def list_prompts(prompts: Any) -> list[Any]:
    """Takes one prompt or an iterable of them, and checks none."""
    prompts = plain(prompts)
    if not is_collection(prompts):
        return [prompts]
    items = prompts if isinstance(prompts, list) else list(prompts)
    is_one_prompts_ids = items and isinstance(plain(items[0]), int | float)
    return [items] if is_one_prompts_ids else items


def parse_prompts(prompts: Any) -> list[str | list[int]]:
    """The text, or a copy of the token ids, of each prompt. Takes one prompt or an iterable of them."""
    return [parse_prompt(f"prompt {index}", item) for index, item in enumerate(list_prompts(prompts))]


def parse_prompt(name: str, prompt: Any) -> str | list[int]:
    if isinstance(prompt, str):
        return as_text(name, prompt)
    if is_collection(prompt):
        return as_token_ids(name, prompt)
    if not isinstance(prompt, Mapping):
        raise refusal(name, _FORMS, prompt)
    for key, value in prompt.items():
        is_empty = value is None or (isinstance(value, Mapping) and not value)  # as multi_modal_data may be
        if key not in ("prompt", "prompt_token_ids") and not is_empty:
            raise ValueError(f"{name} has the unsupported key {key!r}. A prompt is {_FORMS}.")
    if (ids := prompt.get("prompt_token_ids")) is not None:
        return as_token_ids(f'"prompt_token_ids" of {name}', ids)
    if (text := prompt.get("prompt")) is not None:
        return as_text(f'"prompt" of {name}', text)
    raise refusal(name, _FORMS, prompt)
