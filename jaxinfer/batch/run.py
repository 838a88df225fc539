"""Runs a batch file: checks what an earlier run wrote, then keeps the engine full until the input ends."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from jaxinfer.batch.input_file import InputFile
from jaxinfer.batch.output_file import OutputFile
from jaxinfer.batch.records import error_fields, make_stamp, result_fields
from jaxinfer.batch.tasks import Settings, Task
from jaxinfer.jobs import Job

if TYPE_CHECKING:
    from jaxinfer.client import Client

logger = logging.getLogger("jaxinfer")

# In samples for each of the engine's seats.
_SUBMITTED_PER_SEAT = 2
_HELD_PER_SEAT = 32  # finished ones too, which wait in memory behind a long one


def run_batch(source: InputFile, output: OutputFile, settings: Settings, load: Callable[[], Client]) -> int:
    """Returns the exit status: 1 if any record, old or new, is an error."""
    stamp = make_stamp(source.digest, asdict(settings))
    output.check_stamp(stamp)
    client = load()
    core = client.core
    stamp["fingerprint"] = core.fingerprint
    output.check_stamp(stamp)
    # A flag that this model cannot honour is one refusal, not an error for every item.
    settings.job(core, 0, {"prompt_token_ids": [0], "max_tokens": None})

    tasks = (settings.task(core, index, item) for index, item in enumerate(source))
    kept, errors, first_error = 0, 0, ""

    def count(task: Task) -> None:
        nonlocal errors, first_error
        if isinstance(task.outcome, str):
            errors += 1
            first_error = first_error or f"line {task.item.line}: {task.outcome}"

    for record, task in zip(output.whole_records(stamp, source.count), tasks, strict=False):
        _check_still_holds(record, task, output)
        count(task)
        kept += 1
    output.drop_torn_line()

    bar = tqdm(desc="Processed prompts", total=source.count, initial=kept, disable=None)
    with bar, closing(_finished_in_order(client, tasks)) as finished:
        for task in finished:
            if isinstance(task.outcome, Job):
                fields = result_fields(task.outcome.output())
            else:
                fields = error_fields(task.item, task.outcome)
            output.append({**stamp, "index": task.index_in_file, "id": task.id, **fields})
            count(task)
            bar.update()

    earlier = f", {kept} of them from an earlier run" if kept else ""
    logger.info(f"{output.path} has {source.count} records{earlier}. The input was read as {source.format}.")
    if errors:
        logger.error(f"error: {errors} of {source.count} items failed. The first is on {first_error}")
    return 1 if errors else 0


def _check_still_holds(record: dict[str, Any], task: Task, output: OutputFile) -> None:
    """Refuses a record that this run would not have written.

    The engine's limits are not in the stamp, because a pool's size must change no byte of the results.
    """
    if isinstance(task.outcome, str):
        holds = record.get("error") == task.outcome
        if holds and record.get("line") != task.item.line:
            raise output.mismatch("from an input with other line numbers. Resume with the same --input")
    else:
        first = task.outcome.samples[0]
        room = first.max_length - first.prompt_length
        try:
            holds = "error" not in record and all(
                len(sample["token_ids"]) == room
                or (len(sample["token_ids"]) < room and sample["finish_reason"] == "stop")
                for sample in record["outputs"]
            )
        except (KeyError, TypeError):
            raise output.damaged(task.index_in_file + 1) from None
    if not holds:
        raise output.mismatch(
            f"under limits that gave another record for line {task.item.line} of the input. "
            "Resume with the same max_model_len, max_logprobs and KV pool"
        )


def _finished_in_order(client: Client, tasks: Iterator[Task]) -> Generator[Task]:
    seats = client.core.layout.limits.seats
    window: deque[Task] = deque()
    running: list[Job] = []
    held = 0
    try:
        while True:
            running = [job for job in running if not job.finished]
            fresh, submitted = [], sum(len(job.samples) for job in running)
            while submitted < _SUBMITTED_PER_SEAT * seats and held < _HELD_PER_SEAT * seats:
                if (task := next(tasks, None)) is None:
                    break
                window.append(task)
                held += _size(task)
                if isinstance(task.outcome, Job):
                    fresh.append(task.outcome)
                    submitted += _size(task)
            if not window:
                return
            if fresh:
                running += fresh
                client.submit(fresh)
            if running:
                client.step()
            while window and (isinstance(head := window[0].outcome, str) or head.finished):
                held -= _size(window[0])
                yield window.popleft()
    finally:
        client.worker.start(client.core.abort, running)


def _size(task: Task) -> int:
    return len(task.outcome.samples) if isinstance(task.outcome, Job) else 1
