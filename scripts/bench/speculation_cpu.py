"""Measure the acceptance and the speed-up of speculation with real weights, on the CPU.

ngram gets a text-editing task, and a draft model gets MT-Bench. A time covers a whole call, prefill included.
"""

import json
import time
from argparse import ArgumentParser
from collections import Counter
from pathlib import Path
from typing import Any

from jaxinfer import LLM, SamplingParams
from jaxinfer.llm import instance_of
from scripts.command import positive, report
from scripts.llms import Drafting, finish_last_step, without_compiling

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
    """The tokens, and what they took."""

    def run() -> tuple[list[int], Any]:
        llm.reset_prefix_cache()
        wall, cpu = time.perf_counter(), time.process_time()
        (output,) = llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)
        finish_last_step(llm)
        spent = Counter({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu})
        return output.outputs[0].token_ids, spent

    (token_ids, spent), before, after = without_compiling(llm, run)
    spent["steps"] = after.steps - before.steps
    for name in ("drafted", "accepted"):
        counts = getattr(after, f"{name}_by_position") - getattr(before, f"{name}_by_position")
        spent.update({name: counts.total()} | {(name, position): n for position, n in counts.items()})
    return token_ids, spent


def compare(llm: LLM, drafting: Drafting, texts: list[str], params: SamplingParams, method: str) -> None:
    """The modes take turns on each text, so that other load on the machine falls on them alike."""
    engines = {mode: drafting.new_engine(mode) for mode in MODES}
    totals: dict[str, Counter[Any]] = {mode: Counter() for mode in MODES}
    for text in texts:
        outputs = set()
        for mode in MODES:
            drafting.use(mode, engines[mode])
            token_ids, spent = answer(llm, text, params)
            outputs.add(tuple(token_ids))
            totals[mode].update(spent, tokens=len(token_ids))
        if len(outputs) > 1:
            raise SystemExit("Speculation changed the output. Run `python -m jaxinfer.verify`.")
    for mode, total in totals.items():
        positions = [i for i in range(instance_of(llm).description.drafts) if total["drafted", i]]
        report(
            f"{method}, temperature {params.temperature}, {mode}",
            **{key: total[key] for key in ("tokens", "steps", "drafted", "accepted", "cpu", "wall")},
            acceptance_by_position=[total["accepted", i] / total["drafted", i] for i in positions],
            **{f"{key}_speed_up": totals["plain"][key] / total[key] for key in ("cpu", "wall")},
        )


def main(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, required=True, help="MT-Bench's questions, as JSON lines with `turns`")
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--methods", nargs="+", choices=("ngram", "draft_model"), default=["ngram", "draft_model"])
    add("--questions", type=positive, default=4, help="spread evenly over the file")
    add("--max-tokens", type=positive, default=48)
    add("--drafts", type=positive, default=3)
    args = parser.parse_args()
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
        drafting = Drafting(llm)
        for temperature in (0, 0.8):
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=args.max_tokens)
            compare(llm, drafting, texts, params, method)
        del llm, drafting
