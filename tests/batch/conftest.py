import functools

import pytest

from jaxinfer import client
from jaxinfer.generate import main


@pytest.fixture(scope="session")
def shared_client():
    """Loads each engine once, so most runs also meet a warm prefix cache and a used request counter."""
    return functools.cache(client.Client)


@pytest.fixture
def run(tiny_model, shared_client, monkeypatch):
    monkeypatch.setattr(client, "Client", shared_client)

    def run(source, output, *flags):
        words = ["--model", tiny_model, "--max-tokens", 8, "--input", source, "--output", output, *flags]
        return main([str(word) for word in words])

    return run
