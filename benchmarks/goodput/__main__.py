"""Train under one seeded series of kills, and measure the share of wall time that goes into useful training.

python -m benchmarks.goodput                        # all contenders in turn, about twelve minutes for each
python -m benchmarks.goodput distckpt torch.save    # only these
python -m benchmarks.goodput.chart build/goodput.json
"""

import argparse
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.goodput.measure import CONTENDERS, Setup, measure
from benchmarks.goodput.report import check_losses, conclude, markdown
from benchmarks.results_file import write_report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("contenders", nargs="*", help=f"any of {', '.join(CONTENDERS)}")
    add("--json", type=Path, default=Path("build/goodput.json"), help="the results (default: %(default)s)")
    add("--folder", type=Path, help="on the disk to measure; by default a temporary folder")
    add("--size", choices=["tiny", "small", "medium", "gpt2"], default="medium", help="medium has 11M parameters")
    add("--kills", type=int, default=10)
    add("--gap", type=float, default=45.0, help="the mean seconds of training between two kills")
    add("--seed", type=int, default=0, help="chooses the moments and the victims")
    args = parser.parse_args()
    if unknown := [name for name in args.contenders if name not in CONTENDERS]:
        parser.error(f"there is no contender {unknown[0]!r}; there are {', '.join(CONTENDERS)}")
    if args.kills < 1 or args.gap <= 0:
        parser.error("--kills and --gap must be positive")
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    setup = Setup(args.size, args.kills, args.gap, args.seed)
    report = {"setup": asdict(setup), "results": {}}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the job is stopped

    for name, result in measure(list(dict.fromkeys(args.contenders or CONTENDERS)), setup, args.folder):
        report = {"setup": report["setup"], "results": report["results"] | {name: result}}
        report |= conclude(report)
        write_report(args.json, report)
    print(markdown(report))
    check_losses(report["results"])


if __name__ == "__main__":
    main()
