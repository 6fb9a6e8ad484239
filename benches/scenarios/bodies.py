"""Large bodies, beside the peers

The same size each way, over 16 connections. Only the sidecars hash the request.
"""

from functools import partial

from ..load import KIB, Route, drive, start_agent
from ..peers import warm_pairs
from ..report import Figures, compare, medians
from ..rig import Rig

CONNECTIONS = 16


def run(rig: Rig) -> None:
    for size in (64 * KIB, 1024 * KIB):
        with Rig(rig.options) as own:
            pairs = warm_pairs(own, start_agent(own, size).port, CONNECTIONS, size)
            print(f"\n### {size // KIB:,} KiB")
            compare(medians(own.options, pairs, partial(measure, own, size)), "CPU µs per call")


def measure(rig: Rig, size: int, route: Route) -> Figures:
    return drive(rig, route, connections=CONNECTIONS, size=size).cost() | route.memory()
