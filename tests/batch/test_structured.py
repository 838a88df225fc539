import json

import pytest

from jaxinfer import diff
from jaxinfer.text.grammar import VERSIONS
from tests.batch.test_run import records, write

ITEMS = [
    {"prompt": "a", "structured_outputs": {"json": {"enum": [10, "b"]}}},
    {"prompt": "a"},
    {"prompt": "a", "structured_outputs": {"json": {"not": {}}}},
    {"prompt": "a", "structured_outputs": {"choice": ["yes", "no"]}, "n": 2},
]


def test_a_constrained_record_has_both_fingerprints_and_resumes_only_under_both(run, tmp_path, monkeypatch):
    source, output = write(tmp_path / "in.jsonl", ITEMS), tmp_path / "out.jsonl"
    assert run(source, output) == 1
    first, free, refused, chosen = records(output)
    assert first["outputs"][0]["text"] in ("10", '"b"') and '["not"]' in refused["error"]
    assert {sample["text"] for sample in chosen["outputs"]} <= {"yes", "no"}
    assert first["fingerprint"] == free["fingerprint"] != first["output_fingerprint"]
    assert "output_fingerprint" not in free

    whole = output.read_bytes()
    output.write_bytes(whole[: whole.index(b"\n") + 20])
    with monkeypatch.context() as patch:
        patch.setitem(VERSIONS, "llguidance", "0")
        with pytest.raises(
            ValueError, match=r"line 1 of the input\. Resume with the same versions of llguidance"
        ):
            run(source, output, "--resume")
    assert run(source, output, "--resume") == 1 and output.read_bytes() == whole
    assert diff.main([str(output), str(output)]) == 0


def test_the_flag_constrains_every_item_and_the_order_of_its_properties_counts(run, tmp_path):
    def flag(names):
        schema = {
            "type": "object",
            "properties": {name: {"const": 1} for name in names},
            "required": [*names],
        }
        constraint = {"json": schema, "disable_any_whitespace": True, "disable_additional_properties": True}
        return "--max-tokens=20", "--structured-outputs", json.dumps(constraint)

    source, output = write(tmp_path / "in.jsonl", ITEMS[1:2]), tmp_path / "out.jsonl"
    assert run(source, output, *flag("ba")) == 0
    assert records(output)[0]["outputs"][0]["text"] == '{"b":1,"a":1}'
    with pytest.raises(ValueError, match="other settings: --structured-outputs"):
        run(source, output, "--resume", *flag("ab"))


def test_an_empty_mask_is_explained(run, tmp_path, caplog):
    source = write(tmp_path / "in.jsonl", [ITEMS[3] | {"min_tokens": 5}])
    assert run(source, tmp_path / "out.jsonl") == 1
    assert "line 1: No token could be drawn under structured_outputs" in caplog.text
