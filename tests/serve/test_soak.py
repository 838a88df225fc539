"""Disconnects, malformed bodies and a killed prefill server, all at once, and nothing comes of them."""

import asyncio
import json
import random
from collections import Counter

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("schemathesis")

import hypothesis
import schemathesis

from tests.serve.servers import CHAT, COMPLETIONS, HELLO, PLAIN, ask, joined, offline_bits, run, served_bits
from tests.support.helpers import generate, params, random_ids

SAMPLED = {"temperature": 0.8, "seed": 9}
VALID = {"prompt": "Hello", "messages": HELLO, "tokens": [1], "max_tokens": 3, "max_completion_tokens": 3}
VALID_FOR = {"/v1/responses": {"input": "Hello", "max_tokens": 3}}
# At the edge of what passes the checks, so that they reach the engine.
EXTREMES = [
    {"seed": 2**64 - 1, "n": 3},
    {"seed": -(2**63), "top_k": 10**30, "top_p": 5e-324, "min_p": 1, "temperature": 1e-300},
    {"repetition_penalty": 3e38, "logit_bias": {"0": 3e38, "300": -3e38}, "prompt_logprobs": 20},
    {"repetition_penalty": 1.2e-38, "temperature": 0.01, "top_p": 0.5, "echo": True, "stream": True},
    {"allowed_token_ids": [300] * 5000, "min_tokens": 3, "stop": "\0" * 10**5, "cache_salt": "\0"},
]


def fuzzed_bodies(schema, examples):
    """Bodies that fit our schema and bodies that break it, whole and one field at a time."""
    found, routes = [], schemathesis.openapi.from_dict(schema)
    for path in (COMPLETIONS, CHAT, "/v1/responses", "/v1/messages", "/tokenize", "/detokenize"):
        for mode in schemathesis.GenerationMode:
            for body in draw(routes[path]["POST"].as_strategy(generation_mode=mode), examples):
                if not isinstance(body, dict):
                    found.append((path, body))
                    continue
                if isinstance(transfer := body.get("kv_transfer_params"), dict):
                    transfer["remote_host"] = transfer["remote_port"] = None  # name no other machine
                # Nearly every whole body has several faults, of which a server sees only the first.
                found += [(path, {"max_tokens": 3} | body | {"model": None})]
                found += [(path, VALID_FOR.get(path, VALID) | {name: value}) for name, value in body.items()]
    found += [(path, VALID | extreme) for path in (COMPLETIONS, CHAT) for extreme in EXTREMES]
    return [(path, body if isinstance(body, bytes) else json.dumps(body).encode()) for path, body in found]


def draw(cases, examples):
    bodies = []

    @hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def keep(case):
        bodies.append(case.body if isinstance(case.body, dict | list | str | bytes | int | float) else None)

    keep()
    return bodies


@pytest.mark.parametrize(
    ("rounds", "examples"), [(4, 6), pytest.param(40, 150, marks=pytest.mark.exhaustive)]
)
def test_soak(server, prefill, proxy, llm, rounds, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # hypothesis leaves a folder
    rng, statuses, answers = random.Random(rounds), Counter(), []
    fuzz = fuzzed_bodies(server.http.get("/openapi.json").json(), examples)
    rng.shuffle(fuzz)

    async def patient(session):
        for stream in (False, True):
            prompt = random_ids(rng.random(), 40)
            reply = await ask(session, PLAIN | SAMPLED | {"prompt": prompt, "stream": stream})
            answers.append((prompt, joined(reply) if stream else reply["choices"]))

    async def impatient(session):
        for stream in (False, True) * 2:
            body = {"prompt": random_ids(rng.random(), 300), "max_tokens": 900, "ignore_eos": True, "n": 4}
            task = asyncio.create_task(ask(session, body | {"stream": stream}))
            await asyncio.wait([task], timeout=rng.random() / 4)
            if not task.cancel():
                task.result()

    async def malformed(session, bodies):
        for path, content in bodies:
            async with session.post(path, data=content) as response:
                statuses[response.status] += 1
                assert response.status in (200, 400, 404), (path, content, await response.text())
                if response.content_type == "application/json":  # a stream is simply dropped
                    assert bool((await response.json()).get("error")) == (response.status != 200)

    async def kill_prefill():
        answered = len(answers)
        while len(answers) == answered:  # so that requests are under way
            await asyncio.sleep(0.01)
        prefill.kill()

    async def one_round(number):
        async with server.session() as direct, proxy.session() as proxied:
            share = fuzz[number::rounds]
            await asyncio.gather(
                *(client(via) for client in (patient, patient, impatient) for via in (direct, proxied)),
                malformed(direct, share[::2]),
                malformed(proxied, share[1::2]),
                *([kill_prefill()] if number == rounds // 2 else []),
            )

    before, megabytes = server.metrics(), []
    for number in range(rounds):
        if number == rounds // 2:
            prefill.wait_until_idle()
            asked = {"prompt": random_ids(rng.random(), 40), **PLAIN, **SAMPLED}
            orphan = prefill.post(**asked, kv_transfer_params={"do_remote_decode": True})[
                "kv_transfer_params"
            ]
        run(one_round(number))
        server.wait_until_idle()  # every page is free
        megabytes.append(server.metrics()["process_resident_memory_bytes"] / 1e6)
    grown, before = server.growth_since(before), server.metrics()
    answers.append((asked["prompt"], server.post(**asked, kv_transfer_params=orphan)["choices"]))
    assert server.growth_since(before)["jaxinfer:kv_pulls_total:failed"] == 1

    aborts, pulls = grown["request_success_total:abort"], grown["jaxinfer:kv_pulls_total:imported"]
    print(f"{dict(statuses)}, {aborts} aborts, {pulls} pulls, {len(answers)} answers, MB: {megabytes}")
    assert aborts and pulls and statuses[200] and statuses[400] and "ConnectError" in proxy.log
    prompts, choices = zip(*answers, strict=True)
    assert served_bits(c for (c,) in choices) == offline_bits(generate(llm, prompts, params(**SAMPLED)))
    assert megabytes[-1] - max(megabytes[: rounds // 2]) < (
        10 if rounds > 10 else 25
    )  # a young heap still grows
    assert "Traceback" not in proxy.log + prefill.log
