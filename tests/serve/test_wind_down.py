"""Clients that leave or dawdle, and servers that stop or die."""

import http.client
import socket
import threading
from contextlib import contextmanager

import pytest

pytest.importorskip("fastapi")

import uvicorn

from jaxinfer import AsyncLLM
from jaxinfer.serve.app import make_app
from jaxinfer.serve.options import ServerOptions
from tests.helpers import generate, params
from tests.serve.servers import (
    CHAT,
    HELLO,
    PLAIN,
    Endpoint,
    joined,
    offline_bits,
    parse_events,
    served_bits,
    wait_until,
)

ENDLESS = {"prompt": "a", "max_tokens": 1200, "ignore_eos": True}


def read_reply(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, response.read().decode()


@contextmanager
def in_this_process(llm, **options):
    """For faults that must be put into the engine."""
    engine = AsyncLLM.from_llm(llm)
    app = make_app(engine, "tiny", ServerOptions(["tiny"], **options))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Endpoint(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
            engine.shutdown()


@pytest.mark.parametrize(("target", "stream"), [("server", False), ("server", True), ("shared_proxy", True)])
def test_a_disconnect_frees_the_pages(request, server, target, stream):
    before = server.metrics()
    with request.getfixturevalue(target).send_raw(**ENDLESS, n=20, stream=stream):
        wait_until(lambda: server.metrics()["kv_cache_usage_perc"])
    server.wait_until_idle()
    grown = server.growth_since(before)
    assert (grown["request_success_total:abort"], grown["request_success_total:length"]) == (20, 0)


def test_a_slow_reader_stalls_nobody(server):
    # About 5 MB, which is more than the sockets hold.
    body = {"messages": HELLO, "n": 16, "seed": 0, "max_tokens": 180, "ignore_eos": True, "stream": True}
    before = server.metrics()
    slow = server.send_raw(CHAT, **body, logprobs=True, top_logprobs=20, return_tokens_as_token_ids=True)
    wait_until(lambda: server.growth_since(before)["request_success_total:length"] == 16)
    server.post(prompt="a", max_tokens=1)
    server.wait_until_idle()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
    chunks = parse_events(read_reply(slow)[1])
    assert [len(choice["logprobs"]["content"]) for choice in joined(chunks)] == [180] * 16
    assert len(chunks[-1]["choices"][0]["logprobs"]["content"]) > 10  # what piled up came in one piece


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_dead_engine_fails_its_requests_and_health(llm, monkeypatch, fault):
    unstuck = threading.Event()

    def launch(step):
        if fault == "hangs":
            unstuck.wait()
        raise OSError("the device fell off the bus")

    generate(llm, ["a", "b"])  # so that no step has to compile
    generate(llm, "a")
    with in_this_process(llm, engine_timeout=3 if fault == "hangs" else 300) as server:
        try:
            assert server.http.get("/health").status_code == 200
            whole, streamed = (server.send_raw(**ENDLESS, temperature=0, stream=s) for s in (False, True))
            wait_until(lambda: server.metrics()["num_requests_running"] == 2)
            monkeypatch.setattr(llm._core.runner, "launch", launch)
            assert read_reply(whole)[0] == 503
            assert "dead" in parse_events(read_reply(streamed)[1])[-1]["error"]["message"]
            assert server.http.get("/health").status_code == server.refusal(prompt="a")["code"] == 503
        finally:
            unstuck.set()


@pytest.mark.parametrize("limit", [{"kv_lease_duration": 1}, {"kv_lease_bytes": 1}])
def test_kv_that_nobody_pulls_is_dropped(llm, limit):
    with in_this_process(llm, kv_producer=True, **limit) as server:
        reply = server.post(prompt="a", max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        wait_until(lambda: server.metrics()["jaxinfer:kv_lease_bytes"] == 0)
        assert server.http.get(f"/kv/{reply['kv_transfer_params']['remote_request_id']}/0").status_code == 404


def test_sigterm_finishes_running_requests(server, shared_proxy, llm):
    options = {"max_tokens": 300, "temperature": 1, "seed": 1}
    streamed = server.send_raw(prompt="Last", stream=True, **PLAIN | options)
    wait_until(lambda: server.metrics()["num_requests_running"])
    server.process.terminate()
    found = served_bits(joined(parse_events(read_reply(streamed)[1])))
    assert found == offline_bits(generate(llm, "Last", params(**options)))
    assert server.process.wait(120) == 0
    assert shared_proxy.http.get("/health").status_code == 502
