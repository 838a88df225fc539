import functools

import pytest

from jaxinfer.generate import main
from jaxinfer.instance import instance


@pytest.fixture(scope="session")
def shared_instance():
    """Loads each engine once, so most runs also meet a warm prefix cache and a used request counter."""
    return functools.cache(instance.Instance)


@pytest.fixture
def run(tiny_model, shared_instance, monkeypatch):
    monkeypatch.setattr(instance, "Instance", shared_instance)

    def run(source, output, *flags):
        words = ["--model", tiny_model, "--max-tokens", 8, "--input", source, "--output", output, *flags]
        return main([str(word) for word in words])

    return run
