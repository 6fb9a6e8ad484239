"""A call through two proxies on one core, beside the peers

1 KiB each way. CPU is for both proxies, with 64 connections; p50 is with one. Memory is the
larger's.
"""

from ..load import Route, drive, start_agent, warm_up
from ..peers import all_pairs
from ..report import Figures, compare, medians
from ..rig import Rig


def run(rig: Rig) -> None:
    pairs = all_pairs(rig, start_agent(rig).port)
    idle = {name: route.memory("idle") for name, route in pairs.items()}
    for route in pairs.values():
        warm_up(rig, route)

    def measure(route: Route) -> Figures:
        loaded = drive(rig, route).cost() | route.memory("loaded")
        return {"p50 µs": drive(rig, route, connections=1).latency(50)} | loaded

    table = medians(rig.options, pairs, measure)
    table = {name: row | idle[name] for name, row in table.items()}
    compare(table, "CPU µs per call", "p50 µs")
