"""Turn what users pass into plain Python values, or refuse it under the name they know it by."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Mapping, Set
from operator import countOf
from typing import Any


def refusal(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, but got {reprlib.repr(value)}.")


def suggestion(unknown: object, known: Collection[str], plural: str) -> str:
    """The cure for an unknown name: the closest one, or else all of them."""
    close = difflib.get_close_matches(str(unknown), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The {plural} are {', '.join(known)}."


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
