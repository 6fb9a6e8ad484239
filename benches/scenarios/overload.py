"""An agent with four slots, offered three times what it can do, beside HAProxy

12 callers send 60 calls a second of 200 ms, and each waits 1 s for its answer.
"""

from collections.abc import Sequence

from .. import fleet
from ..mesh import Mesh
from ..report import Figures, show
from ..rig import Rig

SLOTS, WORK_MS, SECONDS = 4, 200, 20
CAPACITY = SLOTS * 1000 / WORK_MS


def run(rig: Rig) -> None:
    ours, theirs = ([fleet.start_replica(rig, slots=SLOTS)] for _ in range(2))
    fleets = {
        fleet.OURS: fleet.sidecars(Mesh(rig), ours, {"concurrency": {"max": SLOTS}}),
        fleet.THEIRS: fleet.haproxies(rig, theirs),
    }
    fleet.warm_up(fleets)
    calls = fleet.arrivals(
        3 * CAPACITY, SECONDS, lambda _, at, caller: fleet.Call(at, caller, WORK_MS, timeout=1)
    )
    show({name: figures(results) for name, results in fleet.offer(fleets, calls).items()})


def figures(results: Sequence[fleet.Result]) -> Figures:
    answered = [one.call.at + one.took_ms / 1000 for one in results if one.status == 200]
    refused = sum(one.headers.get("agent-reach-delivered") == "no" for one in results)
    half = SECONDS / 2

    def used(start: float) -> float:
        return 100 * sum(start <= at < start + half for at in answered) / (CAPACITY * half)

    return {
        "% of capacity, first half": used(0),
        "second half": used(half),
        "answered": len(answered),
        "refused as not delivered": refused,
        "timed out": len(results) - len(answered) - refused,
    }
