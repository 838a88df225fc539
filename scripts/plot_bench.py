"""Draw the JSON lines of bench.py as speeds relative to the peer's, with the hardware's limit for decode."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

REFERENCE = Path(__file__).with_name("h100_reference.json")
KINDS = {"decode_step_ms": "decode step", "prefill_ms": "prefill"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what bench.py printed")
    parser.add_argument("picture", type=Path, help="the file to write, such as speed.svg")
    args = parser.parse_args()
    ours = {line["workload"]: line for line in map(json.loads, args.results.read_bytes().splitlines())}
    reference = json.loads(REFERENCE.read_bytes())

    bars = []
    for workload, figures in reference["peer"].items():
        for figure, theirs in figures.items():
            ratio = ours[workload][figure] / theirs
            floor = reference["decode_floor_ms"][workload] if figure == "decode_step_ms" else None
            label = f"{KINDS[figure]}, {workload}" if figure in KINDS else workload
            bars.append((figure, label, 1 / ratio if figure in KINDS else ratio, floor and theirs / floor))
    _, labels, speeds, limits = zip(*sorted(bars, key=lambda bar: (bar[0] not in KINDS, bar[0])), strict=True)

    _, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    drawn = axes.barh(labels, speeds, color="#3b74b8", label="jaxinfer")
    axes.bar_label(drawn, fmt="%.2f", label_type="center", color="white")
    limited = [(limit, label) for limit, label in zip(limits, labels, strict=True) if limit]
    axes.plot(
        *zip(*limited, strict=True), "|", color="#c2452d", markersize=14, label="memory bandwidth's limit"
    )
    axes.axvline(1, color="black", linewidth=1, label="mini-SGLang")
    axes.set(xlabel="speed relative to mini-SGLang (Llama-3.1-8B's shape, H100)", xlim=(0, 1.3))
    axes.invert_yaxis()
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    plt.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
