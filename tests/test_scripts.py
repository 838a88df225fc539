"""Every benchmark and tool resolves by its name, and the plot shows what was measured."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.bench import plot
from scripts.command import report

NAMES = {
    "bench": "standard hybrid peer async cpu kv speculation speculation-cpu start server gsm8k perplexity "
    "training structured schemas experts peer-experts lora formats plot",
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


def test_the_plot_has_our_speed_over_the_peers_where_both_ran(tmp_path, capsys):
    ours, peer, picture = (tmp_path / name for name in ("ours", "peer", "speed.svg"))
    for path, speed, alone in ((ours, 3, "agents"), (peer, 2, "mixed")):
        report("1x1024", prefill_ms=60 / speed, decode_step_ms=36 / speed**2)
        report("rollouts", output_tokens_per_s=speed**3)
        report(alone, output_tokens_per_s=1)
        report("answers", answers=1)
        path.write_text(capsys.readouterr().out)
    speeds = plot.speeds(ours, peer)
    assert speeds == {
        "output_tokens_per_s": {"rollouts": 3.375},
        "decode_step_ms": {"1x1024": 2.25},
        "prefill_ms": {"1x1024": 1.5},
    }
    pytest.importorskip("matplotlib")
    plot.draw({"whole": speeds, "partial": speeds | {"prefill_ms": {}}}, picture)
    assert [picture.read_text().count(f"<!-- {ratio} -->") for ratio in ("2.25", "1.50")] == [2, 1]
