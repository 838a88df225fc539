"""Builds the parts of a structural tag, which is how a reply's form is given to the grammar."""

from collections.abc import Sequence
from typing import Any

Part = dict[str, Any]


def literal(text: str) -> Part:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Part:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: Any) -> Part:
    return {"type": "json_schema", "json_schema": schema}


def tag(begin: str, content: Part, end: str) -> Part:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def text_between(begin: str, end: str) -> Part:
    return tag(begin, {"type": "any_text"}, end)


def sequence(*parts: Part) -> Part:
    return {"type": "sequence", "elements": list(parts)}


def one_of(*parts: Part) -> Part:
    return {"type": "or", "elements": list(parts)}


def optional(part: Part) -> Part:
    return {"type": "optional", "content": part}


def any_number(part: Part) -> Part:
    return {"type": "star", "content": part}


def one_or_more(tags: Sequence[Part], separator: str, several: bool) -> Part:
    limits = {"at_least_one": True, "stop_after_first": not several}
    return {"type": "tags_with_separator", "tags": list(tags), "separator": separator, **limits}


def amid_text(tags: Sequence[Part], trigger: str, several: bool) -> Part:
    return {
        "type": "triggered_tags",
        "triggers": [trigger],
        "tags": list(tags),
        "stop_after_first": not several,
    }
