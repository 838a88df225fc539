"""Arguments that are nearly JSON: Python's literals, and Gemma's, with bare keys and its own quotes.

One reader takes both, and JSON too. So a grammar can ask for JSON wherever it cannot describe the other form.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from jaxinfer.options.values import as_text
from jaxinfer.text.replies import _json, _schemas, _tags
from jaxinfer.text.replies._json import after, next_is, string_of, to_json
from jaxinfer.text.replies._tags import Part
from jaxinfer.text.replies.tools import Schema

T = TypeVar("T")

GEMMA_QUOTE = '<|"|>'
_KEY = r"""[^\s:=,(){}\[\]"'<]+"""
_STRING = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')""", re.DOTALL)
_ESCAPES = "\\'\"abfnrtvxNuU0123"
_PYTHON_WORD = re.compile("|".join(_json.PYTHON_WORDS))
_NATIVE_DEPTH = 4  # a grammar grows with each level, and references may go round in a circle
_FREE_DEPTH = 2  # the same, for values that have no schema


def items_at(text: str, at: int, closer: str, read: Callable[[int], tuple[T, int]]) -> tuple[list[T], int]:
    """What `read` finds between commas, and where the closer ends."""
    items: list[T] = []
    while not next_is(closer, text, at):
        item, at = read(at)
        items.append(item)
        at = at if next_is(closer, text, at) else after(",", text, at)
    return items, after(re.escape(closer), text, at)


def object_at(text: str, at: int, equals: str, closer: str, depth: int = 0) -> tuple[str, int]:
    """As JSON, from after its opener."""

    def member(at: int) -> tuple[tuple[str, str], int]:
        if bare := re.compile(rf"\s*({_KEY})").match(text, at):
            key, at = bare[1], bare.end()
        else:
            key, at = _value_at(text, at, depth + 1)
            key = string_of(key)
        value, at = _value_at(text, after(equals, text, at), depth + 1)
        return (key, value), at

    members, at = items_at(text, at, closer, member)
    if len(dict(members)) < len(members):
        raise ValueError("a key is repeated")
    return "{" + ", ".join(f"{to_json(key)}: {value}" for key, value in members) + "}", at


def _value_at(text: str, at: int, depth: int) -> tuple[str, int]:
    if depth > _json.MAX_DEPTH:
        raise ValueError("too deep")
    at = after("", text, at)
    if text.startswith(GEMMA_QUOTE, at):
        end = text.index(GEMMA_QUOTE, start := at + len(GEMMA_QUOTE))
        return to_json(text[start:end]), end + len(GEMMA_QUOTE)
    if text.startswith("{", at):
        return object_at(text, at + 1, ":", "}", depth)
    if text.startswith("[", at):
        values, at = items_at(text, at + 1, "]", lambda at: _value_at(text, at, depth + 1))
        return f"[{', '.join(values)}]", at
    if found := _STRING.match(text, at):
        return _as_json(found[0]), found.end()
    if found := _PYTHON_WORD.match(text, at):
        return _json.PYTHON_WORDS[found[0]], found.end()
    return _json.value_at(text, at)


def _as_json(string: str) -> str:
    with suppress(ValueError):
        json.loads(string)
        return string
    # Python keeps an unknown escape as it is, but with a warning.
    string = re.sub(r"\\(.)", lambda found: "\\" * (found[1] not in _ESCAPES) + found[0], string)
    try:
        return to_json(as_text("The string", ast.literal_eval(string)))
    except SyntaxError:
        raise ValueError("not a string") from None


def keywords(name: str, root: Schema) -> Part:
    """Python's `key=value, ...`, with values in JSON."""
    properties, required = _schemas.listed_parameters(name, root, "Python")
    if properties is None:
        return _separated(_tags.sequence(_tags.regex(_KEY + "="), _tags.json_value({})), ", ")
    members, budget = [], _schemas.Budget(name)
    for key, schema in properties.items():
        label = key if re.fullmatch(_KEY, key) else to_json(key)
        value = budget.spend(_tags.json_value(_schemas.standing_alone(schema, root)))
        members.append((_tags.sequence(_tags.literal(f"{label}="), value), key in required))
    return _members(members, ", ")


def gemma_object(name: str, root: Schema) -> Part:
    return _GemmaGrammar(root, _schemas.Budget(name)).of_branch(root, _NATIVE_DEPTH)


class _GemmaGrammar:
    """Gemma's own form for plain strings, arrays and objects. What has any other rule is JSON."""

    def __init__(self, root: Schema, budget: _schemas.Budget) -> None:
        self._root, self._budget = root, budget

    def of_value(self, schema: Any, depth: int) -> Part:
        return _tags.one_of(
            *(self.of_branch(branch, depth) for branch in _schemas.branches(schema, self._root))
        )

    def of_branch(self, branch: Any, depth: int) -> Part:
        if _schemas.is_plain_string(branch):
            words = [_tags.literal(GEMMA_QUOTE + word + GEMMA_QUOTE) for word in _schemas.words(branch)]
            return self._budget.spend(_tags.one_of(*words) if words else _gemma_string())
        schema = _schemas.mapping(branch)
        rules, kind = schema.keys() - _schemas.NOTES, schema.get("type")
        if not rules and branch is not False:
            return self._budget.spend(_any_gemma_value(_FREE_DEPTH))
        if (
            depth
            and kind == "array"
            and rules <= {"type", "items"}
            and isinstance(schema.get("items", {}), dict)
        ):
            item = self._budget.spend(self.of_value(schema.get("items", {}), depth - 1))
            return _tags.tag("[", _separated(item, ","), "]")
        if depth and kind == "object" and not _schemas.rules_between_members(schema):
            properties = _schemas.mapping(schema.get("properties"))
            if not properties and schema.get("additionalProperties", True):
                return self._budget.spend(_any_gemma_object(_any_gemma_value(_FREE_DEPTH)))
            if all(re.fullmatch(_KEY, key) for key in properties):
                return _tags.tag("{", self._of_members(properties, schema.get("required", []), depth), "}")
        return self._budget.spend(_tags.json_value(_schemas.standing_alone(branch, self._root)))

    def _of_members(self, properties: Schema, required: Sequence[str], depth: int) -> Part:
        members = [
            (
                _tags.sequence(_tags.literal(f"{key}:"), self.of_value(properties[key], depth - 1)),
                key in required,
            )
            for key in sorted(properties, key=str.lower)  # as Gemma's template writes them
        ]
        return self._budget.spend(_members(members, ","))


def _gemma_string() -> Part:
    return _tags.text_between(GEMMA_QUOTE, GEMMA_QUOTE)


def _any_gemma_value(depth: int) -> Part:
    scalars = ["number", "boolean", "null"]
    if not depth:
        return _tags.one_of(_gemma_string(), _tags.json_value({"type": [*scalars, "array", "object"]}))
    inner = _any_gemma_value(depth - 1)
    array = _tags.tag("[", _separated(inner, ","), "]")
    return _tags.one_of(_gemma_string(), _tags.json_value({"type": scalars}), array, _any_gemma_object(inner))


def _any_gemma_object(value: Part) -> Part:
    return _tags.tag("{", _separated(_tags.sequence(_tags.regex(_KEY + ":"), value), ","), "}")


def _separated(item: Part, separator: str) -> Part:
    return _tags.optional(_tags.one_or_more([_tags.tag("", item, "")], separator, several=True))


def _members(members: Sequence[tuple[Part, bool]], separator: str) -> Part:
    """In order, with separators between those that are there. Each comes with whether it is required."""

    def following(some: Sequence[tuple[Part, bool]]) -> list[Part]:
        joined = [(_tags.sequence(_tags.literal(separator), part), required) for part, required in some]
        return [part if required else _tags.optional(part) for part, required in joined]

    def at_least_one(some: Sequence[tuple[Part, bool]]) -> Part:
        """Halving keeps the grammar from growing with the square of their number."""
        if len(some) == 1:
            return some[0][0]
        left, right = some[: len(some) // 2], some[len(some) // 2 :]
        from_left = _tags.sequence(at_least_one(left), *following(right))
        return (
            from_left
            if any(required for _, required in left)
            else _tags.one_of(from_left, at_least_one(right))
        )

    if not members:
        return _tags.literal("")
    return (
        at_least_one(members)
        if any(required for _, required in members)
        else _tags.optional(at_least_one(members))
    )
