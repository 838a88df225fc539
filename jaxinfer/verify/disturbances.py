"""Each way of disturbing the traffic, with the evidence that the disturbance really occurred."""

import random
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from jaxinfer.checkpoint import open_checkpoint
from jaxinfer.kv_bundle import KVBundle
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.system.progress import waiting
from jaxinfer.verify.adapters import adapters_row
from jaxinfer.verify.grammars import constrained_traffic, first_invalid, why_no_grammars
from jaxinfer.verify.new_process import NewProcess
from jaxinfer.verify.other_engines import in_a_changed_process, with_other_sizes
from jaxinfer.verify.own_prompts import OwnPrompts
from jaxinfer.verify.snapshots import snapshots_row
from jaxinfer.verify.subject import Outcome, Row, Subject, Trial
from jaxinfer.verify.traffic import (
    NEW_TOKENS,
    Entry,
    Results,
    Traffic,
    bits,
    first_difference,
    generated,
    guessable_traffic,
)
from jaxinfer.verify.windows import pool_of, windows_row

_IN_NEW_PROCESS = "Compiling and running the requests in a new process"
# The drafter for a model that comes with none.
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
_NGRAM |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}


def _buckets(trial: Trial) -> str:
    return (
        "buckets of "
        + ", ".join(map(str, sorted({rows for _, rows in trial.stats.steps_by_bucket})))
        + " rows"
    )


