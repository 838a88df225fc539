"""Readers: each turns what a user passed into a plain Python value, or refuses it under the name given."""

import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from operator import countOf
from typing import Any

Reader = Callable[[str, Any], Any]


def refusal(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, but got {reprlib.repr(value)}.")


def plain(value: Any) -> Any:
    """Python numbers and lists from the scalars and arrays of NumPy, JAX, PyTorch or pandas."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def as_bool(name: str, value: Any) -> bool:
    flag = plain(value)
    if not isinstance(flag, bool):
        raise refusal(name, "True or False", value)
    return flag


def as_int(name: str, value: Any) -> int:
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, int):
        raise refusal(name, "an integer", value)
    return int(number)


def as_float(name: str, value: Any) -> float:
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise refusal(name, "a number", value)
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float. Use a smaller number.") from None


def as_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refusal(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} is not valid Unicode: character {error.start} is a lone surrogate. "
            "Remove it, or read the text in its right encoding."
        ) from None
    return str.__str__(value)


def as_name(name: str, value: object) -> str:
    """A string or a path. Unlike text, a file's name need not be valid Unicode."""
    word = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(word, str):
        raise refusal(name, "a string", value)
    return word


def as_token_ids(name: str, value: Any) -> list[int]:
    """A new list of Python ints. Whether they are in the vocabulary is for the model to say."""
    items = plain(value)
    if not is_collection(items) or isinstance(items, Set):
        raise refusal(name, "a list of token ids", value)
    ids = list(items)
    # Prompts are long, so the usual case is checked without a Python loop.
    if countOf(map(type, ids), int) == len(ids):
        return ids
    return [as_int(f"Item {index} of {name}", item) for index, item in enumerate(ids)]


def _narrowed(read: Reader, allows: Callable[[Any], bool], expected: str) -> Reader:
    def read_narrowed(name: str, value: Any) -> Any:
        if not allows(result := read(name, value)):
            raise refusal(name, expected, result)
        return result

    return read_narrowed


def within(read: Reader, low: float, high: float, expected: str = "") -> Reader:
    """NaN is within no range."""
    return _narrowed(read, lambda number: low <= number <= high, expected or f"from {low} to {high}")


def at_least(low: int, or_unlimited: bool = False) -> Reader:
    expected = f"at least {low}" + ", or -1 for no limit" * or_unlimited
    return _narrowed(as_int, lambda number: number >= low or (or_unlimited and number == -1), expected)


def one_of(read: Reader, choices: Sequence[object]) -> Reader:
    return _narrowed(read, choices.__contains__, "one of " + ", ".join(map(str, choices)))


def at_most(limit: int, read: Reader) -> Reader:
    def read_at_most(name: str, value: Any) -> Any:
        items = read(name, value)
        if items and len(items) > limit:
            raise ValueError(f"{name} has {len(items)} entries. Give at most {limit}.")
        return items

    return read_at_most
