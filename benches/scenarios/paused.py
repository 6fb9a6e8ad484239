"""One of three replicas stopped for 2.5 s, four times, beside HAProxy's leastconn

12 callers send 80 calls a second of 30 ms, half of them reads.
"""

import asyncio
import random
import signal

from .. import fleet
from ..mesh import Mesh
from ..report import show
from ..rig import Rig

PAUSES, CYCLE, PAUSE = 4, 10, 2.5


def run(rig: Rig) -> None:
    replicas = [fleet.start_replica(rig) for _ in range(3)]
    fleets = {
        fleet.OURS: fleet.sidecars(Mesh(rig), replicas),
        fleet.THEIRS: fleet.haproxies(rig, replicas),
    }
    fleet.warm_up(fleets)
    victim, moments = replicas[0].process.child, random.Random(1)

    async def pause() -> None:
        for _ in range(PAUSES):
            # At any point between two health checks, and once the last pause is forgotten.
            before = 1 + moments.random()
            await asyncio.sleep(before)
            victim.send_signal(signal.SIGSTOP)
            await asyncio.sleep(PAUSE)
            victim.send_signal(signal.SIGCONT)
            await asyncio.sleep(CYCLE - PAUSE - before)

    results = fleet.offer(fleets, fleet.arrivals(80, PAUSES * CYCLE, fleet.mixed_call), pause)
    show({name: fleet.lateness(each, 1) for name, each in results.items()})
