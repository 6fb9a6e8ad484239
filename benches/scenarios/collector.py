"""One of three Node replicas short of memory, so that its collector stops it, beside HAProxy

12 callers send 80 calls a second of 30 ms, half of them reads. That replica's heap is nearly full
of a cache whose entries it keeps replacing.
"""

import json

from .. import fleet
from ..mesh import Mesh
from ..report import show
from ..rig import BenchError, Rig, fetch

SECONDS = 60
HEAP_MIB, ENTRIES = 780, 5_500_000


def run(rig: Rig) -> None:
    # Its collector shares a core with the load and the other replicas, and must not stop them too.
    node = ["nice", "node", f"--max-old-space-size={HEAP_MIB}"]
    pressed = fleet.start_replica(rig, node, cache=ENTRIES)
    replicas = [pressed, fleet.start_replica(rig), fleet.start_replica(rig)]
    fleets = {
        fleet.OURS: fleet.sidecars(Mesh(rig), replicas),
        fleet.THEIRS: fleet.haproxies(rig, replicas),
    }
    fleet.warm_up(fleets)
    fetch(pressed.port, "/pauses")
    results = fleet.offer(fleets, fleet.arrivals(80, SECONDS, fleet.mixed_call))
    pauses = [
        millis for millis in json.loads(fetch(pressed.port, "/pauses") or "[]") if millis > 500
    ]
    if not pauses:
        raise BenchError(f"Node did not pause for long:\n{pressed.process.log.read_text()[-2000:]}")
    show({name: fleet.lateness(each, 0.5) for name, each in results.items()})
    print(f"\nNode reported {len(pauses)} pauses of {min(pauses):.0f} to {max(pauses):.0f} ms.")
