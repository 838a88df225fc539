"""Names what differs between two descriptions, such as the parts of two fingerprints."""

import json
import reprlib
from collections.abc import Iterable, Iterator
from itertools import takewhile
from operator import eq
from typing import Any

_UNSET = object()  # not None, which is a value of max_tokens
_LONGEST_TEXT = 72  # a SHA-256 fits

_short = reprlib.Repr()
_short.maxstring = _LONGEST_TEXT


def differences(
    first: Any, second: Any, sides: tuple[str, str] = ("there", "here"), name: str = ""
) -> Iterator[str]:
    """For JSON values, phrases like `versions.jax ('0.10.2' there, '0.11.2' here)`."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            inner = f"{name}.{key}" if name else key
            yield from differences(first.get(key, _UNSET), second.get(key, _UNSET), sides, inner)
    elif _spelling(first) != _spelling(second):
        # A long value is shown from where it differs, or the two might look alike.
        if isinstance(first, list) and isinstance(second, list) and _shown(first) == _shown(second):
            start = _common_length(map(_spelling, first), map(_spelling, second))
            name, first, second = f"{name}[{start}:]", first[start:], second[start:]
        elif isinstance(first, str) and isinstance(second, str) and len(first + second) > 2 * _LONGEST_TEXT:
            start = _common_length(first, second)
            name, first, second = f"{name}[{start}:]", first[start:], second[start:]
        yield f"{name} ({_shown(first)} {sides[0]}, {_shown(second)} {sides[1]})"


def _common_length(first: Iterable[str], second: Iterable[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _spelling(value: Any) -> str:
    """What is hashed, in which 1 is not 1.0."""
    return "" if value is _UNSET else json.dumps(value, sort_keys=True)


def _shown(value: Any) -> str:
    return "unset" if value is _UNSET else _short.repr(value)
