"""Result format 1 is frozen: a change that fails here needs a new format number."""

import math
import shutil
from dataclasses import asdict
from pathlib import Path

from jaxinfer import CompletionOutput, Logprob, RequestOutput
from jaxinfer.batch.input_file import InputFile
from jaxinfer.batch.output_file import OutputFile
from jaxinfer.batch.records import encode, error_fields, make_stamp, result_fields
from jaxinfer.batch.tasks import Settings
from jaxinfer.jobs import derive_seed

SAMPLE = Path(__file__).parents[1] / "samples" / "results-v1"


def sample_stamp():
    settings = Settings({"max_tokens": 1, "logprobs": 2}, chat=False, seed=0)
    stamp = make_stamp(InputFile(SAMPLE / "in.jsonl").digest, asdict(settings))
    return stamp | {"fingerprint": "0123456789abcdef"}


def sample_bytes():
    _, bad = InputFile(SAMPLE / "in.jsonl")
    logprobs = [{9: Logprob(0.0, 1, "é"), 0: Logprob(-math.inf, 2, "\u2028")}]
    sample = CompletionOutput(0, "é", [9], 0.0, logprobs, "length")
    result = RequestOutput("5", "Caf", [3, 4], None, [sample], True, 16, derive_seed(0, 0), "")
    first = sample_stamp() | {"index": 0, "id": "a"} | result_fields(result)
    second = sample_stamp() | {"index": 1, "id": 2} | error_fields(bad, "The prompt is empty.")
    return encode(first) + encode(second)


def test_format_1_is_still_written():
    assert sample_bytes() == (SAMPLE / "out.jsonl").read_bytes()


def test_format_1_is_still_read(tmp_path):
    path = Path(shutil.copy(SAMPLE / "out.jsonl", tmp_path))
    with OutputFile(path, SAMPLE / "in.jsonl", resume=True) as output:
        output.check_stamp(sample_stamp())
        result, error = output.whole_records(sample_stamp(), most=2)
    assert result["outputs"][0]["logprobs"][0]["0"] == {"logprob": None, "rank": 2, "decoded_token": "\u2028"}
    assert (error["id"], error["line"]) == (2, 3)
