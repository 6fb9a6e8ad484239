"""One of three replicas answers every call with 500, or with 429, at once, beside HAProxy

12 callers send 80 calls a second of 30 ms. The replica's health route still says 200.
"""

from .. import fleet
from ..mesh import Mesh
from ..report import Table, show
from ..rig import Rig

SECONDS, SETTLED = 25, 10


def run(rig: Rig) -> None:
    table: Table = {}
    for status in (500, 429):
        with Rig(rig.options) as own:
            table |= measure(own, status)
    show(table)


def measure(rig: Rig, status: int) -> Table:
    replicas = [fleet.start_replica(rig, status=each) for each in (status, 0, 0)]
    fleets = {
        fleet.OURS: fleet.sidecars(Mesh(rig), replicas),
        fleet.THEIRS: fleet.haproxies(rig, replicas),
    }

    def failed(results: list[fleet.Result], since: float) -> float:
        counted = [one.status != 200 for one in results if one.call.at >= since]
        return 100 * sum(counted) / len(counted)

    return {
        f"{name}, {status}": {
            "% failed": failed(results, 0),
            f"% failed after {SETTLED} s": failed(results, SETTLED),
        }
        for name, results in fleet.offer(
            fleets, fleet.arrivals(80, SECONDS, fleet.mixed_call)
        ).items()
    }
