"""Writes each kind of constraint as a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxinfer.options.structured import MAX_REGEX_CHARS, StructuredOutputsParams

WHITESPACE = r"[ \t\n\r]{1,20}"  # enough to indent, and too little for a model to get lost in

# A search stops all other threads, so neither of these may pass over the same text again and again. That is
# why a literal need not be closed, and why llguidance's own test for Lark will not do.
_COMMENT_OR_LITERAL = r'(?:#|//).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])++/?'
_SIGN_OF_LARK = r"(?m)^[^\S\n]*+(%llguidance\b|start\s*+:)"
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("additionalProperties", "additionalItems", "items", "prefixItems", "allOf", "anyOf", "oneOf")


def quoted(text: str) -> str:
    return json.dumps(text)


def _check_regex_size(name: str, pattern: Any) -> None:
    if isinstance(pattern, str) and len(pattern) > MAX_REGEX_CHARS:
        raise ValueError(f"{name} has {len(pattern)} characters, and the limit is {MAX_REGEX_CHARS}")


def regex_terminal(pattern: str) -> str:
    _check_regex_size("a regex", pattern)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it
        raise ValueError("the regex ends with a lone backslash")
    return f"/{regex_to_lark(pattern, use_ascii='d')}/"


def choice_terminal(name: str, choices: Sequence[str]) -> str:
    """Defines one terminal, since a parser has room for far fewer alternatives than a lexer."""
    return f"{name}: {' | '.join(map(quoted, choices))}"


def json_expression(schema: dict[str, Any], params: StructuredOutputsParams) -> str:
    """Changes `schema`. llguidance reads its options from the key "x-guidance", where a user may set some."""
    options = schema.setdefault("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be an object")
    if params.disable_any_whitespace:
        options |= {"whitespace_flexible": False, "whitespace_pattern": None}
    elif params.whitespace_pattern or "whitespace_flexible" not in options:
        options["whitespace_pattern"] = params.whitespace_pattern or options.get(
            "whitespace_pattern", WHITESPACE
        )
    _check_regex_size("whitespace_pattern", options.get("whitespace_pattern"))
    for part in _parts(schema):
        _check_regex_size("a pattern", part.get("pattern"))
        if isinstance(keys := part.get("patternProperties"), dict):
            _check_regex_size("a key of patternProperties", max(keys, key=len, default=""))
        if params.disable_additional_properties and ("properties" in part or "patternProperties" in part):
            part.setdefault("additionalProperties", False)
        least, required = part.get("minProperties"), part.get("required")
        if isinstance(least, int | float) and least > max(
            1, len(required) if isinstance(required, list) else 0
        ):
            # llguidance would count a key each time that it is written.
            raise ValueError("minProperties above 1 needs as many names in required")
    return f"%json {json.dumps(schema)}"


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and those inside it. A `const` or an `enum` may look like one, and is left alone."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif keyword in _SCHEMAS:
                yield from _parts(value)


def own_grammar(text: str, added_tokens: Mapping[str, int]) -> str:
    """From a user's Lark or GBNF. Lark may name any added token, as <think>, even one that is plain text."""
    try:
        lark = text if re.search(_SIGN_OF_LARK, text) else gbnf_to_lark(text)
    except Exception as error:  # the converter raises no narrower class
        raise ValueError(f"it is neither Lark, which has a rule `start:`, nor GBNF ({error})") from None

    if re.search(r"\btemperature\s*=", re.sub(_COMMENT_OR_LITERAL, "", lark)):
        raise ValueError("a rule cannot have a temperature of its own")

    for literal in re.findall(_COMMENT_OR_LITERAL, lark):
        if re.match("/[^/]", literal):
            _check_regex_size("a regex", literal[1:-1])

    def by_id(found: re.Match[str]) -> str:
        return f"<[{added_tokens[found[0]]}]>" if found[0] in added_tokens else found[0]

    return re.sub(rf"{_COMMENT_OR_LITERAL}|<[^<>\s]+>", by_id, lark)
