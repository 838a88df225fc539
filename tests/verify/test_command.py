import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxinfer.runtime.compile.cache import CompileCache
from jaxinfer.runtime.forward import Forward
from jaxinfer.verify import disturbances
from jaxinfer.verify.__main__ import main
from jaxinfer.verify.parallelism import check_parallelism
from tests.contract.speculation.heads import TAPS, eagle3, save_head
from tests.support.helpers import SIZES

FLAGS = [f"--{name}={value}" for name, value in SIZES.items()]


def test_every_disturbance_occurs_and_moves_no_bit(tiny_model, capsys):
    assert main(["--model", tiny_model, *FLAGS, "--devices=[0]"]) == 0
    _, *rows, verdict = capsys.readouterr().out.splitlines()
    same, skipped, on_cpu = ["yes", "same"], ["skipped"], jax.default_backend() == "cpu"
    sharing = skipped if on_cpu else same
    assert [row[70:88].split() for row in rows] == [same] * 8 + [sharing, same, same, skipped, skipped]
    assert rows[8].startswith("prefixes read once")
    assert rows[-1].endswith("it takes 2 devices, not 1")
    assert any(row.startswith("speculation switched on") for row in rows)
    assert verdict.startswith("PASSED") and f"{2 + on_cpu} skipped" in verdict


@pytest.mark.exhaustive
def test_the_command_splits_a_cpu_by_itself_and_takes_a_drafter(tiny_model, tmp_path):
    drafter = {"model": save_head(tmp_path, *eagle3(**TAPS)), "num_speculative_tokens": 3}
    command = [sys.executable, "-m", "jaxinfer.verify", "--model", tiny_model, *FLAGS]
    command += [
        "--max-num-seqs=8",
        "--max-num-batched-tokens=64",
        "--speculative-config",
        json.dumps(drafter),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(command, env=environment | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = [row[70:88].split() for row in done.stdout.splitlines()[1:-1]]
    assert verdicts == [["yes", "same"]] * 8 + [["skipped"]] + [["yes", "same"]] * 4
    for evidence in ("speculation switched off", "weights in 2 parts", "KV written in 2 pools"):
        assert evidence in done.stdout


def test_a_size_that_the_model_cannot_take_is_skipped_with_the_reason(tiny_model):
    def reasons(kv_heads):
        rows = check_parallelism(tiny_model, {"devices": [0, 0]}, kv_heads, None, None)
        return [row.evidence for row in rows if row.occurred is None]

    one_head, same_device = reasons(1)
    assert "one KV head" in one_head and "2 different devices" in same_device
    assert reasons(3)[0] == "it takes 3 devices, not 2"


@pytest.fixture
def only_the_lone_row(monkeypatch):
    def check_contract(model, options):
        subject = disturbances.Subject(model, options)
        yield disturbances._alone(subject, subject.traffic(), subject.run(subject.traffic()))

    monkeypatch.setattr(disturbances, "check_contract", check_contract)


def test_a_planted_fault_is_caught_and_its_first_token_named(
    tiny_model, capsys, monkeypatch, only_the_lone_row
):
    head = Forward.head

    def leaky_head(self, states, weights, rows, **width):
        """Rows that have company are off by a few units in the last place."""
        logits, targets = head(self, states, weights, rows, **width)
        return logits * jnp.where(rows[1] < 0, 1, 1 + 2.0**-21), targets

    monkeypatch.setattr(Forward, "head", leaky_head)
    path = CompileCache._path  # the cache knows programs by their source, so it must not see this one
    monkeypatch.setattr(
        CompileCache, "_path", lambda self, text: None if "('head'" in text else path(self, text)
    )
    assert main(["--model", tiny_model, *FLAGS]) == 1
    out = capsys.readouterr().out
    assert "MOVED" in out and "first at request 0, output token " in out and "FAILED" in out


def test_a_disturbance_that_did_not_occur_proves_nothing(tiny_model, capsys, only_the_lone_row):
    assert main(["--model", tiny_model, *FLAGS, "--max-num-seqs=1"]) == 1
    assert "NOT PROVEN" in capsys.readouterr().out
