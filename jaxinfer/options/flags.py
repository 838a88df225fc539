"""The commands' parser, and the engine's options as flags. It imports no JAX."""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Collection
from dataclasses import fields
from fractions import Fraction
from typing import Any, NoReturn

from jaxinfer.options import vllm_names
from jaxinfer.options.engine import LACKING, EngineOptions

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VLLM_ONLY = [name for name in LACKING if not hasattr(EngineOptions, name)]
_LENGTHS = ("max_model_len", "max_num_batched_tokens")
_ALIASES = {
    "compilation_config": ["-cc"],
    "data_parallel_size": ["-dp"],
    "decode_context_parallel_size": ["-dcp"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "pipeline_parallel_size": ["-pp"],
    "speculative_config": ["-sc"],
    "tensor_parallel_size": ["-tp"],
}


def flag_name(option: str) -> str:
    return "--" + option.replace("_", "-")


class Parser(argparse.ArgumentParser):
    """Takes underscores for hyphens in flags, and reports an error in one line."""

    def __init__(self, prog: str | None = None, description: str | None = None, **options: Any) -> None:
        # An abbreviation that works today would change its meaning with the next new flag.
        options.setdefault("allow_abbrev", False)
        super().__init__(prog, description=description, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([self._hyphenated(word) for word in words], namespace)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        if unknown and not unknown[0].startswith("-"):
            self.error(f"{unknown[0]!r} belongs to no flag. Put quotes around a value that has spaces.")
        if unknown:
            self.error(self._why_unknown(unknown[0].partition("=")[0]))
        return parsed

    def _why_unknown(self, flag: str) -> str:
        stem, dot, _ = flag.partition(".")
        if dot and self._hyphenated(stem) in self._option_string_actions:
            return f"This command does not support vLLM's dotted flags. Give {stem} one JSON object."
        name = stem.removeprefix("--").replace("-", "_").removeprefix("no_")
        if vllm_names.is_among(stem, vllm_names.SHORT_FLAGS) or vllm_names.is_among(
            name, vllm_names.ENGINE + vllm_names.SERVER
        ):
            return f"This command does not support vLLM's flag {flag}. Leave it out."
        close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.75)
        return f"Unknown flag {flag}." + (f" Did you mean {close[0]}?" if close else "")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}{'' if message.endswith(('.', '?')) else '.'} See --help.\n")

    def _hyphenated(self, word: str) -> str:
        name, equals, value = word.partition("=")
        # As a flag of its own, -q would claim any text that begins so.
        name = (
            "--quantization"
            if name == "-q" and name not in self._option_string_actions
            else name.replace("_", "-")
        )
        return name + equals + value if name in self._option_string_actions else word


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Adds --model and a flag for each engine option. A flag that is not given reads as None."""
    group = parser.add_argument_group(
        "engine", "vLLM's flags that change nothing here, such as --enforce-eager, are accepted too."
    )
    group.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    for option in fields(EngineOptions):
        if option.name in without:
            continue
        rules, flags = option.metadata, _spellings(option.name)
        description = rules["help"] + ("" if option.default is None else f" (default: {option.default})")
        if rules["kind"] is object:
            _add_loose_flag(group, option.name, description)
        elif rules["kind"] is bool:
            group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=description)
        elif rules["kind"] in (dict, list):
            group.add_argument(*flags, type=_json_or_text, metavar="JSON", help=description)
        elif option.name in _LENGTHS:
            group.add_argument(
                *flags, type=_length, metavar="N", help=f"{description}; 1k is 1000, and 1K 1024"
            )
        else:
            choices = "|".join(map(str, rules["choices"]))
            metavar = choices or {int: "N", float: "X", str: "NAME"}[rules["kind"]]
            group.add_argument(*flags, type=rules["kind"], metavar=metavar, help=description)
    for name in _VLLM_ONLY:
        if name not in without:
            _add_loose_flag(group, name, argparse.SUPPRESS)


def _spellings(name: str) -> list[str]:
    return [flag_name(name), *_ALIASES.get(name, ())]


def _add_loose_flag(group: Any, name: str, description: str) -> None:
    """A switch that may have a value too."""
    if flag_name(name) not in group._option_string_actions:  # or the command gives it a meaning of its own
        group.add_argument(*_spellings(name), nargs="?", const=True, type=_json_or_text, help=description)
    group.add_argument(
        flag_name(f"no_{name}"), action="store_false", dest=name, default=None, help=argparse.SUPPRESS
    )


def _length(word: str) -> int:
    """As in vLLM, a small letter is a power of 1000, and a capital one of 1024."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])|(\d+)([KMG])", word):
        number, unit = filter(None, found.groups())
        return int(Fraction(number) * (1000 if unit.islower() else 1024) ** ("kmg".index(unit.lower()) + 1))
    try:
        return -1 if word.lower() == "auto" else int(word)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a length like 4096, 25.6k or 32K, but got {word!r}"
        ) from None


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
