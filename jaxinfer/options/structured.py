"""What a request's output must look like, with vLLM's names. `text/grammar.py` enforces it."""

import json
from collections.abc import Mapping, Set
from dataclasses import dataclass, fields
from typing import Any

from jaxinfer.options.schema import Schema, checked_field, readers_of
from jaxinfer.options.values import Reader, as_bool, as_text, is_collection, plain, refusal

KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
MAX_CHARS = 2**20
MAX_GRAMMAR_CHARS = 2**18
MAX_REGEX_CHARS = 2**15  # compiling one can take time that grows with its square
MAX_DEPTH = 100  # of JSON's objects and arrays
MAX_MARKER_CHARS = 64


def _check_size(name: str, size: int, limit: int = MAX_CHARS) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} characters. Shorten it to {limit}.")


def _text(limit: int) -> Reader:
    def read(name: str, value: Any) -> str:
        if not (text := as_text(name, value)):
            raise ValueError(f"{name} is empty. Give some text, or leave it unset.")
        _check_size(name, len(text), limit)
        return text

    return read


def _choices(name: str, value: Any) -> tuple[str, ...]:
    items = plain(value)
    choices = [as_text(f"Each entry of {name}", item) for item in items] if is_collection(items) else []
    if not choices:
        raise refusal(name, "a list of at least one string", value)
    _check_size(name, sum(map(len, choices)) + len(choices))
    return tuple(sorted(choices) if isinstance(value, Set) else choices)


def _json_object(name: str, value: Any) -> str:
    """One spelling of a dict, of its JSON, or of a pydantic class's schema. The order of keys is kept."""
    too_deep = ValueError(f"{name} is nested over {MAX_DEPTH} levels deep. Flatten it, with $defs and $ref.")
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if isinstance(value, str):
        _check_size(name, len(value))
    try:
        parsed = json.loads(value.removeprefix("\ufeff")) if isinstance(value, str) else value
        text = json.dumps(parsed, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not JSON ({error}). Give a dict, or its JSON as a string.") from None
    if not isinstance(parsed, dict):
        raise refusal(name, "a JSON object", parsed)
    _check_size(name, len(text))
    level: list[Any] = [parsed]
    for _ in range(MAX_DEPTH):
        inside = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        if not (level := [item for item in inside if isinstance(item, dict | list | tuple)]):
            return as_text(name, text)
    raise too_deep


@dataclass(frozen=True, init=False)
class StructuredOutputsParams:
    """Takes exactly one of the first six fields, as a keyword. It holds JSON as text, and never changes."""

    json: str | None = checked_field(None, _json_object)
    json_object: bool = checked_field(False, as_bool)
    regex: str | None = checked_field(None, _text(MAX_REGEX_CHARS))
    choice: tuple[str, ...] | None = checked_field(None, _choices)
    grammar: str | None = checked_field(None, _text(MAX_GRAMMAR_CHARS))  # Lark or GBNF
    structural_tag: str | None = checked_field(None, _json_object)
    # These three apply to JSON, wherever it is asked for.
    disable_any_whitespace: bool = checked_field(False, as_bool)
    disable_additional_properties: bool = checked_field(False, as_bool)
    whitespace_pattern: str | None = checked_field(None, _text(MAX_REGEX_CHARS))
    # The output is free until it has written this, such as the "</think>" that ends its reasoning.
    start_after: str | None = checked_field(None, _text(MAX_MARKER_CHARS))

    def __init__(self, /, **options: Any) -> None:
        vars(self).update(_SCHEMA.read(options))
        if len(kinds := [kind for kind in KINDS if getattr(self, kind)]) != 1:
            raise ValueError(
                f"structured_outputs has {' and '.join(kinds) or 'no constraint'}. "
                f"Give exactly one of {', '.join(KINDS)}."
            )
        if self.whitespace_pattern and self.disable_any_whitespace:
            raise ValueError("whitespace_pattern contradicts disable_any_whitespace. Give only one of them.")
        if self.whitespace_pattern and self.kind in ("regex", "choice", "grammar"):
            raise ValueError(f"whitespace_pattern is for JSON, and not for {self.kind}. Leave it unset.")

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind))

    def given(self) -> dict[str, Any]:
        """The keywords that make it again, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: list(value) if name == "choice" else value for name, value in values.items() if value}


# There is one backend, so there is nothing to fall back on.
_LACKING = {"disable_fallback": (False, True), "_backend": ("guidance",), "_backend_was_auto": (False, True)}
_SCHEMA = Schema(
    "structured_outputs field", readers_of(StructuredOutputsParams), _LACKING, "structured_outputs."
)


def as_structured_outputs(name: str, value: Any) -> StructuredOutputsParams:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return StructuredOutputsParams(**value)
    if not isinstance(value, StructuredOutputsParams):
        raise refusal(name, 'a StructuredOutputsParams, or its fields, as in {"regex": "[0-9]+"}', value)
    return value
