"""Two servers and a proxy, which the tests share."""

import json

import pytest

from tests.support.helpers import SIZES, SMALL_POOL, small_llm

# A server compiles every bucket, so it gets few. Its pool is easy to fill.
SMALL = SIZES | SMALL_POOL
ENGINE_FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", value)]  # with underscores
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


@pytest.fixture(scope="session")
def llm(tiny_model):
    return small_llm(tiny_model, **SMALL)


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    from tests.serve.servers import Server

    started = []

    def start(*arguments):
        started.append(Server(tmp_path_factory.mktemp("server") / "log", *arguments))
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def shared_fakes():
    from tests.serve.servers import FakePeer

    fakes = FakePeer(), FakePeer()
    yield fakes
    for fake in fakes:
        fake.shutdown()
        fake.server_close()


@pytest.fixture
def fakes(shared_fakes):
    """One that is among the peers of `server`, and one that is not."""
    for fake in shared_fakes:
        fake.reset()
    return shared_fakes


@pytest.fixture(scope="session")
def shared_prefill(start, tiny_model):
    from tests.serve.servers import KEY

    flags = "--max-body-bytes 20000 --max-prompts 3 --max-n 4 --max-stop-strings 2 --max-queue-length 8"
    flags += " --kv-producer --trust-request-chat-template --enable-log-requests"
    return start("jaxinfer.serve", "--model", tiny_model, *ENGINE_FLAGS, *flags.split(), "--api-key", KEY)


@pytest.fixture(scope="session")
def shared_server(start, tiny_model, shared_prefill, shared_fakes):
    from tests.serve.servers import KEY

    flags = f"--served-model-name tiny other --api-key {KEY} second --disable-log-requests"
    flags += " --enable-prompt-tokens-details --enable-tokenizer-info-endpoint"
    flags += f" --kv-peers {shared_prefill.url} {shared_fakes[0].url}"
    return start(
        "jaxinfer.serve", tiny_model, *ENGINE_FLAGS, *flags.split(), "--speculative-config", json.dumps(NGRAM)
    )


@pytest.fixture(scope="session")
def shared_proxy(start, shared_prefill, shared_server):
    return start("jaxinfer.serve.proxy", "--prefill", shared_prefill.url, "--decode", shared_server.url)


@pytest.fixture
def prefill(shared_prefill):
    """It hands out KV, and has tight limits."""
    return shared_prefill.revived()


@pytest.fixture
def server(shared_server):
    """It has the default limits, drafts with ngram, and may pull KV. No test may make it log a failure."""
    yield shared_server.revived()
    assert "Traceback" not in shared_server.log


@pytest.fixture
def proxy(shared_proxy, prefill, server):
    return shared_proxy
