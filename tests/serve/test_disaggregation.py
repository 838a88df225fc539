import itertools

import pytest

pytest.importorskip("fastapi")

import httpx

from tests.serve.servers import CHAT, COMPLETIONS, PLAIN, joined, offline_bits, served_bits
from tests.support.helpers import generate, params, random_ids

IMPORTED, FAILED = "jaxinfer:kv_pulls_total:imported", "jaxinfer:kv_pulls_total:failed"
_seeds = itertools.count(5000)


def new_prompt():
    return random_ids(next(_seeds), 100)


def first_leg(prefill, prompt, **extras):
    """As vLLM's proxy sends it."""
    transfer = {"do_remote_decode": True, "do_remote_prefill": False}
    transfer |= dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])
    reply = prefill.post(prompt=prompt, max_tokens=1, stream=False, kv_transfer_params=transfer, **extras)
    return reply["kv_transfer_params"]


def bundle_path(transfer):
    return f"/kv/{transfer['remote_request_id']}/0"


@pytest.fixture
def second_leg(server, llm):
    """Checks the answer, and gives the cached tokens and the pulls that worked and failed."""

    def send(prompt, transfer, **extras):
        before = server.metrics()
        reply = server.post(prompt=prompt, kv_transfer_params=transfer, **PLAIN, **extras)
        assert served_bits(reply["choices"]) == offline_bits(generate(llm, prompt))
        grown = server.growth_since(before)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], grown[IMPORTED], grown[FAILED]

    return send


def test_vllms_handshake_moves_the_kv_once(prefill, second_leg):
    prompts = [new_prompt(), new_prompt()]
    transfer = first_leg(prefill, prompts)
    assert (transfer["do_remote_prefill"], transfer["remote_port"]) == (True, prefill.port)
    prefill.wait_until_idle()  # a lease holds no page
    assert second_leg(prompts, transfer) == (192, 1, 0)
    assert second_leg(prompts, transfer, cache_salt="anew") == (0, 0, 1)


def test_pulled_kv_stays_with_its_salt(prefill, second_leg):
    prompt = new_prompt()
    assert second_leg(prompt, first_leg(prefill, prompt, cache_salt="a"), cache_salt="a") == (96, 1, 0)
    assert second_leg(prompt, None) == (0, 0, 0)


def test_the_proxy_gives_the_offline_bits(proxy, server, llm):
    options = {"temperature": 1, "seed": 2, "n": 2, "min_tokens": 3}
    before, whole, streamed, talk = server.metrics(), new_prompt(), new_prompt(), "Tell me more. " * 4
    found = proxy.post(prompt=whole, **PLAIN | options)["choices"]
    found += joined(proxy.chunks(prompt=streamed, **PLAIN | options))
    assert served_bits(found) == offline_bits(generate(llm, [whole, streamed], params(**options)))
    messages = [{"role": "user", "content": talk}]
    reply = proxy.post(CHAT, messages=messages, temperature=0, max_completion_tokens=12, ignore_eos=True)
    assert reply["choices"][0]["message"]["content"] == llm.chat(messages, params())[0].outputs[0].text
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    grown = server.growth_since(before)
    assert (grown[IMPORTED], grown[FAILED]) == (3, 0)


def test_the_proxy_passes_refusals_on(proxy):
    assert proxy.refusal(prompt="a", top_p=7)["param"] == "top_p"
    assert proxy.http.post(COMPLETIONS, content=b"{").status_code == 400
    assert httpx.post(proxy.url + COMPLETIONS, json={"prompt": "a"}, trust_env=False).status_code == 401
    assert proxy.refusal("/v1/embeddings")["code"] == 404
    assert proxy.http.get("/v1/models").json()["data"][0]["id"] == "tiny"


def test_an_address_that_only_a_request_names_is_never_asked(prefill, fakes, second_leg):
    (_, stranger), prompt = fakes, new_prompt()
    transfer = first_leg(prefill, prompt)
    data = prefill.http.get(bundle_path(transfer)).content
    stranger.reply = lambda path: (200, {}, data)
    assert second_leg(prompt, transfer | {"remote_port": stranger.port}) == (0, 0, 1)
    assert stranger.paths == []


def test_a_ticket_cannot_choose_a_path(fakes, second_leg):
    peer, _ = fakes
    transfer = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": peer.port}
    assert second_leg(new_prompt(), transfer | {"remote_request_id": "../metrics?"}) == (0, 0, 1)
    assert peer.paths == []


@pytest.mark.parametrize("fault", [None, "bit", "cut", "padded", "other prompt", "status", "redirect"])
def test_a_bad_pull_is_counted_and_recomputed(prefill, server, fakes, second_leg, fault):
    (peer, stranger), prompt = fakes, new_prompt()
    transfer = first_leg(prefill, new_prompt() if fault == "other prompt" else prompt)
    data = prefill.http.get(bundle_path(transfer)).content
    middle = len(data) // 2
    answers = {
        "bit": (200, {}, data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]),
        "cut": (200, {"Content-Length": len(data)}, data[:middle]),
        "padded": (200, {}, data * 4),
        "status": (500, {}, data),
        "redirect": (307, {"Location": stranger.url + bundle_path(transfer)}, b""),
    }
    peer.reply, stranger.reply = (
        lambda path: answers.get(fault, (200, {}, data)),
        lambda path: (200, {}, data),
    )
    assert second_leg(prompt, transfer | {"remote_port": peer.port}) == ((0, 0, 1) if fault else (96, 1, 0))
    assert (peer.paths, stranger.paths) == ([bundle_path(transfer)], [])
    assert fault != "bit" or "does not match its digest" in server.log
