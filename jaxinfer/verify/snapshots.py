"""Requests that start from a snapshot of a recurrent state, against the same ones computed from the start."""

import random
from dataclasses import replace

from jaxinfer.sampling_params import SamplingParams
from jaxinfer.verify.subject import Row, Subject
from jaxinfer.verify.traffic import NEW_TOKENS, Traffic, first_difference, generated


def snapshots_row(subject: Subject) -> Row:
    name, limits = "a recurrent state restored from a snapshot", subject.layout.limits
    if not limits.snapshots:
        return Row(name, None, "it takes a model with delta nets, such as Qwen3.5")
    interval, size = limits.snapshot_interval, limits.page_size
    turn = interval * -(-3 * size // interval)  # the first output passes this position, and leaves a snapshot
    if limits.snapshots < 4 or subject.layout.max_length < turn + 3 * NEW_TOKENS:
        return Row(
            name, None, f"it takes room for 4 snapshots and a max_model_len of {turn + 3 * NEW_TOKENS}"
        )

    rng = random.Random(4)
    prompt = [rng.randrange(subject.vocab_size) for _ in range(turn - NEW_TOKENS // 2)]
    sampled = SamplingParams(max_tokens=NEW_TOKENS, logprobs=subject.logprobs, ignore_eos=True)
    params = [replace(sampled, seed=seed) for seed in range(4)]
    # Two samples of a prompt, and one that parts from it. Later comes the first's next turn.
    prompts = [prompt, prompt, prompt[:size] + prompt[::-1][:5]]
    first = subject.run(Traffic(prompts, params[:3]), prefix_caching=True)
    next_turn = prompt + [entry.token for entry in generated(first.results[0])] + prompt[:5]
    second = subject.generate(Traffic([next_turn], params[3:]))
    afresh = subject.run(Traffic([*prompts, next_turn], params), prefix_caching=False)

    hits = first.stats.restored_snapshots + second.stats.restored_snapshots
    skipped = first.stats.cached_tokens + second.stats.cached_tokens
    occurred = hits == 3 and second.stats.cached_tokens >= turn and not afresh.stats.restored_snapshots
    evidence = f"{hits} hits (a sample, a fork, a next turn) skipped {skipped} tokens"
    return Row(name, occurred, evidence, first_difference(afresh.results, first.results + second.results))
