"""Clients that leave or dawdle, and servers that stop or die."""

import http.client
import json
import os
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import Mock

import pytest

pytest.importorskip("fastapi")

import uvicorn

from jaxinfer.instance.async_streams import AsyncStreams
from jaxinfer.serve.__main__ import main
from jaxinfer.serve.app import make_app
from jaxinfer.serve.connection import timed_protocol
from jaxinfer.serve.desk import Desk
from jaxinfer.serve.listener import Listener
from jaxinfer.serve.options import ServerOptions
from jaxinfer.serve.replies import ChoicesReply
from jaxinfer.serve.threads import LARGE_BODY_BYTES
from tests.serve.servers import (
    CHAT,
    COMPLETIONS,
    HELLO,
    PLAIN,
    Endpoint,
    joined,
    offline_bits,
    parse_events,
    served_bits,
    wait_until,
)
from tests.support.helpers import generate, params

ENDLESS = {"prompt": "a", "max_tokens": 1200, "ignore_eos": True}


def read_reply(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, response.read().decode()


@contextmanager
def in_this_process(llm, **options):
    """For faults that must be put into the engine."""
    streams = AsyncStreams(llm._instance)
    options = ServerOptions(["tiny"], **options)
    settings = {"http": timed_protocol(options.client_timeout), "ws": "none", "timeout_graceful_shutdown": 0}
    server = uvicorn.Server(uvicorn.Config(make_app(streams, "tiny", options), log_config=None, **settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a reader stalls it soon
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            endpoint = Endpoint(listener.getsockname()[1])
            endpoint.connections = server.server_state.connections
            yield endpoint
        finally:
            server.should_exit = True
            thread.join()
            streams.abort().result()
            llm._instance.loop.observer = None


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


def test_a_client_that_stalls_loses_its_place_in_the_queue(llm):
    def status():
        return server.http.post("/tokenize", json={"prompt": "a"}).status_code

    with in_this_process(llm, client_timeout=1, max_queue_length=8) as server:
        body = {"prompt": "a" * 40, "n": 8, "echo": True, "prompt_logprobs": 20, "max_tokens": 1}
        with server.send_raw(**body, stream=True) as never_reads:
            never_reads.recv(1, socket.MSG_PEEK)  # it now holds every place
            wait_until(lambda: status() == 200, 60)
            with pytest.raises(http.client.IncompleteRead):
                read_reply(never_reads)
        never_ends = socket.create_connection(("127.0.0.1", server.port), 60)
        never_ends.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{".encode())
        code, text = read_reply(never_ends)
        assert code == 408 and "--client-timeout" in text


def test_a_client_that_stalls_anywhere_is_disconnected_but_not_one_that_waits_or_idles(llm):
    def connect(text):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        connection.sendall(text)
        return connection

    def only_two_are_left():
        with suppress(OSError):
            trickles.sendall(b"a")
        return len(server.connections) <= 2

    body = {"prompt": "a" * 40, "n": 8, "echo": True, "prompt_logprobs": 20, "max_tokens": 1}
    health, released = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n", threading.Event()
    with in_this_process(llm, client_timeout=1) as server, ExitStack() as stack:
        for stream in (False, True):
            never_reads = stack.enter_context(server.send_raw(**body, stream=stream))
            wait_until(lambda: len(never_reads.recv(1000, socket.MSG_PEEK)) == 1000)  # noqa: B023
        stack.callback(released.set)
        llm._instance.worker.start(released.wait, 60)
        waits, idles = server.send_raw(prompt="a", max_tokens=1), connect(health)
        assert idles.recv(1000).startswith(b"HTTP/1.1 200")
        reused = connect(health)
        reused.recv(1000)
        reused.sendall(b"GET /")
        connect(b"")
        trickles = connect(b"GET /health HTTP/1.1\r\nHost: ")
        with connect(health) as last:
            last.recv(1000)  # so all have been accepted
        wait_until(only_two_are_left, 30)
        released.set()
        idles.sendall(health)
        assert read_reply(waits)[0] == read_reply(idles)[0] == 200


def test_a_reply_with_no_max_tokens_is_measured_when_it_is_known(llm):
    with in_this_process(llm, max_reply_entries=20) as server:
        body = {"messages": HELLO, "allowed_token_ids": [64]}
        server.post(CHAT, **body, stop="a" * 20)
        for extra in ({"stop": "a" * 21}, {"ignore_eos": True}):
            assert "--max-reply-entries" in server.refusal(CHAT, **body, **extra)["message"]


@pytest.mark.parametrize("reasons", [("error", None), ("length", "kv_pool")])
def test_an_early_end_reaches_the_client_and_harms_no_other(llm, ending_early, reasons):
    with in_this_process(llm) as server:
        with ending_early(*reasons):
            for path in (COMPLETIONS, CHAT):
                body = {"prompt": "a", "messages": HELLO, "seed": 0}
                (choice,) = server.post(path, **body)["choices"]
                assert (choice["finish_reason"], choice["stop_reason"]) == reasons
                assert joined(server.chunks(path, **body)) == [choice]
            assert (
                server.post(prompt="a", echo=True, max_tokens=0)["choices"][0]["finish_reason"] == reasons[0]
            )
        assert server.metrics()[f"request_success_total:{reasons[0]}"] == 5
        assert served_bits(server.post(prompt="a", **PLAIN)["choices"]) == offline_bits(generate(llm, "a"))


@pytest.mark.parametrize(
    ("owner", "method", "path", "body"),
    [
        (Desk, "tokenize", "/tokenize", {"prompt": "a", "padding": " " * LARGE_BODY_BYTES}),
        (Desk, "chat", CHAT, {"messages": HELLO, "max_tokens": 1, "padding": " " * LARGE_BODY_BYTES}),
        (ChoicesReply, "events", COMPLETIONS, {"prompt": "a" * 15, "prompt_logprobs": 20, "stream": True}),
    ],
    ids=["tokenize", "chat", "reply"],
)
def test_large_work_takes_turns_and_small_requests_pass_it(llm, monkeypatch, owner, method, path, body):
    released, entered, work = threading.Event(), [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: (entered.append(1), released.wait(60), work(*args))[2])
    monkeypatch.setattr("jaxinfer.serve.threads.LARGE_REPLY_ENTRIES", 300)
    with in_this_process(llm) as server:
        try:
            large = [server.send_raw(path, **body | {"max_tokens": 1}) for _ in range(9)]
            wait_until(lambda: entered)
            server.post(prompt="a", max_tokens=1)
            assert len(entered) == 1
        finally:
            released.set()
        assert [read_reply(connection)[0] for connection in large] == [200] * 9


def test_requests_that_outlast_the_shutdown_timeout_get_a_503(llm, monkeypatch, caplog):
    monkeypatch.setattr(
        llm._instance.loop, "_step", lambda: threading.Event().wait(0.01)
    )  # so that none can finish
    with in_this_process(llm) as server:
        whole, streamed = (server.send_raw(**ENDLESS, stream=stream) for stream in (False, True))
        wait_until(lambda: server.metrics()["num_requests_waiting"] == 2)
    status, text = read_reply(whole)
    assert status == json.loads(text)["error"]["code"] == 503
    assert parse_events(read_reply(streamed)[1])[-1]["error"]["code"] == 503
    assert not llm._instance.loop.engine.unfinished and "Traceback" not in caplog.text


def test_an_engine_that_hangs_as_the_server_stops_does_not_keep_the_process(llm, monkeypatch):
    unstuck = threading.Event()

    def exit_now(status):
        raise SystemExit(status)

    monkeypatch.setattr("jaxinfer.instance.instance.Instance", lambda *_: llm._instance)
    monkeypatch.setattr(llm._instance, "warm_up", lambda brief: None)
    monkeypatch.setattr("jaxinfer.serve.__main__.gc", Mock())
    monkeypatch.setattr(Listener, "serve", lambda *_, **__: llm._instance.worker.start(unstuck.wait, 60))
    monkeypatch.setattr(os, "_exit", exit_now)
    try:
        with pytest.raises(SystemExit, match="1"):
            main(["tiny", "--port", "0", "--engine-timeout", "1"])
    finally:
        unstuck.set()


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
            monkeypatch.setattr(llm._instance.runner, "launch", launch)
            assert read_reply(whole)[0] == 503
            assert "dead" in parse_events(read_reply(streamed)[1])[-1]["error"]["message"]
            assert server.http.get("/health").status_code == server.refusal(prompt="a")["code"] == 503
        finally:
            unstuck.set()


@pytest.mark.parametrize("limit", [{"kv_lease_duration": 1}, {"kv_lease_bytes": 1}])
def test_kv_that_nobody_pulls_is_dropped(llm, limit, caplog):
    with in_this_process(llm, kv_producer=True, **limit) as server:
        reply = server.post(prompt="a", max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        assert "not exported" not in caplog.text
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
