import copy
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from jaxinfer.batch.records import encode
from jaxinfer.diff import main

SAMPLES = Path(__file__).parents[1] / "samples"
V1, V2 = (SAMPLES / f"results-v{format}" / "out.jsonl" for format in (1, 2))
RESULT, ERROR = (
    {k: v for k, v in json.loads(x).items() if k != "checksum"} for x in V2.read_bytes().splitlines()
)
ITEMS = [{"id": name, "prompt": f"About {name}", "ignore_eos": True} for name in "abc"]


@pytest.fixture
def diff(tmp_path, capsys):
    """Takes paths, bytes or lists of records, and gives the status and what was printed."""

    def diff(a, b, *flags):
        paths = []
        for name, content in ("a.jsonl", a), ("b.jsonl", b):
            if not isinstance(content, Path):
                data = content if isinstance(content, bytes) else b"".join(map(encode, content))
                (content := tmp_path / name).write_bytes(data)
            paths.append(str(content))
        capsys.readouterr()
        return main([*paths, *flags]), "".join(capsys.readouterr())

    return diff


@pytest.fixture
def results(run, tmp_path):
    def results(*flags, items=ITEMS):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("\n".join(map(json.dumps, items)))
        output.unlink(missing_ok=True)
        run(source, output, *flags)
        return output.read_bytes()

    return results


def samples_of(content, index=0):
    return json.loads(content.splitlines()[index])["outputs"]


def record(index=0, tokens=(9,), **fields):
    """A result with no logprobs."""
    sample = RESULT["outputs"][0] | {"token_ids": [*tokens], "logprobs": None, "cumulative_logprob": None}
    return RESULT | {"index": index, "id": None, "outputs": [sample]} | fields


def test_another_seed_is_named_with_the_first_token_and_both_logprobs(results, diff):
    a, b = results("--logprobs", 0), results("--logprobs", 0, "--seed", 1)
    status, said = diff(a, b)
    assert status == 1 and "The settings differ: --seed (0 in A, 1 in B)." in said
    seeds = [json.loads(content.splitlines()[0])["seed"] for content in (a, b)]
    (one,), (other,) = samples_of(a), samples_of(b)
    at = next(i for i in range(8) if one["token_ids"][i] != other["token_ids"][i])
    shown = [
        f"{token} {entry['decoded_token']!r} (logprob {entry['logprob']})"
        for sample in (one, other)
        for token, entry in sample["logprobs"][at].items()
    ]
    assert (
        f'item 0 (id "a"):\n    seed ({seeds[0]} in A, {seeds[1]} in B)\n'
        f"    output token {at}: {shown[0]} in A, {shown[1]} in B\nitem 1"
    ) in said
    assert "Results differ for 3 of the 3 items" in said and "--logprobs 0" not in said
    assert diff(a, results("--logprobs", 0))[0] == 0


def test_a_part_of_the_fingerprint_is_named_and_logprobs_count_under_equal_tokens(results, diff):
    flags = ["--logprobs", 0, "--prompt-logprobs", 0]
    status, said = diff(results(*flags), results(*flags, "--logprobs-mode", "raw_logits"))
    assert status == 1
    assert "The fingerprints differ: logprobs_mode ('raw_logprobs' in A, 'raw_logits' in B)." in said
    assert said.count("    prompt token 1 is ") == said.count("    output token 0 is ") == 3
    assert said.count("in both, but its logprob is ") == 6 and "cumulative" not in said


def test_without_logprobs_it_says_how_to_get_them(results, diff):
    status, said = diff(results(), results("--temperature", 0))
    assert status == 1 and "--temperature (unset in A, 0.0 in B)" in said
    assert "output token" in said and "make both files with --logprobs 0" in said


def test_asking_for_more_logprobs_or_samples_is_no_parting(results, diff):
    for flags in ["--logprobs", 0], []:
        status, said = diff(results(*flags), results("--logprobs", 2))
        assert status == 1 and "Results are the same for the 3 items" in said
    _, said = diff(results(), results("--n", 2))
    assert said.count("    n (1 in A, 2 in B)") == 3 and "output token" not in said


