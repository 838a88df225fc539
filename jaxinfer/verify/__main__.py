"""The command: a row for each disturbance, and an exit status of 0 only if all occurred and no bit moved."""

import os
from collections.abc import Sequence

from jaxinfer.options.flags import Parser, add_engine_flags, engine_options
from jaxinfer.system.command import run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        "python -m jaxinfer.verify", "Check that no disturbance changes a bit of a request's output."
    )
    add_engine_flags(parser)
    args = parser.parse_args(argv)
    options = engine_options(args)
    from jaxinfer.verify.disturbances import check_contract
    from jaxinfer.verify.subject import Row

    rows: list[Row] = []
    for row in check_contract(args.model, options):
        if not rows:
            print(f"{'Disturbance':70}{'Occurred':10}{'Bits':8}Evidence")
        verdicts = f"{'yes' if row.occurred else 'NO':10}{'MOVED' if row.difference else 'same':8}"
        if row.occurred is None:
            verdicts = f"{'skipped':18}"
        print(f"{row.disturbance:70}{verdicts}{row.evidence}", flush=True)
        if row.difference:
            print(f"    first at {row.difference}")
        rows.append(row)
    if any(row.difference for row in rows):
        print("FAILED: the contract does not hold here.")
        return 1
    if any(row.occurred is False for row in rows):
        print(
            "NOT PROVEN: these options rule a disturbance out. Use the default batch and pool sizes and, "
            "if no draft was accepted, a drafter that was trained for this model."
        )
        return 1
    skipped = sum(row.occurred is None for row in rows)
    but = f" but the {skipped} skipped" if skipped else ""
    print(f"PASSED: every disturbance{but} occurred, and no bit moved.")
    return 0


if __name__ == "__main__":
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # for the parallel rows; JAX is not imported yet
    run_command(main)
