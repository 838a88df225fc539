import asyncio
import threading

import pytest

pytest.importorskip("fastapi")

import httpx

from jaxinfer.sampling_params import _LACKING
from jaxinfer.serve.gate import Gate, Queue
from jaxinfer.serve.threads import LARGE_REPLY_ENTRIES, Threads
from jaxinfer.serve.wire import json_response
from tests.serve.servers import CHAT, COMPLETIONS, HELLO, KEY, wait_until
from tests.support.helpers import random_ids
from tests.support.tiny import END_OF_TURN


@pytest.mark.parametrize(
    ("field", "allowed", "refused", "flag"),
    [
        ("prompt", ["a"] * 3, ["a"] * 4, "--max-prompts"),
        ("n", 4, 5, "--max-n"),
        ("stop", ["a", "b"], ["a", "b", "c"], "--max-stop-strings"),
    ],
)
def test_a_limit_names_its_flag(prefill, field, allowed, refused, flag):
    body = {"prompt": "a", "max_tokens": 1}
    prefill.post(**body | {field: allowed})
    error = prefill.refusal(**body | {field: refused})
    assert (error["code"], error["param"]) == (400, field) and flag in error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [[1] * 1000] * 2, "echo": True, "logprobs": 20, "max_tokens": 0}),
        (COMPLETIONS, {"prompt": [[1] * 1000] * 2, "prompt_logprobs": 20, "stream": True}),
        (COMPLETIONS, {"prompt": ["a"] * 2, "logprobs": 20, "max_tokens": 1000}),
    ],
)
def test_a_reply_that_would_be_too_large_is_refused_before_any_work(server, path, body):
    server.wait_until_idle()
    before, error = server.metrics(), server.refusal(path, **body, n=128)
    assert error["code"] == 400 and "--max-reply-entries" in error["message"]
    assert not server.growth_since(before)["prompt_tokens_total"]


def test_the_tokens_of_a_stream_do_not_count_towards_that_limit(server):
    body = {"prompt": ["a"] * 2, "logprobs": 20, "max_tokens": 1000, "n": 128}
    chunks = server.chunks(**body, allowed_token_ids=[5], stop_token_ids=[5])
    assert sum(choice["finish_reason"] == "stop" for chunk in chunks for choice in chunk["choices"]) == 256


