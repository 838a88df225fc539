"""Stream random completions from a running server, and print latency percentiles."""

import asyncio
import json
import os
import random
import sys
import time
from argparse import ArgumentParser, Namespace
from itertools import pairwise
from typing import Any

import aiohttp
import numpy as np

from scripts.command import positive, report
from scripts.workloads import timed

Arrivals = list[tuple[float, int]]  # each chunk's seconds since the request left, and its tokens


async def stream(http: aiohttp.ClientSession, body: dict[str, Any]) -> Arrivals:
    start, arrivals = time.perf_counter(), []
    async with http.post("/v1/completions", json=body) as response:
        if response.status != 200:
            raise ValueError(f"The server answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise ValueError(f"A stream failed: {chunk['error']}")
                arrivals.append((time.perf_counter() - start, len(chunk["choices"][0]["token_ids"])))
    return arrivals


async def load(args: Namespace) -> list[Arrivals]:
    common = {"stream": True, "temperature": 0.6, "ignore_eos": True, "return_token_ids": True}
    # Every vocabulary has 256 ids. The prompts are new in each run, so the prefix cache cannot help.
    bodies = (
        {"prompt": list(random.randbytes(args.prompt_tokens)), "max_tokens": args.output_tokens, **common}
        for _ in range(args.requests)
    )
    async with aiohttp.ClientSession(
        args.url,
        headers={"Authorization": f"Bearer {args.api_key}"} if args.api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        read_bufsize=2**22,  # a first chunk holds the prompt's ids
    ) as http:

        async def client() -> list[Arrivals]:
            return [await stream(http, body) for body in bodies]

        clients = await asyncio.gather(*(client() for _ in range(args.clients)))
    return [arrivals for requests in clients for arrivals in requests]


def percentiles_ms(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in (50, 90, 99) if seconds}


def main(parser: ArgumentParser) -> None:
    parser.add_argument("url", help="the server's or the proxy's, such as http://127.0.0.1:8000")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--clients", type=positive, default=16, help="each sends one request after another")
    parser.add_argument("--requests", type=positive, default=64, help="in all")
    parser.add_argument("--prompt-tokens", type=positive, default=128)
    parser.add_argument("--output-tokens", type=positive, default=128)
    args = parser.parse_args()
    try:
        requests, seconds = timed(asyncio.run, load(args))
    except (aiohttp.ClientError, ValueError) as error:
        sys.exit(f"error: {error}")
    tokens = sum(n for arrivals in requests for _, n in arrivals)
    gaps = [later[0] - earlier[0] for arrivals in requests for earlier, later in pairwise(arrivals)]
    report(
        "server",
        requests=len(requests),
        output_tokens=tokens,
        output_tokens_per_s=tokens / seconds,
        first_token_ms=percentiles_ms([arrivals[0][0] for arrivals in requests]),
        between_tokens_ms=percentiles_ms(gaps),
        tokens_per_chunk=tokens / sum(map(len, requests)),  # those of one chunk have no gap
    )
