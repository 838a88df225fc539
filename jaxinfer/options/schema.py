"""Checks a set of named values: ours are read, and vLLM's others pass only where they ask for nothing."""

import difflib
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from jaxinfer.options.values import Reader, plain
from jaxinfer.options.vllm_names import is_among

# For each name that we lack, the values besides None that ask for nothing, or ANY_VALUE for a no-op.
Lacking = Mapping[str, Collection[object] | None]
ANY_VALUE = None


def checked_field(default: Any, read: Reader, **metadata: Any) -> Any:
    """A dataclass field whose values go through `read`."""
    start: dict[str, Any] = {"default_factory": list} if default == [] else {"default": default}
    return field(**start, metadata={"read": read, **metadata})


def readers_of(dataclass_type: Any) -> dict[str, Reader]:
    return {own.name: own.metadata["read"] for own in fields(dataclass_type)}


@dataclass(frozen=True)
class Schema:
    noun: str  # what messages call one of the names
    readers: Mapping[str, Reader]
    lacking: Lacking
    prefix: str = ""  # of each name, in messages
    others: str = ""  # more names that we lack, from `vllm_names`

    def read(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Our own values, as plain copies. None means the default, so it is left out."""
        values = {}
        for name, value in given.items():
            if name in self.readers:
                if value is not None:
                    values[name] = self.readers[name](self.prefix + name, value)
            elif name in self.lacking:
                check_asks_nothing(self.prefix + name, value, self.lacking[name])
            elif is_among(name, self.others):
                is_switch = name.startswith(("enable_", "disable_", "use_"))
                check_asks_nothing(self.prefix + name, value, (False,) if is_switch else ())
            else:
                close = difflib.get_close_matches(str(name), self.readers, n=1)
                cure = f"Did you mean {close[0]!r}?" if close else f"Use one of {', '.join(self.readers)}."
                raise ValueError(f"Unknown {self.noun} {name!r}. {cure}")
        return values


def check_asks_nothing(name: str, value: Any, harmless: Collection[object] | None) -> None:
    """The message leaves the value out, since it may be a secret, such as a token."""
    if value is not None and harmless is not ANY_VALUE and plain(value) not in harmless:
        exception = f", except as {' or '.join(map(reprlib.repr, harmless))}" if harmless else ""
        raise ValueError(f"jaxinfer does not support {name}{exception}. Leave it unset.")
