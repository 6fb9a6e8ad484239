"""Sessions on three healthy replicas that each have about 32 calls open

12 callers hold 120 sessions, and send 48 turns a second of 1 to 3 s.
"""

import random
from collections import defaultdict
from itertools import pairwise

from .. import fleet
from ..mesh import Mesh
from ..report import show
from ..rig import Rig

SECONDS = 30


def run(rig: Rig) -> None:
    fleets = {fleet.OURS: fleet.sidecars(Mesh(rig), [fleet.start_replica(rig) for _ in range(3)])}
    fleet.warm_up(fleets)
    results = fleet.offer(fleets, fleet.arrivals(48, SECONDS, make_turn))[fleet.OURS]
    places = defaultdict(list)
    for result in results:
        session = result.call.headers["Agent-Reach-Session-ID"]
        places[session].append(result.headers.get("agent-reach-instance"))
    moved = sum(before != after for each in places.values() for before, after in pairwise(each))
    failed = sum(result.status != 200 for result in results)
    show({fleet.OURS: {"turns that moved": moved, "failed": failed, "turns": len(results)}})


def make_turn(lot: random.Random, at: float, caller: int) -> fleet.Call:
    session = {"Agent-Reach-Session-ID": f"s{caller}-{lot.randrange(10)}"}
    return fleet.Call(at, caller, lot.uniform(1000, 3000), headers=session)
