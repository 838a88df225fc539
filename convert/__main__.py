"""The command: python -m convert SOURCE TARGET [--revision R]."""

import argparse
import logging
import os
import signal
import sys


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m convert", description="Write a model as an Orbax checkpoint that jaxinfer loads."
    )
    parser.add_argument("source", metavar="SOURCE", help="a hub name or a checkpoint folder")
    parser.add_argument("target", metavar="TARGET", help="a new or empty folder")
    parser.add_argument("--revision", help="a branch, tag or commit, if SOURCE is a hub name")
    args = parser.parse_args()

    # Orbax starts JAX, which would otherwise claim most of a GPU that conversion does not use.
    os.environ["JAX_PLATFORMS"] = "cpu"
    # Orbax logs warnings about a healthy save, and a traceback for each error that it also raises.
    logging.disable(logging.ERROR)
    # Clean up after `kill` as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from convert.conversion import convert

        convert(args.source, args.target, args.revision)
    except ValueError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