def _alone(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    trial = subject.run(traffic, seats=1)
    # Requests that wait for an adapter's slot may have used the same buckets, though in fewer steps.
    occurred = trial.stats.steps > base.stats.steps
    return Row("each request alone", occurred, _buckets(trial), base.difference(trial))


def _among_strangers(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    rng, crowd = random.Random(1), Traffic([], [])
    for index in reversed(range(len(traffic.prompts))):
        for _ in range(3):
            prompt = [rng.randrange(subject.vocab_size) for _ in range(rng.randint(1, 20))]
            params = SamplingParams(top_p=0.8, max_tokens=rng.randint(1, NEW_TOKENS), ignore_eos=True)
            crowd = crowd.plus(Traffic([prompt], [params]))
        crowd = crowd.plus(traffic.only([index]))
    trial = subject.run(crowd)
    crowded, usual = trial.stats.steps_by_bucket, base.stats.steps_by_bucket
    # The user's items may reach every bucket by themselves. A crowd then stays longer in the widest.
    widest = max(crowded, key=lambda bucket: (bucket[0] == "decode", bucket[1]))
    fuller = subject.layout.limits.seats > 1 and crowded[widest] > usual[widest]
    occurred = crowded.keys() != usual.keys() or (bool(traffic.names) and fuller)
    difference = first_difference(base.results, trial.results[::-4])
    return Row("reversed, among other requests", occurred, _buckets(trial), difference)


def _small_chunks(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    trial = subject.run(traffic, step_rows=min(53, max(1, subject.layout.limits.step_rows // 2)))
    evidence = f"{trial.stats.steps} steps instead of {base.stats.steps}"
    difference = base.difference(trial)
    return Row("small prefill chunks", trial.stats.steps > base.stats.steps, evidence, difference)


def _scored(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    # Scoring reports each token's own logprob, and no rank.
    drawn: Results = [
        [Entry(x.place, x.token, [(*x.logprobs[0][:2], None)]) for x in generated(r)] for r in base.results
    ]
    subject.restart()
    steps = subject.llm.stats.steps
    tokens = [[x.token for x in r] for r in drawn]
    scores = subject.llm.score(
        traffic.prompts, tokens, traffic.params, use_tqdm=False, lora_request=traffic.loras
    )
    steps = subject.llm.stats.steps - steps
    scored: Results = [
        [
            Entry("", token, [(token, bits(value), None)])
            for token, value in zip(s.token_ids, s.logprobs, strict=True)
        ]
        for s in scores
    ]
    evidence = f"{steps} steps instead of {base.stats.steps}"
    return Row(
        "scored in prefill, not decoded", steps < base.stats.steps, evidence, first_difference(drawn, scored)
    )


def _preempted(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    limits, prompts = subject.layout.limits, traffic.built_in().prompts
    # The newest request gives way, so the long one, which comes first, would only cost time.
    chosen = list(range(1, len(prompts)))
    pages = sum(-(-len(prompts[i]) // limits.page_size) for i in chosen)
    if limits.ranks > 1:
        # Ranks with room for the longest request might never fill. Copies of a short one crowd a small rank.
        chosen = chosen[-1:] * (limits.ranks + 1)
        pages = limits.ranks * -(-(len(prompts[-1]) + NEW_TOKENS) // limits.page_size)
    crowd = traffic.only(chosen)
    for spare in range(4):  # with too few, the last request would wait instead of being preempted
        trial = subject.run(crowd, **pool_of(pages + spare, limits))
        if trial.stats.preemptions:
            break
    count, results = trial.stats.preemptions, trial.results
    evidence = f"{count} preemptions"
    if own := range(len(prompts), len(traffic.prompts)):
        trials = [_behind_a_stranger(subject, traffic.only([i])) for i in own]
        chosen, results = [*chosen, *own], results + [trial.results[-1] for trial in trials]
        evidence += f", and {sum(t.stats.preemptions > 0 for t in trials)} of your {len(own)} requests"
    difference = first_difference([base.results[i] for i in chosen], results)
    return Row("a pool that preempts", count > 0, evidence, difference)


def _behind_a_stranger(subject: Subject, request: Traffic) -> Trial:
    """The two prompts fill the pool, and the stranger needs a new page within a few tokens."""
    limits, size = subject.layout.limits, subject.layout.limits.page_size
    (prompt,), (longest,) = request.prompts, request.lengths()
    pages = -(-longest // size) + 1
    length = min((pages - -(-len(prompt) // size)) * size - 4, subject.layout.max_length - 8)
    pair = Traffic([[0] * length], [SamplingParams(max_tokens=8, ignore_eos=True)]).plus(request)
    return subject.run(pair, **pool_of(pages * limits.ranks, limits), prefix_caching=False)


def _cached(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    subject.warm(traffic)
    trial = subject.generate(traffic)
    count = trial.stats.cached_tokens - base.stats.cached_tokens
    return Row("a warm prefix cache", count > 0, f"{count} tokens cached", base.difference(trial))


def _imported(subject: Subject, traffic: Traffic, base: Trial) -> Row:
    subject.warm(traffic)  # an export then computes only its last page
    requests = zip(traffic.prompts, traffic.loras, strict=True)
    sent = [subject.llm.export_kv(prompt, lora_request=lora).to_bytes() for prompt, lora in requests]
    subject.restart(prefix_caching=True)
    for data in reversed(sent):  # so that each prompt gets other pages than it left
        subject.llm.import_kv(KVBundle.from_bytes(data))
    trial = subject.generate(traffic)
    count = trial.stats.cached_tokens - base.stats.cached_tokens
    difference = base.difference(trial)
    return Row("prompts' KV exported and imported", count > 0, f"{count} imported tokens used", difference)


def _sharing(subject: Subject, traffic: Traffic) -> Row:
    name, longest, limits = (
        "prefixes read once for several requests",
        traffic.prompts[0],
        subject.layout.limits,
    )
    if not subject.layout.shares_prefixes:
        return Row(name, None, "it takes a GPU's kernels, one context rank, and no disable_cascade_attn")
    if len(longest) < 1000 or limits.seats < 12:
        return Row(name, None, f"it takes a max_model_len of {1001 + NEW_TOKENS} and a max_num_seqs of 12")
    prompts = [longest, longest[:700] + longest[:699:-1]] * 6  # two tasks under one system prompt
    sampled = traffic.built_in().params[-1]
    crowd = Traffic(prompts, [replace(sampled, seed=seed) for seed in range(len(prompts))])
    apart, together = (subject.run(crowd, prefix_caching=caching) for caching in (False, True))
    saved = together.stats.shared_key_reads
    occurred = saved > apart.stats.shared_key_reads
    return Row(name, occurred, f"{saved} keys not read again", apart.difference(together))


# With what the user is told meanwhile. The first two find the cache as the undisturbed run left it.
SCHEDULES: dict[Callable[[Subject, Traffic, Trial], Row], str] = {
    _cached: "with a warm prefix cache",
    _imported: "with imported KV",
    _alone: "one at a time",
    _among_strangers: "among others",
    _small_chunks: "in small chunks",
    _scored: "as scores",
    _preempted: "in a small pool",
}


def _speculation(first: Trial, second: Trial) -> Row:
    """One of the two trials had a drafter."""
    drafted = first.stats.drafted_tokens + second.stats.drafted_tokens
    accepted = first.stats.accepted_tokens + second.stats.accepted_tokens
    return Row(
        "speculation switched off" if first.stats.drafted_tokens else "speculation switched on",
        0 < accepted < drafted,
        f"{accepted} drafts accepted, {drafted - accepted} rejected",
        first.difference(second),
    )


def grammars_row(subject: Subject) -> tuple[Row, Trial | None]:
    """The row so far, and the trial that `with_speculation_switched` compares with."""
    name = "grammars: alone, preempted, scored, with speculation switched"
    if reason := why_no_grammars(subject):
        return Row(name, None, reason), None
    traffic = constrained_traffic(subject)
    base, alone = subject.run(traffic), subject.run(traffic, seats=1)
    crowded = [_behind_a_stranger(subject, traffic.only([i])) for i in range(len(traffic.prompts))]
    preemptions = sum(trial.stats.preemptions for trial in crowded)
    difference = (
        first_invalid(subject, base)
        or base.difference(alone)
        or first_difference(base.results, [trial.results[-1] for trial in crowded])
        or _scored(subject, traffic, base).difference
    )
    return Row(name, preemptions > 0, f"{preemptions} preemptions", difference), base


def with_speculation_switched(row: Row, base: Trial | None, subject: Subject) -> Row:
    if base is None:
        return row
    trial = subject.run(constrained_traffic(subject), seats=min(4, subject.layout.limits.seats))
    occurred = row.occurred and base.stats.drafted_tokens + trial.stats.drafted_tokens > 0
    _, _, drafts, difference = _speculation(base, trial)
    return Row(row.disturbance, occurred, f"{row.evidence}, {drafts}", row.difference or difference)


def check_contract(
    model: str, options: dict[str, Any], own: OwnPrompts | None = None
) -> Generator[Row, None, None]:
    """Compiling keeps few cores busy. So engines run side by side if there is room, or else in turn."""
    if drafter := options.get("speculative_config"):
        # An adaptive drafter might sit the whole check out.
        options = options | {"speculative_config": {**drafter, "adaptive": False}}
    with waiting(f"Opening {model}"):
        checkpoint = open_checkpoint(model, *map(options.get, ("revision", "download_dir", "hf_overrides")))
        if options.get("load_format") != "dummy":
            checkpoint.tensors()  # any download happens here, where its progress shows

    with ExitStack() as processes:
        changed: Iterator[Any] = processes.enter_context(
            NewProcess(in_a_changed_process, model, options, own)
        )
        with waiting("Starting a new process"):
            side_by_side = next(changed)
        if not side_by_side:  # it goes first, while this process holds none of the device's memory
            with waiting(_IN_NEW_PROCESS):
                changed = iter(list(changed))

        with waiting("Compiling and running the requests undisturbed"):
            subject = Subject(model, options)
            traffic = subject.traffic(own)
            args = model, options, subject.layout, traffic
            resized: Iterator[Outcome] = with_other_sizes(*args)
            if side_by_side:
                resized = processes.enter_context(NewProcess(with_other_sizes, *args))
            base = subject.run(traffic)
        for disturb, how in SCHEDULES.items():
            with waiting(f"Running the requests {how}"):
                row = disturb(subject, traffic, base)
            yield row
        with waiting("Running requests that share a prefix"):
            row = _sharing(subject, traffic)
        yield row
        with waiting("Running requests that outgrow a sliding window"):
            row = windows_row(subject)
        yield row
        with waiting("Running requests that start from a snapshot"):
            row = snapshots_row(subject)
        yield row

        with waiting("Running requests that have grammars"):
            row, constrained = grammars_row(subject)
        with waiting("Running the requests with and without speculation"):
            # A lookup is soon right among these requests, but a drafter may need longer.
            guessable = guessable_traffic(subject.vocab_size, subject.logprobs, 48 if drafter else 20)
            as_given = subject.run(guessable)
            as_given = as_given._replace(results=base.results + as_given.results)
            del subject
            subject = Subject(model, options | {"speculative_config": None if drafter else _NGRAM})
            # With few requests at once, the drafts fit in buckets that are compiled already.
            switched = subject.run(traffic.plus(guessable), seats=min(4, subject.layout.limits.seats))
            row = with_speculation_switched(row, constrained, subject)
            del subject
        yield _speculation(as_given, switched)
        yield row
        with waiting("Running requests that have adapters"):
            row = adapters_row(model, options, traffic, base)
        yield row

        yield from _compared(resized, base, "Compiling and running with other sizes and devices")
        yield from _compared(changed, base, _IN_NEW_PROCESS)


def _compared(outcomes: Iterator[Outcome], base: Trial, under_way: str) -> Iterator[Row]:
    while True:
        with waiting(under_way):
            row, trial = next(outcomes, (None, None))
        if row is None:
            return
        if trial:  # which may have left out the long request
            same_requests = base._replace(results=base.results[-len(trial.results) :])
            row = row._replace(difference=same_requests.difference(trial))
        yield row
