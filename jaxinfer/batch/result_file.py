"""Reads result files as people keep them, unfinished or saved again, and pairs the records of two."""

import io
import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, zip_longest
from pathlib import Path

from jaxinfer.batch.records import FORMATS, STAMP, Record, encode

_START = re.compile(r'\{\s*"format"\s*:\s*(\d{1,9})')
_ENDING = re.compile(r'"checksum": "[0-9a-f]{8}"\}$')
_START_CHARS = 2**10

Pair = tuple[Record | None, Record | None]


class ResultFile:
    """Its records are read once, one at a time, so it may be a pipe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged, self.first_damaged_line, self.is_torn = 0, 0, False
        self._records = self._read()
        self.first = next(self._records, None)

    def __iter__(self) -> Iterator[Record]:
        return chain([self.first] if self.first else [], self._records)

    def _read(self) -> Iterator[Record]:
        stamp = None
        for number, line in self._lines():
            if (record := _sound_record(line)) is None:
                if line.endswith("\n") or not _may_begin_a_record(line) or _ENDING.search(line):
                    self.damaged, self.first_damaged_line = (
                        self.damaged + 1,
                        self.first_damaged_line or number,
                    )
                else:
                    self.is_torn = True
                continue
            stamp = stamp or [record[name] for name in STAMP]
            if [record[name] for name in STAMP] != stamp:
                raise ValueError(
                    f"Line {number} of {self.path} is from another run than the lines before it. "
                    "Give each run a file of its own."
                )
            yield record

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open("rb") as raw:
                encoding = json.detect_encoding(raw.peek(4)[:4])
                # A line that is torn inside a character must not spoil those before it.
                with io.TextIOWrapper(raw, encoding, errors="replace") as text:
                    # A foreign file may be one huge line, so its start is checked first.
                    number = 1
                    while (start := text.readline(_START_CHARS)).isspace():
                        number += start.endswith("\n")
                    self._check_start(start)
                    first = start if start.endswith("\n") else start + text.readline()
                    lines = enumerate(chain([first], text), number)
                    yield from ((number, line) for number, line in lines if line.strip())
        except OSError as error:
            raise ValueError(f"Cannot read {self.path}: {error.strerror}. Name a file of results.") from None

    def _check_start(self, start: str) -> None:
        if not _may_begin_a_record(start):
            raise ValueError(
                f"{self.path} does not hold jaxinfer's results, one record a line. "
                "Name a file that generate wrote with --output."
            )
        if (found := _START.match(start.lstrip())) and int(found[1]) not in FORMATS:
            raise ValueError(f"{self.path} is in result format {found[1]}. Use the jaxinfer that wrote it.")


def _may_begin_a_record(line: str) -> bool:
    return bool(_START.match(line.lstrip())) or '{"format": '.startswith(line)


def _sound_record(line: str) -> Record | None:
    """The checksum is that of the record as we spell it, so other spaces and escapes are no damage."""
    try:
        record = json.loads(line.removeprefix("\ufeff"))
        if not {*STAMP, "index", "id", "seed"} <= record.keys():
            return None
        if type(record["index"]) is not int or not 0 <= record["index"] < 2**63:
            return None
        if record["format"] == 1 and "checksum" not in record:
            return record
        checksum = record.pop("checksum")
        return record if encode(record).endswith(f'"checksum": "{checksum}"}}\n'.encode()) else None
    except (ValueError, RecursionError, AttributeError, KeyError):
        return None


def pairs(a: ResultFile, b: ResultFile) -> Iterator[Pair]:
    """Each record with the other file's for the same item, or with None.

    One input's items are known by their places. Otherwise they are known by their ids, then by their prompts,
    and last by their places. Records that wait for a partner lie in a temporary file.
    """
    same_input = a.first and b.first and a.first["input_digest"] == b.first["input_digest"]

    def key_of(record: Record) -> str:
        if same_input:
            return str(record["index"])
        prompt = record.get("prompt_token_ids") if record["id"] is None else None
        return json.dumps([record["id"], prompt], sort_keys=True)

    try:
        with closing(sqlite3.connect("")) as database:
            unpaired = _Unpaired(database)
            for one, other in zip_longest(a, b):
                if one and other and not unpaired.count and key_of(one) == key_of(other):
                    yield one, other
                    continue
                for side, record in enumerate((one, other)):
                    if record and (pair := unpaired.meet(side, key_of(record), record)):
                        yield pair
            yield from unpaired.by_place()
    except sqlite3.Error as error:
        raise ValueError(f"Cannot write a temporary file ({error}). Set TMPDIR to a roomy folder.") from None


class _Unpaired:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self.count = database, 0
        database.execute("CREATE TABLE unpaired (side, key, place, record)")
        database.execute("CREATE INDEX by_key ON unpaired (side, key)")
        database.execute("CREATE INDEX by_place ON unpaired (place, side)")

    def meet(self, side: int, key: str, record: Record) -> Pair | None:
        """Pairs it with the other side's oldest record of this key, or else keeps it."""
        execute = self._database.execute
        oldest = "SELECT rowid, record FROM unpaired WHERE side = ? AND key = ? ORDER BY rowid LIMIT 1"
        if (found := execute(oldest, (1 - side, key)).fetchone()) is None:
            row = side, key, record["index"], json.dumps(record)
            execute("INSERT INTO unpaired VALUES (?, ?, ?, ?)", row)
            self.count += 1
            return None
        execute("DELETE FROM unpaired WHERE rowid = ?", found[:1])
        self.count -= 1
        return (json.loads(found[1]), record) if side else (record, json.loads(found[1]))

    def by_place(self) -> Iterator[Pair]:
        """What is left. Two records at one place, neither with an id, are an item that was edited."""
        held: Record | None = None  # of the first file
        for side, text in self._database.execute("SELECT side, record FROM unpaired ORDER BY place, side"):
            record = json.loads(text)
            if held and side and (held["index"], held["id"], record["id"]) == (record["index"], None, None):
                yield held, record
            else:
                if held:
                    yield held, None
                if side:
                    yield None, record
            held = None if side else record
        if held:
            yield held, None