def test_writing_stops_when_the_client_goes():
    begun, gone, made = threading.Event(), threading.Event(), []

    def pieces():
        for piece in "abc":
            begun.set()
            gone.wait(60)
            made.append(piece)
            yield piece

    async def main():
        threads, large = Threads(), LARGE_REPLY_ENTRIES + 1
        writing = asyncio.create_task(threads.write(large, pieces))
        await asyncio.to_thread(begun.wait, 60)
        writing.cancel()
        await asyncio.wait([writing])
        gone.set()
        assert await threads.write(large, lambda: ["the ", "next"]) == b"the next"

    asyncio.run(main())
    assert made == ["a"]


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/tokenize", "prompt", "é" * (2**19 + 1)),
        ("/tokenize", "messages", [{"role": "user", "content": "a" * 2**20}]),
        ("/detokenize", "tokens", [END_OF_TURN] * 2**18),
        (COMPLETIONS, "prompt", ["a", "a" * (2**20 + 1)]),
        (CHAT, "messages", [{"role": "user", "content": "a" * 2**20}]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_text_that_would_take_too_much_memory_is_refused(server, path, field, value):
    error = server.refusal(path, **{field: value})
    assert (error["code"], error["param"]) == (400, field) and "--max-text-bytes" in error["message"]


def test_a_text_beyond_the_context_is_tokenised_but_not_run(server):
    ids = server.post("/tokenize", prompt="a" * 5000)["tokens"]
    assert len(ids) == 5001
    for body in ({"prompt": ids}, {"prompt": "a", "max_tokens": 5000}, {"prompt": "a" * 2**21}):
        assert "This model's maximum context length is 1280" in server.refusal(**body)["message"]


def test_a_large_body_gets_a_413(prefill):
    assert prefill.refusal(prompt="a" * 20000)["code"] == 413
    of_unknown_length = prefill.http.post(COMPLETIONS, content=iter([b" " * 8000] * 3))
    assert of_unknown_length.status_code == 413


def test_a_full_queue_gets_a_429_until_it_has_room(prefill):
    assert prefill.refusal(prompt=["a"] * 3, n=3)["code"] == 400  # it could never fit
    with prefill.send_raw(prompt=["a", "b"], n=4, max_tokens=1200, ignore_eos=True):
        wait_until(lambda: prefill.metrics()["num_requests_running"])
        assert prefill.refusal(prompt="a")["code"] == 429
        assert prefill.http.get("/health").status_code == 200
    prefill.wait_until_idle()
    prefill.post(prompt=["a", "b"], n=4, max_tokens=1)


def test_a_place_is_free_as_soon_as_the_reply_is_sent():
    """Or a client that keeps to the limit would now and then get a 429."""
    queue, lengths = Queue(1), []

    async def app(scope, receive, send):
        lengths.append(queue.length)
        await json_response("{}")(scope, receive, send)
        lengths.append(queue.length)

    async def main():
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": "POST", "path": COMPLETIONS, "headers": []}
        await Gate(app, (), 100, queue, 60)(scope, incoming.get, outgoing.put)

    asyncio.run(main())
    assert lengths == [1, 0]


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", [301]),
        (COMPLETIONS, "prompt", "a" * 1280),
        (COMPLETIONS, "prompt", None),
        (COMPLETIONS, "max_tokens", 1281),
        (COMPLETIONS, "max_tokens", 0),
        (COMPLETIONS, "temperature", "warm"),
        (COMPLETIONS, "top_p", 0),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "seed", 2**64),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "use_beam_search", True),
        (COMPLETIONS, "stream_options", {"include_usage": True}),
        (COMPLETIONS, "kv_transfer_params", {"do_remote_decode": True}),
        (CHAT, "messages", []),
        (CHAT, "response_format", {"type": "json_schema"}),
        (CHAT, "structured_outputs", {"regex": "a", "choice": ["a"]}),
        (CHAT, "tool_choice", "required"),
        (CHAT, "top_logprobs", 2),
        (CHAT, "max_completion_tokens", 0),
        (CHAT, "max_completion_tokens", 1281),
        ("/detokenize", "tokens", [-1]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_400_names_the_field(server, path, field, value):
    error = server.refusal(path, **{"prompt": "a", "messages": HELLO} | {field: value})
    assert (error["code"], error["type"], error["param"]) == (400, "BadRequestError", field)
    assert field in error["message"]


def test_a_chats_refusal_names_top_logprobs(server):
    assert server.refusal(CHAT, messages=HELLO, logprobs=True, top_logprobs=21)["param"] == "top_logprobs"


def test_an_option_that_the_offline_api_refuses_is_not_ignored(server):
    about_python_objects = {"flat_logprobs", "output_text_buffer_length", "skip_clone"}
    only_for_beams = {"early_stopping", "length_penalty"}  # and use_beam_search is refused
    for name in _LACKING.keys() - about_python_objects - only_for_beams:
        assert server.refusal(prompt="a", **{name: 7})["param"] == name
    assert server.refusal(prompt="a", detokenize=False)["param"] == "detokenize"
    server.post(prompt="a", max_tokens=1, response_format={"type": "text", "json_schema": None})


@pytest.mark.parametrize(
    ("path", "field", "value", "cause"),
    [
        (COMPLETIONS, "prompt", [1] * 1279 + ["bad"], "1280 tokens"),
        (COMPLETIONS, "prompt", ["a", ["bad"] * 1280], "1280 tokens"),
        (COMPLETIONS, "stop_token_ids", ["bad"] * 129, "129 entries"),
        (COMPLETIONS, "bad_words", [0] * 129, "129 entries"),
        (COMPLETIONS, "bad_words", ["a" * 5000], "5000 characters"),
        (CHAT, "logit_bias", dict.fromkeys(range(1025), "bad"), "1025 entries"),
        (CHAT, "messages", ["bad"] * 1281, "1281 entries"),
        ("/tokenize", "messages", ["bad"] * 1281, "1281 entries"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_too_long_is_refused_before_it_is_read(server, path, field, value, cause):
    error = server.refusal(path, **{"prompt": "a", "messages": HELLO} | {field: value})
    assert error["param"] == field and cause in error["message"]


def test_deep_json_in_a_tool_call_is_no_failure_of_the_server(server):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[" * 10**5}}]}
    assert server.http.post(CHAT, json={"messages": [*HELLO, call], "max_tokens": 1}).status_code < 500


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}']
)
def test_a_body_that_is_no_json_object_gets_a_400(server, content):
    assert server.http.post(COMPLETIONS, content=content).status_code == 400


def test_every_route_but_health_needs_the_key(server, prefill):
    with httpx.Client(trust_env=False) as stranger:
        for target in (server, prefill):
            paths = target.http.get("/openapi.json").json()["paths"]
            routes = {(method, path) for path, methods in paths.items() for method in methods}
            assert target is server or ("get", "/kv/{ticket}/{place}") in routes
            for method, path in routes - {("get", "/health")} | {
                ("get", "/openapi.json"),
                ("post", "/health"),
            }:
                for header in ("", "Bearer", "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}"):
                    response = stranger.request(method, target.url + path, headers={"Authorization": header})
                    assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"})
            assert stranger.get(f"{target.url}/health").status_code == 200
            assert stranger.head(f"{target.url}/health").status_code == 200
        assert stranger.get(f"{server.url}/v1/models", headers={"Authorization": "Bearer second"}).is_success


def test_cache_salt_keeps_prefixes_apart(server):
    salts = ("a", "b", None, "a", None)
    replies = [server.post(prompt=random_ids(11, 40), seed=1, cache_salt=salt) for salt in salts]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 0, 0, 32, 32]
    assert all(reply["choices"] == replies[0]["choices"] for reply in replies)


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_chat_template_needs_the_flag(server, prefill, path):
    body, own = {"messages": HELLO, "max_tokens": 1}, {"chat_template": "{{ messages[0].content }}"}
    assert "--trust-request-chat-template" in server.refusal(path, **body, **own)["message"]
    assert server.refusal(path, **body, chat_template_kwargs=own)["code"] == 400
    reply = prefill.post(path, **body, **own)
    assert (reply.get("count") or reply["usage"]["prompt_tokens"]) == len("Hello")


def test_prompts_are_logged_only_on_request(server, prefill):
    for target in (server, prefill):
        target.post(prompt="a private matter", max_tokens=1)
    assert "a private matter" in prefill.log
    assert "a private matter" not in server.log and COMPLETIONS not in server.log
