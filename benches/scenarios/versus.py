"""CPU per call of this binary against the one that --baseline names

Both carry load at the same time and on the same core, so that the machine's noise falls on both
alike. That shows a difference of 1%. CPU is for both sidecars. Build both binaries in the same way.
"""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..load import CONNECTIONS, KIB, Route, drive, start_agent
from ..mesh import Mesh
from ..report import Figures, percentile, show
from ..rig import Rig
from ..store import start_redis

# The size each way, the connections, and the headers.
CALLS = {
    "1 KiB": (KIB, CONNECTIONS, ()),
    "1 KiB, keyed": (KIB, CONNECTIONS, ("Agent-Reach-Intent: execute",)),
    "64 KiB": (64 * KIB, 16, ()),
}


def run(rig: Rig) -> None:
    table = {}
    for kind, (size, connections, headers) in CALLS.items():
        with Rig(rig.options) as own:
            routes = []
            for binary in (own.options.binary, own.options.baseline):
                store = {"store": {"redis": f"redis://127.0.0.1:{start_redis(own)}"}}
                pair = Mesh(own, binary=binary).pair(start_agent(own, size).port, settings=store)
                routes.append(replace(pair, headers=headers))
            table[kind] = side_by_side(own, routes, size, connections)
    show(table)


def side_by_side(rig: Rig, routes: Sequence[Route], size: int, connections: int) -> Figures:
    def cost(route: Route) -> float:
        return drive(rig, route, size=size, connections=connections).cost()["CPU µs per call"]

    with ThreadPoolExecutor(len(routes)) as threads:
        _warm_up, *rounds = (list(threads.map(cost, routes)) for _ in range(rig.options.rounds + 1))
    percents = [100 * (new / old - 1) for new, old in rounds]
    return {
        "CPU µs, baseline": statistics.median(old for _, old in rounds),
        "change %": statistics.median(percents),
        "first quartile": percentile(percents, 25),
        "third quartile": percentile(percents, 75),
    }
