"""The `jaxinfer` command. It starts each subcommand by its module's name, and so imports none of them."""

import argparse
import runpy
import sys

from jaxinfer import __version__

_COMMANDS = {
    "generate": ("jaxinfer.generate", "answer one prompt, or a file of them"),
    "chat": ("jaxinfer.chat", "talk with a model"),
    "serve": ("jaxinfer.serve", "serve a model through OpenAI's HTTP API"),
    "convert": ("convert", "convert or quantise a checkpoint"),
    "verify": ("jaxinfer.verify", "check that no disturbance changes a bit"),
    "eval": ("jaxinfer.eval", "run lm-eval"),
    "diff": ("jaxinfer.diff", "say why two result files differ"),
}


def main() -> None:
    parser = argparse.ArgumentParser("jaxinfer", description="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if command := parser.parse_args(sys.argv[1:2]).command:
        del sys.argv[1]
        runpy.run_module(_COMMANDS[command][0], run_name="__main__", alter_sys=True)
    else:
        parser.print_help()


if __name__ == "__main__":
    main()