def test_a_shorter_output_parts_at_its_end(results, diff):
    a = results()
    _, said = diff(a, results("--max-tokens", 3))
    assert f"output token 3: {samples_of(a)[0]['token_ids'][3]} in A, the end in B" in said


def test_a_reordered_input_is_paired_by_id_or_by_prompt(results, diff):
    for items in ITEMS, [item | {"id": None} for item in ITEMS]:
        status, said = diff(*(results("--temperature", 0, items=order) for order in (items, items[::-1])))
        assert status == 1 and "The inputs differ" in said and "Results are the same for the 3 items" in said
        assert "Seeds differ for 2 items." in said
    _, said = diff(results(), results(items=ITEMS[::-1]))  # a seed comes from an item's place
    assert 'item 0 (id "a"), which is item 2 in B:\n    seed (' in said and "2 of the 3 items" in said


def test_an_edited_input_parts_in_the_prompt(diff):
    a = [record(0), record(1, prompt_token_ids=[1, 2]), record(2, id="old"), record(3, id=7), record(4, id=7)]
    b = [record(0), record(1, prompt_token_ids=[1, 5]), record(2, id=7), record(3, id=7), record(4, id="new")]
    _, said = diff(a, [item | {"input_digest": "other"} for item in b])
    assert "item 1:\n    prompt token 1: 2 in A, 5 in B\n" in said and "1 of the 4 items" in said
    assert 'Only A has item 2 (id "old").' in said and 'Only B has item 4 (id "new").' in said


@pytest.mark.parametrize(
    ("path", "value", "finding"),
    [
        (
            ("logprobs", 0, "9", "logprob"),
            -0.0,
            "token 0 is 9 in both, but its logprob is 0.0 in A, -0.0 in B",
        ),
        (("logprobs", 0, "0", "logprob"), -7.5, "the logprob of 0 there is null in A, -7.5 in B"),
        (("logprobs", 0, "9", "rank"), 2, "its rank is 1 in A, 2 in B"),
        (("logprobs", 0), {"9": RESULT["outputs"][0]["logprobs"][0]["9"]}, "only A lists 0 '\\u2028'"),
        (("text",), "e", "text ('é' in A, 'e' in B)"),
        (("stop_reason",), "kv_pool", "stop_reason (None in A, 'kv_pool' in B)"),
        (("later_field",), 1, "later_field (unset in A, 1 in B)"),
    ],
)
def test_any_change_to_a_sample_counts(diff, path, value, finding):
    a = RESULT | {"outputs": RESULT["outputs"] * 2}
    holder = changed = copy.deepcopy(a["outputs"][1])
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    status, said = diff([a], [a | {"outputs": [a["outputs"][0], changed]}])
    assert status == 1 and finding in said and "sample 1, " in said and "sample 0" not in said
    assert "verify --input" in said


def test_errors_are_compared(diff):
    status, said = diff([RESULT, ERROR], [RESULT, record(1, id=2)])
    assert status == 1 and "    an error in A: The prompt is empty.\n    a result in B" in said
    assert diff([ERROR], [ERROR | {"error": "Too long."}])[0] == 1
    assert diff([ERROR], [ERROR | {"line": 9}])[0] == 0


def test_format_1_compares_without_the_parts(diff):
    assert diff(V1, V1)[0] == diff(V1, V2)[0] == diff(V2, V1)[0] == 0
    other = V1.read_bytes().replace(b"0123456789abcdef", b"f" * 16).replace(b"438f", b"0000")
    status, said = diff(other, V2)
    assert status == 1 and said.count("format 1 does not say which") == 2
    status, said = diff(V1, V1.read_bytes().replace(b'"logprob": 0.0', b'"logprob": -0.5'))
    assert status == 1 and "its logprob is 0.0 in A, -0.5 in B" in said


