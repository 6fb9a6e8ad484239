"""CPU per call of this binary against the one that --baseline names

1 KiB each way, with 64 connections. CPU is for both sidecars. Build both binaries in the same way.
"""

from dataclasses import replace

from ..load import drive, start_agent, warm_up
from ..mesh import Mesh
from ..report import compare, medians
from ..rig import Rig
from ..store import start_redis

CALLS = {"Plain": (), "Keyed": ("Agent-Reach-Intent: execute",)}


def run(rig: Rig) -> None:
    agent, redis = start_agent(rig).port, start_redis(rig)
    store = {"store": {"redis": f"redis://127.0.0.1:{redis}"}}
    binaries = {"binary": rig.options.binary, "baseline": rig.options.baseline}
    pairs = {
        name: Mesh(rig, binary=binary).pair(agent, settings=store)
        for name, binary in binaries.items()
    }
    for kind, headers in CALLS.items():
        routes = {name: replace(route, headers=headers) for name, route in pairs.items()}
        for route in routes.values():
            warm_up(rig, route)
        print(f"\n### {kind}")
        table = medians(rig.options, routes, lambda one: drive(rig, one).cost() | one.memory())
        compare(table, "CPU µs per call")
