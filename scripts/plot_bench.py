"""Draw bench.py's results as speeds relative to bench_peer.py's, with the H100's limit for decode."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from standard import DECODE_STEPS

KINDS = {"decode_step_ms": "decode step", "prefill_ms": "prefill"}
WEIGHT_BYTES = 15.0e9  # all but the embedding table
KV_BYTES_PER_TOKEN = 128 * 1024
BYTES_PER_MS = 3.0e9  # what a copy reaches


def decode_floor_ms(workload: str) -> float:
    """The time to read the weights and the KV cache once, at the mean context of the timed steps."""
    batch, context = map(int, workload.split("x"))
    return (WEIGHT_BYTES + batch * (context + DECODE_STEPS / 2) * KV_BYTES_PER_TOKEN) / BYTES_PER_MS


def read(results: Path) -> dict[str, dict[str, float]]:
    return {line.pop("workload"): line for line in map(json.loads, results.read_bytes().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="what bench.py printed")
    parser.add_argument("peer", type=Path, help="what bench_peer.py printed")
    parser.add_argument("picture", type=Path, help="the file to write, such as speed.svg")
    args = parser.parse_args()
    ours, peer = read(args.ours), read(args.peer)
    peer.pop("distinct answers", None)  # not a speed

    bars = []
    for workload, figures in peer.items():
        for figure, theirs in figures.items():
            ratio = ours[workload][figure] / theirs
            limit = theirs / decode_floor_ms(workload) if figure == "decode_step_ms" else None
            label = f"{KINDS[figure]}, {workload}" if figure in KINDS else workload
            bars.append((figure, label, 1 / ratio if figure in KINDS else ratio, limit))
    _, labels, speeds, limits = zip(*sorted(bars, key=lambda bar: (bar[0] not in KINDS, bar[0])), strict=True)

    _, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    drawn = axes.barh(labels, speeds, color="#3b74b8", label="jaxinfer")
    axes.bar_label(drawn, fmt="%.2f", label_type="center", color="white")
    limited = [(limit, label) for limit, label in zip(limits, labels, strict=True) if limit]
    axes.plot(
        *zip(*limited, strict=True), "|", color="#c2452d", markersize=14, label="memory bandwidth's limit"
    )
    axes.axvline(1, color="black", linewidth=1, label="mini-SGLang")
    axes.set(xlabel="speed relative to mini-SGLang (Llama-3.1-8B's shape, H100)")
    axes.invert_yaxis()
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    plt.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
