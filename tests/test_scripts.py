"""Every benchmark and tool resolves by its name."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

NAMES = {
    "bench": "standard hybrid peer async cpu kv speculation speculation-cpu start server gsm8k perplexity "
    "training structured schemas experts peer-experts lora formats",
    "tune": "tiles profile collectives",
}


@pytest.mark.parametrize(("command", "name"), [(c, name) for c in NAMES for name in NAMES[c].split()])
def test_each_name_prints_its_help(command, name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, name, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module(f"scripts.{command}", run_name="__main__")
    assert capsys.readouterr().out.startswith(f"usage: python -m scripts.{command} {name} [-h]")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("scripts.bench", NAMES["bench"]),
        ("scripts.tune", NAMES["tune"]),
        ("scripts.bench peer", "--workloads"),
    ],
)
def test_the_lists_and_the_peer_import_no_jax(words, expected):
    command = [sys.executable, "-X", "importtime", "-m", *words.split(), "--help"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert set(expected.split()) <= set(done.stdout.split())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "scripts.command" in imported and "jax" not in imported
