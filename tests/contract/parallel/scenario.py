"""Traffic that reaches every path of a sharded step. As a script, it is one process of several."""

import json
import sys

import jax

from tests.support.helpers import bits, generate, params, random_ids, small_llm

LONG = random_ids(0, 1100)  # three segments


def sharded_llm(model, tensor=1, context=1, **options):
    """A context rank's pool is too small for the long prompt."""
    sizes = {"max_model_len": 1140, "max_num_seqs": 4, "max_num_batched_tokens": 16}
    sizes["num_gpu_blocks_override"] = 72 if context == 1 else 40
    sizes |= {"tensor_parallel_size": tensor, "decode_context_parallel_size": context}
    return small_llm(model, **sizes | options)


def results(llm):
    """All bits and digests, once the disturbances have been seen to happen."""
    sampled = params(temperature=0.9, top_p=0.9, seed=3, repetition_penalty=1.2, max_tokens=24)
    # A decode rides along with extends and fresh chunks.
    mixed = generate(llm, [[7], LONG, [1, 2, 3]], [sampled, params(), params()])
    hit = generate(llm, [[*LONG[:1030], 5, 6]], params(max_tokens=4))
    assert hit[0].num_cached_tokens == 1024
    crossing = generate(llm, [LONG[:505], LONG[:1020]], sampled)  # each decodes into a new segment

    # A prefix hit starts on its prefix's rank, so these outgrow one pool however many there are.
    preemptions = llm.stats.preemptions
    crowded = generate(llm, [[*LONG[:16], token] for token in range(4)], params(max_tokens=300))
    assert llm.stats.preemptions > preemptions
    constrained = generate(
        llm, [[7]], params(temperature=1, seed=1, n=2, structured_outputs={"regex": "[a-f]+"})
    )
    digests = [llm.export_kv(prompt).digest for prompt in (LONG, [1, 2, 3])]
    return repr((bits(mixed + hit + crossing + crowded + constrained), digests, llm.fingerprint))


def short_result(llm):
    return repr(bits(generate(llm, [[1]])))


def main(model, port, process, fate):
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(process), heartbeat_timeout_seconds=10)
    llm = sharded_llm(model, tensor=2, context=2)
    if fate == "finish":
        try:
            generate(llm, [[int(process)]])
        except ValueError as error:
            report = {"refusal": str(error), "results": results(llm)}
        bundles = [llm.export_kv([token] * 3) for token in range(2)]
        try:
            llm.import_kv(bundles[int(process)])
        except ValueError as error:
            print(json.dumps(report | {"import": str(error)}))
    else:
        while True:
            print("running", short_result(llm), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
