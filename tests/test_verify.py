import jax.numpy as jnp
import pytest

from jaxinfer.runtime.compile_cache import CompileCache
from jaxinfer.runtime.forward import Forward
from jaxinfer.verify import disturbances
from jaxinfer.verify.__main__ import main
from tests.helpers import SIZES

FLAGS = [f"--{name}={value}" for name, value in SIZES.items()]


def test_every_disturbance_occurs_and_moves_no_bit(tiny_model, capsys):
    assert main(["--model", tiny_model, *FLAGS]) == 0
    _, *rows, verdict = capsys.readouterr().out.splitlines()
    assert [row[70:88].split() for row in rows] == [["yes", "same"]] * 8
    assert verdict.startswith("PASSED")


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

    def leaky_head(self, states, weights, rows):
        """Rows that have company are off by a few units in the last place."""
        logits, targets = head(self, states, weights, rows)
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
