"""The command: python -m jaxinfer.diff, which says why two files of results differ. It imports no JAX."""

import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from jaxinfer.batch.comparison import Comparison, reseeded, run_differences
from jaxinfer.batch.records import Record
from jaxinfer.batch.result_file import ResultFile, pairs
from jaxinfer.options.flags import Parser
from jaxinfer.system.command import run_command

SAME, DIFFERENT, TROUBLE = range(3)
SHOWN_ITEMS = 20
SHOWN_FINDINGS = 8  # for one item, which may have thousands of samples


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        "python -m jaxinfer.diff",
        "Say how two files of results differ, and at which token each item parts.",
        epilog="The exit status is 0 if they are the same, 1 if they differ, and 2 if one cannot be read.",
    )
    parser.add_argument("a", type=Path, metavar="A", help="a file that generate wrote with --output")
    parser.add_argument("b", type=Path, metavar="B", help="another")
    parser.add_argument("--all", action="store_true", help=f"show every item, not the first {SHOWN_ITEMS}")
    args = parser.parse_args(argv)
    try:
        return _compare(ResultFile(args.a), ResultFile(args.b), args.all)
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return TROUBLE


def _compare(a: ResultFile, b: ResultFile, show_all: bool) -> int:
    print(f"A is {a.path}, and B is {b.path}.")
    causes = list(run_differences(a.first, b.first)) if a.first and b.first else []
    for cause in causes:
        print(cause)

    comparison = Comparison(a.first, b.first)
    paired = parted = other_seeds = hidden = 0
    lone = {"A": _Lone(), "B": _Lone()}
    for one, other in tqdm(pairs(a, b), "Comparing", unit=" items", delay=1, leave=False, disable=None):
        if not (one and other):
            lone["A" if one else "B"].add(one or other or {})
            continue
        paired += 1
        try:
            findings = comparison.findings(one, other)
        except (KeyError, TypeError, IndexError, AttributeError):  # format 1 has no checksum
            raise ValueError(f"A record of {_name(one)} has been damaged or edited. Run it again.") from None
        parted, other_seeds = parted + bool(findings), other_seeds + reseeded(one, other)
        if findings and (show_all or parted <= SHOWN_ITEMS):
            shown = findings if show_all else findings[:SHOWN_FINDINGS]
            moved = "" if one["index"] == other["index"] else f", which is item {other['index']} in B"
            tqdm.write(f"{_name(one)}{moved}:\n" + textwrap.indent("\n".join(shown), "    "))
            hidden += len(findings) - len(shown)
        else:
            hidden += len(findings)

    if hidden:
        print(f"Pass --all to see {_count(hidden, 'more difference')}.")
    for remark in (*_faults("A", a), *_faults("B", b)):
        print(remark)
    for side, only in lone.items():
        if only.count:
            print(f"Only {side} has {only.first}{f' and {only.count - 1} more' * (only.count > 1)}.")
    if other_seeds:
        print(f"Seeds differ for {_count(other_seeds, 'item')}.")
    if parted:
        print(f"Results differ for {parted} of the {_count(paired, 'item')} that both have.")
    elif paired:
        print(f"Results are the same for the {_count(paired, 'item')} that both have.")
    else:
        print("No item is in both.")
    if comparison.lacked_logprobs:
        print("To see both logprobs, and where they first move, make both files with --logprobs 0.")
    if parted and not causes:
        print(
            "The input, the settings and the fingerprint are the same. Unless max_model_len, max_logprobs or "
            "the KV pool ended an output or refused an item, the contract failed: check with verify --input."
        )
    if a.damaged or b.damaged:
        return TROUBLE
    return DIFFERENT if causes or parted or other_seeds or any(only.count for only in lone.values()) else SAME


class _Lone:
    """The items that only one file has."""

    count, first = 0, ""

    def add(self, record: Record) -> None:
        self.count, self.first = self.count + 1, self.first or _name(record)


def _faults(side: str, file: ResultFile) -> Iterator[str]:
    if file.is_torn:
        yield f"{side} ends in a torn line, which is left out. Finish its run with --resume."
    if file.damaged:
        yield (
            f"{side} has {_count(file.damaged, 'damaged or edited line')}, left out here. "
            f"The first is line {file.first_damaged_line}."
        )


def _name(record: Record) -> str:
    item_id = json.dumps(record["id"], ensure_ascii=False)
    return f"item {record['index']}" + ("" if record["id"] is None else f" (id {item_id:.80})")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


if __name__ == "__main__":
    run_command(main)
