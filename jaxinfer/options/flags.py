"""The commands' parser, and the engine's options as flags. It imports no JAX."""

import argparse
import difflib
import json
import sys
from dataclasses import fields
from typing import Any, NoReturn

from jaxinfer.options.engine import LACKING, EngineOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VLLM_ONLY = [name for name in LACKING if not hasattr(EngineOptions, name)]


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Takes underscores for hyphens in flags, and reports an error in one line."""

    def __init__(self, prog: str | None = None, description: str | None = None, **options: Any) -> None:
        # An abbreviation that works today would change its meaning with the next new flag.
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        parsed, unknown = self.parse_known_args([self._hyphenated(word) for word in words], namespace)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces.")
        if unknown:
            name = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.75)
            self.error(f"Unknown flag {name}." + (f" Did you mean {close[0]}?" if close else ""))
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}{'' if message.endswith(('.', '?')) else '.'} See --help.\n")

    def _hyphenated(self, word: str) -> str:
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        return name + equals + value if name in self._option_string_actions else word


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --model and a flag for each engine option. A flag that is not given reads as None."""
    group = parser.add_argument_group(
        "engine", "vLLM's flags that change nothing here, such as --enforce-eager, are accepted too."
    )
    group.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    for option in fields(EngineOptions):
        rules = option.metadata
        description = rules["help"] + ("" if option.default is None else f" (default: {option.default})")
        if rules["kind"] is object:
            _add_loose_flag(group, option.name, description)
        elif rules["kind"] is bool:
            group.add_argument(
                flag_name(option.name), action=argparse.BooleanOptionalAction, help=description
            )
        elif rules["kind"] in (dict, list):
            group.add_argument(flag_name(option.name), type=_json_or_text, metavar="JSON", help=description)
        else:
            choices = "|".join(map(str, rules["choices"]))
            metavar = choices or {int: "N", float: "X", str: "NAME"}[rules["kind"]]
            group.add_argument(flag_name(option.name), type=rules["kind"], metavar=metavar, help=description)
    for name in _VLLM_ONLY:
        _add_loose_flag(group, name, argparse.SUPPRESS)


def _add_loose_flag(group: Any, name: str, description: str) -> None:
    """A switch that may have a value too."""
    group.add_argument(flag_name(name), nargs="?", const=True, type=_json_or_text, help=description)
    group.add_argument(
        flag_name(f"no_{name}"), action="store_false", dest=name, default=None, help=argparse.SUPPRESS
    )


def _json_or_text(word: str) -> Any:
    try:
        return json.loads(word)
    except ValueError:
        return word


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The engine flags that were given, checked, for `LLM(args.model, **options)`."""
    names = [option.name for option in fields(EngineOptions)]
    given = {name: value for name in (*names, *_VLLM_ONLY) if (value := getattr(args, name)) is not None}
    EngineOptions.parse(given)
    return {name: given[name] for name in names if name in given}
