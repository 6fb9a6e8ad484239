"""Runs the chosen scenarios, and prints their results as Markdown."""

import argparse
import resource
import signal
import sys
from pathlib import Path

from .report import describe_machine
from .rig import BenchError, Options, Rig
from .scenarios import (
    bodies,
    catalogue,
    checks,
    collector,
    crowd,
    delegation,
    etcd,
    failing,
    instances,
    names,
    overload,
    pair,
    paused,
    propagation,
    rate,
    sessions,
    sizing,
    slots,
    soak,
    startup,
    streams,
    versus,
    workers,
)

ROUTING = [paused, collector, slots, overload, failing, sessions]
DEFAULT = [pair, startup, checks, delegation, streams, instances, propagation, *ROUTING]
ON_REQUEST = [rate, bodies, workers, etcd, names, catalogue, sizing, soak, crowd, versus]
SCENARIOS = {module.__name__.rpartition(".")[2]: module for module in DEFAULT + ON_REQUEST}


def main() -> None:
    listing = [
        f"  {name:12} {'*' if module in DEFAULT else ' '} {str(module.__doc__).splitlines()[0]}"
        for name, module in SCENARIOS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python3 -m benches",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="\n".join(["scenarios (* runs by default):", *listing]),
    )
    parser.add_argument("scenario", nargs="*")
    parser.add_argument("--binary", type=Path, default="target/release/reach")
    parser.add_argument("--baseline", type=Path, help="the other binary, for `versus`")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=2, help="of load in a round; default: 2")
    parser.add_argument("--soak-minutes", type=float, default=20, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := [name for name in args.scenario if name not in SCENARIOS]:
        parser.error(f"no scenario {unknown[0]}: choose from {', '.join(SCENARIOS)}")
    if min(args.rounds, args.seconds, args.soak_minutes) <= 0:
        parser.error("rounds, seconds and minutes must be above 0")
    if not args.binary.is_file():
        parser.error(f"{args.binary} is missing: run `make build`, or pass --binary")
    if "versus" in args.scenario and not (args.baseline and args.baseline.is_file()):
        parser.error("versus needs --baseline, with the path of another reach binary")
    baseline = args.baseline and args.baseline.resolve()
    options = Options(args.binary.resolve(), args.rounds, args.seconds, args.soak_minutes, baseline)

    # Thousands of streams are open at once.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Unwinding is what stops the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    describe_machine(options)
    for module in [SCENARIOS[name] for name in args.scenario] or DEFAULT:
        print(f"\n## {str(module.__doc__).strip()}", flush=True)
        try:
            with Rig(options) as rig:
                module.run(rig)
        except BenchError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
