"""One answer to one request, whatever else befalls the server."""

import asyncio
import json
import random
from collections import Counter

import pytest

pytest.importorskip("fastapi")

from tests.serve.servers import PLAIN, ask, offline_bits, run, served_bits
from tests.support.helpers import generate, params, random_ids


@pytest.mark.parametrize(
    ("tokens", "flood_every"), [(3, 700), pytest.param(24, 40, marks=pytest.mark.exhaustive)]
)
def test_a_thousand_copies_give_one_answer(server, llm, tokens, flood_every):
    prompt, rng = random_ids(0, 17), random.Random(tokens)
    kinds = {"greedy": {}, "seeded": {"temperature": 0.9, "top_p": 0.95, "seed": 11}}
    copies, answers = list(kinds) * 1000, {kind: Counter() for kind in kinds}

    async def send_copies(session):
        while copies:
            kind = copies.pop()
            reply = await ask(session, PLAIN | kinds[kind] | {"prompt": prompt, "max_tokens": tokens})
            answers[kind][json.dumps(reply["choices"])] += 1

    def stranger(prompt_lengths, output_lengths):
        body = {"prompt": random_ids(rng.random(), rng.randint(*prompt_lengths)), "ignore_eos": True}
        return body | {"max_tokens": rng.randint(*output_lengths), "temperature": rng.random()}

    async def send_traffic(session):
        next_flood = len(copies)
        while copies:
            if len(copies) > next_flood:
                await ask(session, stranger((1, 30), (1, 20)))
                continue
            next_flood -= flood_every
            # These three fit in the pool, and then outgrow it.
            await asyncio.gather(*(ask(session, stranger((350, 370), (120, 140))) for _ in range(3)))

    async def main():
        async with server.session() as session:
            await asyncio.gather(send_traffic(session), *(send_copies(session) for _ in range(16)))

    before = server.metrics()
    run(main())
    preemptions = server.growth_since(before)["num_preemptions_total"]
    print(f"{preemptions:.0f} preemptions")
    assert preemptions
    for kind, options in kinds.items():
        ((answer, count),) = answers[kind].items()
        expected = generate(llm, prompt, params(**options, max_tokens=tokens))
        assert (served_bits(json.loads(answer)), count) == (offline_bits(expected), 1000)
