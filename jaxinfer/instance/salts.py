"""A prompt may carry a `cache_salt`. It then shares pages only with prompts that have the same."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.inputs import list_prompts, parse_prompts
from jaxinfer.options.values import as_text


def split_salt(prompt: Any) -> tuple[Any, str | None]:
    if not isinstance(prompt, Mapping) or prompt.get("cache_salt") is None:
        return prompt, None
    return {**prompt, "cache_salt": None}, as_text("cache_salt", prompt["cache_salt"])


def parse_salted_prompts(prompts: Any) -> tuple[list[str | list[int]], list[str | None]]:
    pairs = [split_salt(item) for item in list_prompts(prompts)]
    return parse_prompts([prompt for prompt, _ in pairs]), [salt for _, salt in pairs]
