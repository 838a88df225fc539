import pytest

from jaxinfer.runtime.compile.programs import Programs
from tests.contract.parallel.scenario import results, sharded_llm


@pytest.fixture(scope="session")
def one_device(tiny_model):
    llm = sharded_llm(tiny_model)
    return llm, results(llm)


@pytest.fixture(autouse=True)
def no_empty_constant_enters_a_sharded_program(monkeypatch):
    """JAX 0.11's partitioner crashes on one, and other versions would not show it."""
    compile_program = Programs._compile

    def checked(programs, lowered, description, *args):
        outside, sharded, _ = lowered.as_text().partition("sdy.manual_computation")
        assert not (sharded and "dense<>" in outside), description
        return compile_program(programs, lowered, description, *args)

    monkeypatch.setattr(Programs, "_compile", checked)
