"""Count the GSM8K answers that change with batching alone, under lm-eval, in jaxinfer and in transformers.

Each run is saved as it ends and never repeated, so the runs can be done one at a time. The float32 runs
score the worked solutions instead, to compare the two engines' log-likelihoods.
"""

import json
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import yaml
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from jaxinfer.eval.model import JaxinferLM

SHOTS, MAX_LENGTH = 5, 2048
SMALL_POOL = {"block_size": 16, "num_gpu_blocks_override": MAX_LENGTH // 16}
RUNS: dict[str, dict[str, Any]] = {
    "jaxinfer-64": {"dtype": "bfloat16", "max_num_seqs": 64},
    "jaxinfer-1": {"dtype": "bfloat16", "max_num_seqs": 1},
    "jaxinfer-small-pool": {"dtype": "bfloat16", "max_num_seqs": 64, **SMALL_POOL},
    "hf-1": {"dtype": "bfloat16", "batch_size": 1},
    "hf-16": {"dtype": "bfloat16", "batch_size": 16},
    "jaxinfer-float32": {"dtype": "float32"},
    "hf-float32": {"dtype": "float32"},
    # PyTorch's float32 log-softmax has an error that adds up over a long continuation.
    "hf-float32-softmax64": {"dtype": "float32", "softmax_dtype": "float64"},
}
COMPARISONS = [("jaxinfer-64", "jaxinfer-1"), ("jaxinfer-64", "jaxinfer-small-pool"), ("hf-1", "hf-16")]
Run = dict[str, Any]


def task_config(args: Namespace, scoring: bool) -> dict[str, Any]:
    """lm-eval's own gsm8k task, on the rows of the file."""
    rows = [json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()]
    if not 0 < args.questions <= len(rows) - SHOTS:
        raise SystemExit(f"error: --questions must be from 1 to {len(rows) - SHOTS} for this file.")
    splits = {"test": rows[: args.questions], "train": rows[-SHOTS:]}
    data = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in splits.items()})
    config = yaml.safe_load((files("lm_eval") / "tasks/gsm8k/gsm8k.yaml").read_text())
    config |= {"custom_dataset": lambda **_: data, "fewshot_config": {"sampler": "first_n"}}
    config["generation_kwargs"]["max_gen_toks"] = args.max_gen_toks
    if scoring:
        del config["generation_kwargs"], config["filter_list"]
        config |= {"output_type": "loglikelihood", "num_fewshot": 0, "metric_list": [{"metric": "acc"}]}
        config["doc_to_target"] = " {{answer}}"
    return config


def evaluate(name: str, args: Namespace) -> Run:
    tasks = TaskManager(include_defaults=False).load([task_config(args, scoring="float32" in name)])
    engine = get_model(name.partition("-")[0])
    model = engine(args.model, max_length=MAX_LENGTH, device=args.device, **RUNS[name])
    results = lm_eval.evaluate(model, tasks, bootstrap_iters=0, log_samples=True)
    preemptions = model.llm.stats.preemptions if isinstance(model, JaxinferLM) else None
    return {"samples": results["samples"]["gsm8k"], "preemptions": preemptions}


def column(run: Run, field: str, answer_filter: str = "flexible-extract") -> list[Any]:
    """lm-eval logs each question once for each way of extracting its answer."""
    return [sample[field] for sample in run["samples"] if sample["filter"] == answer_filter]


def report(runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        if marks := column(run, "exact_match"):
            preempted = "" if run["preemptions"] is None else f", {run['preemptions']} preemptions"
            print(f"{name}: {sum(marks):.0f} of {len(marks)} correct{preempted}")
    for first, second in COMPARISONS:
        if first in runs and second in runs:
            texts, numbers = (
                sum(a != b for a, b in zip(column(runs[first], key), column(runs[second], key), strict=True))
                for key in ("resps", "filtered_resps")
            )
            logs = "are identical" if runs[first]["samples"] == runs[second]["samples"] else "differ"
            print(f"{first} and {second}: {texts} texts and {numbers} numbers changed, logged samples {logs}")
    for name in ("hf-float32", "hf-float32-softmax64"):
        if "jaxinfer-float32" in runs and name in runs:
            ours, theirs = (column(runs[key], "filtered_resps", "none") for key in ("jaxinfer-float32", name))
            gap = max(abs(a[0][0] - b[0][0]) for a, b in zip(ours, theirs, strict=True))
            print(f"jaxinfer-float32 and {name}: {len(ours)} log-likelihoods differ by at most {gap:.1e}")


def main(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="GSM8K as JSON lines; the last five are the worked examples")
    parser.add_argument("--output", type=Path, required=True, help="the folder that keeps the runs")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--questions", type=int, default=50)
    parser.add_argument("--max-gen-toks", type=int, default=64)
    parser.add_argument("--device", default="cpu", help="for transformers")
    args = parser.parse_args()

    # Runs made under other settings must not be compared with these.
    settings = [args.model.replace("/", "_"), args.data.stem, args.questions, args.max_gen_toks, args.device]
    folder = args.output / "-".join(map(str, settings))
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.json" for name in RUNS}
    for name in args.runs:
        if not paths[name].exists():
            paths[name].write_text(json.dumps(evaluate(name, args)))
    report({name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()})
