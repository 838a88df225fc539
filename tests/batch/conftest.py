import functools

import pytest

from jaxinfer.generate import main
from jaxinfer.instance import instance
from tests.support.helpers import SIZES


@pytest.fixture(scope="session")
def shared_instance():
    """Loads each engine once, so most runs also meet a warm prefix cache and a used request counter."""
    return functools.cache(instance.Instance)


@pytest.fixture(scope="session")
def model_flags(tiny_model):
    return ["--model", tiny_model, *(f"--{name}={value}" for name, value in SIZES.items()), "--max-tokens=8"]


@pytest.fixture
def run(model_flags, shared_instance, monkeypatch):
    monkeypatch.setattr(instance, "Instance", shared_instance)

    def run(source, output, *flags):
        return main([str(word) for word in (*model_flags, "--input", source, "--output", output, *flags)])

    return run
