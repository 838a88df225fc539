"""One answer to one request, whatever else befalls the server."""

import asyncio
import json
import random
from collections import Counter

import pytest

pytest.importorskip("fastapi")

from tests.helpers import generate, params, random_ids
from tests.serve.servers import PLAIN, ask, offline_bits, run, served_bits


@pytest.mark.parametrize("tokens", [4, pytest.param(48, marks=pytest.mark.exhaustive)])
def test_a_thousand_copies_give_one_answer(server, llm, tokens):
    prompt, rng = random_ids(0, 31), random.Random(tokens)  # each copy soon needs another page
    kinds = {"greedy": {}, "seeded": {"temperature": 0.9, "top_p": 0.95, "seed": 11}}
    copies, answers = list(kinds) * 1000, {kind: Counter() for kind in kinds}

    async def send_copies(session):
        while copies:
            kind = copies.pop()
            reply = await ask(session, PLAIN | kinds[kind] | {"prompt": prompt, "max_tokens": tokens})
            answers[kind][json.dumps(reply["choices"])] += 1

    async def send_traffic(session):
        while copies:
            # Four of these fill the pool.
            body = {"prompt": random_ids(rng.random(), rng.randint(900, 1000)), "ignore_eos": True}
            await ask(session, body | {"max_tokens": rng.randint(100, 250), "temperature": rng.random()})

    async def main():
        async with server.session() as session:
            await asyncio.gather(*(send(session) for send in [send_traffic] * 4 + [send_copies] * 16))

    before = server.metrics()
    run(main())
    preemptions = server.growth_since(before)["num_preemptions_total"]
    print(f"{preemptions:.0f} preemptions")
    assert preemptions >= 10
    for kind, options in kinds.items():
        ((answer, count),) = answers[kind].items()
        expected = generate(llm, prompt, params(**options, max_tokens=tokens))
        assert (served_bits(json.loads(answer)), count) == (offline_bits(expected), 1000)
