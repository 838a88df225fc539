"""--quantize and --check. tests/contract/test_quantization.py runs the results."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from convert import check
from convert.check import Check, text_windows
from convert.conversion import convert
from jaxinfer.checkpoint import open_checkpoint
from tests.checkpoint.test_folders import edit_json
from tests.convert.test_conversion import ROOT, SAMPLE, contents, run_command
from tests.support.tiny import BOS, byte_tokenizer, save_model
from tests.support.tiny_w8a8 import MIXED, Scheme, save_with_library, save_without_library, settings_for


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(check.BUILT_IN_TEXT.read_text("utf-8")[:200])
    return path


@pytest.mark.parametrize(("kind", "dtype", "error"), [("int8", "int8", 0.01), ("fp8", "float8_e4m3fn", 0.04)])
def test_quantises_the_decoders_linear_layers_alone(tiny_model, tmp_path, kind, dtype, error):
    convert(tiny_model, tmp_path, quantize=kind)
    source, result = open_checkpoint(tiny_model), open_checkpoint(tmp_path)
    assert result.config == source.config.quantized(kind)
    tensors = result.tensors()
    for name, weight in source.tensors().items():
        if "_proj" in name:
            assert tensors[name].dtype.name == dtype
            restored = tensors[name].astype(np.float32) * tensors[f"{name}_scale"].astype(np.float32)
            weight = weight.astype(np.float32)
            assert (abs(restored - weight) < error * abs(weight).max(axis=1, keepdims=True)).all()
        else:
            assert tensors[name].tobytes() == weight.tobytes()


def test_keeps_a_w8a8_source_as_it_is_and_does_not_quantise_it_again(tmp_path):
    plain = save_model(tmp_path / "plain", num_hidden_layers=3, tokenizer=False)
    source = save_without_library(plain, tmp_path / "source", MIXED)
    with pytest.raises(ValueError, match="quantised already"):
        convert(source, tmp_path / "target", quantize="int8")
    convert(source, tmp_path / "target")
    before, after = open_checkpoint(source), open_checkpoint(tmp_path / "target")
    assert (after.config, contents(after.tensors())) == (before.config, contents(before.tensors()))


def test_refuses_to_quantise_a_weight_that_is_not_finite(tiny_model, tmp_path):
    source = Path(shutil.copytree(tiny_model, tmp_path / "source"))
    weights = load_file(source / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.nan
    save_file(weights, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"1\.mlp\.up_proj\.weight holds NaN"):
        convert(source, tmp_path / "target", quantize="fp8")
    assert list(tmp_path.iterdir()) == [source]


def test_the_command_quantises_and_checks(tiny_model, tmp_path, text):
    done = run_command(tiny_model, tmp_path / "int8", "--quantize", "int8", "--check", "--check-text", text)
    assert done.returncode == 0, done.stderr
    count, mean, largest, before, after, change = map(float, re.findall(r"[-+]?\d[\d.]*", done.stdout))
    assert count == 200
    assert 1e-3 < mean < largest < 0.2
    assert change == pytest.approx(100 * (after / before - 1), abs=0.006)


@pytest.mark.exhaustive
def test_an_unquantised_result_checks_as_its_source_on_the_built_in_text(tiny_model, tmp_path):
    convert(tiny_model, tmp_path)
    found = Check(tiny_model, None).compare(tmp_path)
    assert len(found.source) == len(check.BUILT_IN_TEXT.read_text("utf-8").encode())
    assert abs(found.result - found.source).max() < 1e-3


@pytest.mark.exhaustive
def test_checks_a_w8a8_source_in_the_spelling_of_2024(tiny_model, tmp_path, text):
    pytest.importorskip("compressed_tensors")
    plan, source = {"Linear": Scheme("int8")}, tmp_path / "source"
    byte_tokenizer().save_pretrained(save_with_library(tiny_model, source, plan))
    old = settings_for(plan) | {"quantization_status": "frozen"}
    edit_json(source / "config.json", quantization_config=None, compression_config=old)
    convert(source, tmp_path / "target")
    found = Check(source, None, text).compare(tmp_path / "target")
    assert abs(found.result - found.source).mean() < 0.03


def test_windows_score_each_token_once(tiny_model, text, monkeypatch):
    ids = byte_tokenizer().encode(text.read_text())
    for size in (2, 51, 64, 201, 202):
        monkeypatch.setattr(check, "WINDOW", size)
        windows = text_windows(tiny_model, None, text)
        assert [BOS, *(token for window in windows for token in window[1:])] == ids
        assert all(2 <= len(window) <= size for window in windows)


def test_a_check_that_cannot_run_is_refused(tiny_model, tmp_path, text, monkeypatch):
    with pytest.raises(ValueError, match="is converted"):
        Check(SAMPLE, None)
    with pytest.raises(ValueError, match="no tokenizer"):
        Check(ROOT / "scripts" / "shapes" / "qwen3-8b", None)
    with pytest.raises(ValueError, match=r"cannot read .*absent"):
        Check(tiny_model, None, tmp_path / "absent")
    monkeypatch.setattr(check, "MAX_TEXT_BYTES", 9)
    for written, named in [(b"", "no token"), (b"\xff", "UTF-8"), (b"0123456789", "larger than")]:
        text.write_bytes(written)
        with pytest.raises(ValueError, match=named):
            Check(tiny_model, None, text)


def test_check_without_torch_is_refused_before_any_work(tiny_model, tmp_path):
    done = run_command(
        tiny_model, tmp_path / "target", "--check", before="import sys; sys.modules['torch'] = None"
    )
    assert (done.returncode, done.stderr) == (
        1,
        "error: --check needs torch; run pip install '.[check]' in jaxinfer's folder\n",
    )
    assert list(tmp_path.iterdir()) == []
