"""The wait for one of six replicas with one slot each, beside HAProxy and an ideal queue

12 callers send 25 calls a second of log-normal work, with a median of 100 ms and a sigma of 1. The
wait is all of a call's time but its work, so it includes the proxies' own.
"""

import heapq
import math
import random
import statistics
from collections.abc import Sequence

from .. import fleet
from ..load import Agent
from ..mesh import Mesh
from ..report import Figures, percentile, show
from ..rig import Rig

REPLICAS, SECONDS = 6, 60


def run(rig: Rig) -> None:
    calls = fleet.arrivals(25, SECONDS, make_call)

    def replicas() -> list[Agent]:
        return [fleet.start_replica(rig, slots=1) for _ in range(REPLICAS)]

    def measure(proxies: fleet.Fleet) -> Figures:
        fleet.warm_up({"": proxies})
        results = fleet.offer({"": proxies}, calls)[""]
        return figures([one.late_ms for one in results], sum(one.status != 200 for one in results))

    # One after the other, since the handshakes of HAProxy's 72 checks a second would delay ours.
    ours = measure(fleet.sidecars(Mesh(rig), replicas(), {"concurrency": {"max": 1}}))
    theirs = measure(fleet.haproxies(rig, replicas()))
    ideal = figures(ideal_waits(calls), 0)
    show({fleet.OURS: ours, fleet.THEIRS: theirs, "one central queue, computed": ideal})


def make_call(lot: random.Random, at: float, caller: int) -> fleet.Call:
    return fleet.Call(at, caller, lot.lognormvariate(math.log(100), 1))


def ideal_waits(calls: Sequence[fleet.Call]) -> list[float]:
    """In milliseconds, if each call in turn took the first slot to come free, at no cost."""
    free_at, waits = [0.0] * REPLICAS, []
    for call in calls:
        waits.append(max(free_at[0] - call.at * 1000, 0))
        heapq.heapreplace(free_at, call.at * 1000 + waits[-1] + call.work_ms)
    return waits


def figures(waits: Sequence[float], failed: int) -> Figures:
    return {"mean ms": statistics.mean(waits), "p99 ms": percentile(waits, 99), "failed": failed}