@pytest.mark.parametrize("sample", [V1, V2])
def test_a_file_that_was_saved_again_is_the_same(diff, sample):
    text = sample.read_text("utf-8")
    for content in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        ("\n" + text.replace("\n", " \n\n")).encode(),
        text.rstrip().encode(),
        "\n".join(json.dumps(json.loads(x), separators=(",", ":")) for x in text.splitlines()).encode(),
    ):
        status, said = diff(sample, content)
        assert status == 0 and "the same for the 2 items" in said


@pytest.mark.parametrize("sample", [V1, V2])
def test_a_file_cut_anywhere_is_unfinished_and_not_damaged(diff, sample):
    whole = sample.read_bytes()
    first = whole.index(b"\n")
    for cut in (0, 1, 11, 12, whole.index("é".encode()) + 1, first - 1, first, first + 1, first + 5, -2):
        status, said = diff(sample, whole[:cut])
        assert status == 1 and "Only A has item" in said
        assert ("B ends in a torn line" in said) == (cut not in (0, first, first + 1))


def test_damage_is_trouble_and_the_rest_is_still_compared(diff):
    a, b = ([encode(record(i, [token if i == 2 else 9])) for i in range(4)] for token in (5, 6))
    b[1], b[3] = b[1].replace(b"[9]", b"[8]"), b[3].replace(b"[9]", b"[8]").rstrip()
    status, said = diff(b"".join(a), b"".join(b))
    assert status == 2 and "B has 2 damaged or edited lines, left out here. The first is line 2." in said
    assert "item 2:\n    output token 0: 5 in A, 6 in B" in said and "item 1:" not in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAMPLES / "missing", "No such file"),
        (SAMPLES, "Is a directory"),
        (SAMPLES / "results-v1" / "in.jsonl", "does not hold jaxinfer's results"),
        (SAMPLES / "kv-v1.safetensors", "does not hold jaxinfer's results"),
        (V2.read_bytes().replace(b'"format": 2', b'"format": 3'), "result format 3"),
        ([RESULT, ERROR | {"fingerprint": "other"}], "is from another run"),
        (V1.read_bytes().replace(b'"token_ids"', b'"tokens"'), "damaged or edited"),
        (b'{"format": 1, "rows": []}\n', "damaged or edited"),
    ],
    ids=range(8),
)
def test_trouble_has_status_2(diff, content, message):
    for files in (V2, content), (content, V2):
        status, said = diff(*files)
        assert status == 2 and message in said


def test_many_differences_are_counted_and_shown_on_request(diff):
    a, b = ([record(i, [token]) for i in range(50)] for token in (5, 6))
    _, said = diff(a, b)
    assert said.count("output token 0") == 20 and "--all to see 30 more" in said and "50 of the 50" in said
    assert diff(a, b, "--all")[1].count("output token 0") == 50


def test_memory_does_not_grow_with_the_files_even_in_reverse_order(tmp_path, diff):
    a, b, count = tmp_path / "long a", tmp_path / "long b", 500
    for path, ids in (a, range(count)), (b, reversed(range(count))):
        items = (record(i, id=name, input_digest=path.name, prompt="x" * 10**4) for i, name in enumerate(ids))
        path.write_bytes(b"".join(map(encode, items)))
    tracemalloc.start()
    try:
        assert f"the same for the {count} items" in diff(a, b)[1]
        assert tracemalloc.get_traced_memory()[1] < a.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_the_command_reads_a_pipe_and_imports_no_jax():
    done = subprocess.run(
        [sys.executable, "-m", "jaxinfer.diff", V1, "/dev/stdin"],
        input=V2.read_bytes().splitlines(keepends=True)[0],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
    )
    assert done.returncode == 1 and b"Only A has item 1 (id 2)." in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "jaxinfer.batch.records" in imported and not imported & {"jax", "transformers"}
