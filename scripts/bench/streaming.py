"""Time the mixed workload offline, and then streamed by AsyncLLM to a client for each request."""

import asyncio
import time
from argparse import ArgumentParser

from jaxinfer import AsyncLLM, SamplingParams
from jaxinfer.sampling_params import RequestOutputKind
from scripts.command import positive, report
from scripts.llms import add_model_flags, load
from scripts.workloads import mixed_requests, timed


def main(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--clients", type=positive, default=256)
    parser.add_argument("--lengths", type=positive, nargs=2, default=(100, 1024), help="in and out")
    args = parser.parse_args()
    llm = load(args)
    llm.warm_up()  # the workload passes through most buckets, and this compiles them side by side
    prompts, lengths = mixed_requests(args.clients, *args.lengths)
    common = {"temperature": 0.6, "ignore_eos": True, "output_kind": RequestOutputKind.DELTA}
    params = [SamplingParams(max_tokens=n, seed=seed, **common) for seed, n in enumerate(lengths)]

    outputs, offline_s = timed(llm.generate, prompts, params, use_tqdm=False)
    expected = [(output.outputs[0].token_ids, output.outputs[0].text) for output in outputs]
    tokens = sum(len(token_ids) for token_ids, _ in expected)
    report("offline", output_tokens_per_s=tokens / offline_s)
    llm.reset_prefix_cache()
    engine, updates = AsyncLLM.from_llm(llm), 0

    async def client(ids: list[int], sampling: SamplingParams) -> tuple[list[int], str]:
        nonlocal updates
        token_ids, pieces = [], []
        async for output in engine.generate(ids, sampling):
            token_ids += output.outputs[0].token_ids
            pieces.append(output.outputs[0].text)
        updates += len(pieces)
        return token_ids, "".join(pieces)

    async def stream_all() -> None:
        start, cpu_start = time.perf_counter(), time.thread_time()
        answers = await asyncio.gather(*map(client, prompts, params))
        seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
        if answers != expected:
            raise SystemExit("The streamed answers differ from the offline ones.")
        report(
            "streamed",
            output_tokens_per_s=tokens / seconds,
            ratio_to_offline=offline_s / seconds,
            tokens_per_update=tokens / updates,  # above 1, the clients fell behind and got tokens in clumps
            event_loop_us_per_update=1e6 * cpu_seconds / updates,
        )

    asyncio.run(stream_all())
