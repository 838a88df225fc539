"""Reading one value of a config.json, or refusing it under its key. null means the default."""

import math
from collections.abc import Mapping
from typing import Any


def count(settings: Mapping[str, Any], key: str, default: int | None = None, least: int = 1) -> int:
    value = _lookup(settings, key, default)
    if type(value) is not int or value < least:
        raise ValueError(f"{key} must be an integer of at least {least}, not {value!r}")
    return value


def number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = _lookup(settings, key, default)
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def flag(settings: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = _lookup(settings, key, default)
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, not {value!r}")
    return value


def _lookup(settings: Mapping[str, Any], key: str, default: float | None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise ValueError(f"{key} is missing; add it")
    return value
