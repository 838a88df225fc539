"""The flags with which a command names adapters for its items."""

import argparse

from jaxinfer.batch.tasks import UNNAMED, UNNAMED_LABEL
from jaxinfer.instance.adapter_files import read_contents
from jaxinfer.lora import LoRARequest
from jaxinfer.lora.flags import check_names, lora_module
from jaxinfer.options.flags import Parser
from jaxinfer.replicas.adapters import SharedAdapters


def add_adapter_flags(parser: Parser) -> None:
    group = parser.add_argument_group("adapters", "Either flag turns on --enable-lora.")
    group.add_argument(
        "--lora", metavar="PATH|NAME", help="the adapter: a PEFT folder, a hub name or one of --lora-modules"
    )
    group.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        type=lora_module,
        default=[],
        metavar="NAME=PATH",
        help='adapters that an item may name as its "lora"',
    )


def read_adapters(args: argparse.Namespace) -> tuple[SharedAdapters, str | None]:
    """All that the flags name, and the name of the one for items that choose none."""
    check_names(args.lora_modules)
    named, lora = {module.name: module for module in args.lora_modules}, args.lora
    if lora is not None and lora not in named:
        named[UNNAMED], lora = LoRARequest(UNNAMED_LABEL, 1, lora), UNNAMED
    return SharedAdapters.of({name: read_contents(x, args.download_dir) for name, x in named.items()}), lora
