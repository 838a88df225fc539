"""Finds where JSON values lie in a text, so that they can be passed on as they were written."""

import json
import re
from typing import Any, NoReturn

from jaxinfer.options.values import as_text

MAX_DEPTH = 100
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


# `int` would refuse a very long number.
_decode = json.JSONDecoder(parse_int=float, parse_constant=_no_constant).raw_decode


def after(pattern: str, text: str, at: int) -> int:
    """Where a pattern ends that comes next, after any whitespace. Like the others, it raises ValueError."""
    if found := re.compile(r"[ \t\r\n]*+(?:" + pattern + ")").match(text, at):
        return found.end()
    raise ValueError(f"{pattern} does not follow")


def next_is(literal: str, text: str, at: int) -> bool:
    return text.startswith(literal, after("", text, at))


def value_at(text: str, at: int) -> tuple[str, int]:
    """The next value's own text, and where it ends."""
    start = after("", text, at)
    try:
        value, end = _decode(text, start)
    except RecursionError:
        raise ValueError("too deep") from None
    # Where Python gives up depends on the caller's stack, and no reply may.
    level = [value]
    for _ in range(MAX_DEPTH):
        if not (level := [child for item in level for child in _children(item)]):
            return text[start:end], end
    raise ValueError("too deep")


def whole_value(text: str) -> str:
    value, end = value_at(text, 0)
    after(r"\Z", text, end)
    return value


def members_at(text: str, at: int) -> tuple[dict[str, str], int]:
    """The text of each of the next object's values, and where the object ends."""
    members: dict[str, str] = {}
    while not (members and next_is("}", text, at)):
        key, at = value_at(text, after("," if members else r"\{", text, at))
        if (name := string_of(key)) in members:
            raise ValueError("a key is repeated")
        members[name], at = value_at(text, after(":", text, at))
    return members, after(r"\}", text, at)


def string_of(value: str) -> str:
    if not value.startswith('"'):
        raise ValueError("not a string")
    return as_text("The string", json.loads(value))


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
