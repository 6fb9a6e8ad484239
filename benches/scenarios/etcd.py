"""What a sidecar costs etcd

100 sidecars at rest, each registered and watching three agents, on one etcd member.
"""

import time

from ..load import Route, start_agent
from ..mesh import Mesh
from ..report import Figures, show
from ..rig import ALL_CPUS, Rig

AGENTS, REPLICAS, CALLED = 10, 10, 3
# One default lease, so that every sidecar's renewals are counted in full.
WINDOW = 15


def run(rig: Rig) -> None:
    mesh, agent = Mesh(rig), start_agent(rig)
    alone = observe(mesh)
    sidecars = [
        mesh.sidecar(f"agent-{n % AGENTS}", agent.port, cpus=ALL_CPUS).ready()
        for n in range(AGENTS * REPLICAS)
    ]
    for n, sidecar in enumerate(sidecars):
        for step in range(1, CALLED + 1):
            path = f"/agents/agent-{(n + step) % AGENTS}/work"
            Route(sidecar.local, [sidecar.process], path).opened()
    loaded = observe(mesh)
    each = {column: (loaded[column] - alone[column]) / len(sidecars) for column in alone}
    show({"etcd alone": alone, f"{len(sidecars)} sidecars": loaded, "each sidecar": each})
    if each["CPU ms/s"] > 0:
        print(f"\n- Extrapolated, half a core of etcd carries {500 / each['CPU ms/s']:,.0f}.")


def observe(mesh: Mesh) -> Figures:
    def counters() -> Figures:
        return {
            "CPU ms/s": mesh.etcd.cpu_seconds() * 1000,
            "requests/s": mesh.metric("grpc_server_msg_received_total"),
            "writes/s": mesh.metric("etcd_server_proposals_committed_total"),
        }

    before = counters()
    time.sleep(WINDOW)
    rates = {column: (value - before[column]) / WINDOW for column, value in counters().items()}
    return rates | {"watches": mesh.watches()} | mesh.etcd.memory()
