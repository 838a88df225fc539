"""Acceptance and speed-up with real weights: one JSON line for each method, temperature and mode.

ngram gets a text-editing task, and a draft model gets MT-Bench. A time covers a whole call, prefill included.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine.engine import Engine

INSTRUCTION = "Correct the spelling mistakes in this text. Reply with the corrected text only.\n\n"
PASSAGES = [
    "The libary opens at nine every morning and closes at six. Visitors may borow up to five books at a "
    "time, and must return them within three weeks. A quiet room on the second floor is reserved for studdy.",
    "To make the soup, chop two onions and fry them gentley in butter. Add the carrots and a litre of stock, "
    "then simmer for twenty minuts. Season with salt and pepper, and serve it hot with fresh bread.",
    "The train to the coast leaves from platform four. Passengers should arive ten minutes early and keep "
    "their tickets untill the end of the journey. Bicycles travel free in the last carriage at weekends.",
    "Our team finished the new release on Thursday. It fixes the crash that occured when a file was missing, "
    "and it starts twice as fast. Please report any problems before the begining of next month.",
]
MODES = ("plain", "always", "adaptive")


def answer(llm: LLM, text: str, params: SamplingParams) -> tuple[list[int], Counter[Any]]:
    """The tokens, and what they took. A run during which anything compiled does not count."""
    while True:
        llm.reset_prefix_cache()
        before, wall, cpu = llm.stats, time.perf_counter(), time.process_time()
        (output,) = llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)
        llm._client.step()  # waits for a step that was launched past the end
        spent: Any = Counter({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu})
        if (after := llm.stats).compilations == before.compilations:
            break
    spent["steps"] = after.steps - before.steps
    for name in ("drafted", "accepted"):
        counts = getattr(after, f"{name}_by_position") - getattr(before, f"{name}_by_position")
        spent.update({name: counts.total()} | {(name, position): n for position, n in counts.items()})
    return output.outputs[0].token_ids, spent


def compare(llm: LLM, texts: list[str], params: SamplingParams) -> Iterator[dict[str, Any]]:
    """The modes take turns on each text, so that other load on the machine falls on them alike."""
    core, drafter = llm._core, llm._core.runner.drafter
    assert core.speculation
    policies = None, replace(core.speculation, costs=None), core.speculation
    engines = [Engine(core.runner, core.layout.limits, core.stats, policy) for policy in policies]
    totals: dict[str, Counter[Any]] = {mode: Counter() for mode in MODES}
    tokens = 0
    for text in texts:
        outputs = []
        for mode, core.engine in zip(MODES, engines, strict=True):
            core.runner.drafter = None if mode == "plain" else drafter
            output, spent = answer(llm, text, params)
            outputs.append(output)
            totals[mode].update(spent)
        if any(output != outputs[0] for output in outputs):
            raise SystemExit("Speculation changed the output. Run `python -m jaxinfer.verify`.")
        tokens += len(outputs[0])
    for mode, total in totals.items():
        positions = [i for i in range(core.speculation.drafts) if total["drafted", i]]
        yield {
            "mode": mode,
            "tokens": tokens,
            **{key: round(total[key], 1) for key in ("steps", "drafted", "accepted", "cpu", "wall")},
            "acceptance_by_position": [
                round(total["accepted", i] / total["drafted", i], 2) for i in positions
            ],
            **{f"{key}_speed_up": round(totals["plain"][key] / total[key], 2) for key in ("cpu", "wall")},
        }


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", type=Path, required=True, help="MT-Bench's questions, as JSON lines with `turns`")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--methods", nargs="+", choices=("ngram", "draft_model"), default=["ngram", "draft_model"])
    add("--questions", type=int, default=4, help="spread evenly over the file")
    add("--max-tokens", type=int, default=48)
    add("--drafts", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    questions = [json.loads(line)["turns"][0] for line in args.prompts.read_text().splitlines()]
    questions = questions[:: max(1, len(questions) // args.questions)][: args.questions]
    edits = [INSTRUCTION + text for text in PASSAGES]
    tasks: dict[str, tuple[dict[str, Any], list[str]]] = {
        "ngram": ({"prompt_lookup_min": 2, "prompt_lookup_max": 4}, edits),
        "draft_model": ({"model": args.draft_model}, questions),
    }
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 1024}
    for method in args.methods:
        keys, texts = tasks[method]
        config = keys | {"method": method, "num_speculative_tokens": args.drafts}
        llm = LLM(args.model, speculative_config=config, num_gpu_blocks_override=64, **sizes)
        for temperature in (0, 0.8):
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=args.max_tokens)
            for figures in compare(llm, texts, params):
                print(json.dumps({"method": method, "temperature": temperature} | figures), flush=True)
        del llm


if __name__ == "__main__":
    main()
