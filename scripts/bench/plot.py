"""Draw our speed over the peer's, from the lines that `standard` and `peer` printed. It needs matplotlib."""

import json
from argparse import ArgumentParser
from pathlib import Path

from scripts.workloads import BATCHES

Speeds = dict[str, dict[str, float]]  # by figure, and then by workload

_BATCHES = {f"{n}x{context}": f"{n} x {context:,}" for n, context in BATCHES}
# For each figure, its panel's title and the labels of its workloads.
PANELS = {
    "output_tokens_per_s": ("Output tokens per second", {x: x for x in ("rollouts", "agents", "mixed")}),
    "decode_step_ms": ("Decode step", _BATCHES),
    "prefill_ms": ("Prefill", _BATCHES),
}
_COLOURS = "#1f5fa8", "#e08a1e", "#3a9d7c", "#b0569c", "#777777"
_LABEL_ROOM = 0.55  # beyond the longest bar


def read(path: str) -> dict[str, dict[str, float]]:
    return {line["workload"]: line for line in map(json.loads, Path(path).read_bytes().splitlines())}


def speeds(our_path: str, peer_path: str) -> Speeds:
    """Of the workloads that both ran."""
    ours, peer = read(our_path), read(peer_path)

    def ratio(figure: str, name: str) -> float:
        our, their = ours[name][figure], peer[name][figure]
        return their / our if figure.endswith("_ms") else our / their

    return {
        figure: {name: ratio(figure, name) for name in names if name in ours and name in peer}
        for figure, (_, names) in PANELS.items()
    }


def draw(runs: dict[str, Speeds], output: Path) -> None:
    from matplotlib.figure import Figure

    found = {figure: [x for run in runs.values() for x in run[figure].values()] for figure in PANELS}
    widths = {figure: max(1, *ratios) + _LABEL_ROOM for figure, ratios in found.items() if ratios}
    picture = Figure(figsize=(8, 2.2 + 0.45 * len(runs)), layout="constrained")
    # Each is as wide as its range, so that all have one scale.
    (panels,) = picture.subplots(ncols=len(widths), width_ratios=list(widths.values()), squeeze=False)
    thickness, legend = 0.84 / max(2, len(runs)), {}
    for axes, (figure, width) in zip(panels, widths.items(), strict=True):
        title, labels = PANELS[figure]
        names = [name for name in labels if any(name in run[figure] for run in runs.values())]
        for row, name in enumerate(names):
            group = {label: run[figure][name] for label, run in runs.items() if name in run[figure]}
            for place, (label, ratio) in enumerate(group.items()):
                height = row + (place - (len(group) - 1) / 2) * thickness
                colour = _COLOURS[list(runs).index(label) % len(_COLOURS)]
                legend[label] = axes.barh(height, ratio, 0.9 * thickness, color=colour)
                # Past the line at 1, which would cross the label of a shorter bar.
                axes.text(max(ratio, 1) + 0.05, height, f"{ratio:.2f}", va="center_baseline", size=9)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(title, loc="left", size=10, weight="bold")
        axes.set(xlim=(0, width), xticks=range(int(width) + 1), ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), [labels[name] for name in names])
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    picture.legend([legend[x] for x in runs], runs, loc="outside upper center", ncols=4, frameon=False)
    picture.supxlabel("jaxinfer's speed over mini-SGLang's. Batches are requests x prompt tokens.", size=10)
    picture.savefig(output, dpi=125)


def main(parser: ArgumentParser) -> None:
    add, words = parser.add_argument, ("LABEL", "OURS", "PEER")
    add("--run", nargs=3, action="append", required=True, metavar=words, help="once for each shape")
    add("--output", type=Path, required=True, help="the picture, such as docs/speed.png")
    args = parser.parse_args()
    runs = {label: speeds(ours, peer) for label, ours, peer in args.run}
    for label, run in runs.items():
        if not any(run.values()):
            parser.error(f"the two files of {label} share no workload that can be drawn")
    draw(runs, args.output)
