"""Finds a script by name, and holds the flags and the output that scripts share. It imports no engine."""

import ast
import json
import sys
from argparse import ArgumentParser, ArgumentTypeError
from importlib import import_module, resources
from pathlib import Path
from typing import Any

SHAPES = Path(__file__).with_name("shapes")


def dispatch(package: str, modules: dict[str, str]) -> None:
    """Imports only the module that the first word names. The others' docstrings are read from their text."""
    parser = ArgumentParser(f"python -m {package}", epilog="NAME --help lists its flags.")
    names = parser.add_subparsers(dest="name", metavar="NAME", required=True)
    for name, module in modules.items():
        text = ast.get_docstring(ast.parse((resources.files(package) / f"{module}.py").read_bytes())) or ""
        names.add_parser(name, help=text.splitlines()[0], description=text)
    name = parser.parse_args(sys.argv[1:2]).name
    del sys.argv[1]  # the rest is for that module's parser
    import_module(f"{package}.{modules[name]}").main(names.choices[name])


def positive(word: str) -> int:
    if int(word) < 1:
        raise ArgumentTypeError("expected at least 1")
    return int(word)


def shape(word: str) -> Path:
    for folder in (SHAPES / word, Path(word)):
        if (folder / "config.json").is_file():
            return folder
    names = ", ".join(sorted(path.name for path in SHAPES.iterdir() if not path.name.startswith("eagle")))
    raise ArgumentTypeError(f"expected a folder with a config.json, or one of {names}")


def add_shape_flag(parser: ArgumentParser) -> None:
    text = "for random weights: a name in scripts/shapes, or a folder (default: %(default)s)"
    parser.add_argument("--shape", type=shape, default="llama-3.1-8b", help=text)


def report(workload: str, **figures: Any) -> None:
    """One line of JSON, with every float rounded."""
    line = json.loads(json.dumps({"workload": workload} | figures), parse_float=lambda x: round(float(x), 3))
    print(json.dumps(line), flush=True)
