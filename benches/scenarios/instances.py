"""CPU per call with 1,000 instances of the called agent, against 10

Every record leads to the same sidecar, so only the caller's CPU is counted.
"""

from dataclasses import replace

from ..load import Route, drive, start_agent
from ..mesh import Mesh
from ..report import compare, medians
from ..rig import Rig


def run(rig: Rig) -> None:
    mesh, agent = Mesh(rig), start_agent(rig)

    def with_instances(count: int) -> Route:
        name = f"worker-{count}"
        route = mesh.pair(agent.port, name)
        real = mesh.record(name)
        mesh.register([real | {"instance_id": f"copy-{n}"} for n in range(count - 1)])
        # Long enough for a handshake with each.
        drive(rig, route, seconds=rig.options.seconds * 2)
        return replace(route, proxies=route.proxies[:1])

    routes = {f"{count:,} instances": with_instances(count) for count in (1000, 10)}
    table = medians(rig.options, routes, lambda route: drive(rig, route).cost() | route.memory())
    compare(table, "CPU µs per call")
