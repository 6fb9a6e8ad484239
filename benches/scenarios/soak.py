"""Memory over a long run, with replicas replaced and certificates renewed

1,000 calls a second. Every 5 s one replica drains, another starts, and all get new certificates.
"""

import math
from concurrent.futures import ThreadPoolExecutor

from .. import pki
from ..load import drive, start_agent
from ..mesh import Mesh
from ..report import Table, show
from ..rig import Rig

STEP = 5
ROWS = 10


def run(rig: Rig) -> None:
    mesh, agent = Mesh(rig), start_agent(rig)
    route = mesh.pair(agent.port)
    caller, callee = route.proxies
    passing = mesh.sidecar("worker", agent.port).ready()
    steps = math.ceil(rig.options.soak_minutes * 60 / STEP)
    table: Table = {}
    calls = failed = 0
    with ThreadPoolExecutor() as background:
        for step in range(1, steps + 1):
            load = background.submit(
                drive, rig, route, connections=10, rate=1000, seconds=STEP, may_fail=True
            )
            passing.process.child.terminate()
            passing = mesh.sidecar("worker", agent.port).ready()
            pki.issue(rig, "caller")
            pki.issue(rig, "worker")
            calls += len(load.result().micros)
            failed += load.result().failed
            if step % math.ceil(steps / ROWS) == 0 or step == steps:
                memory = caller.memory("caller's") | callee.memory("callee's")
                table[f"{step * STEP} s"] = memory | {"calls": calls, "failed": failed}
    show(table)
