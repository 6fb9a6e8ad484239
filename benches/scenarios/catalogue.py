"""CPU per call by capability among 2,000 instances of 100 tools, against a mesh of one agent

Only the caller's CPU is counted.
"""

from dataclasses import replace

from ..load import Route, drive, start_agent
from ..mesh import Mesh
from ..report import compare, medians
from ..rig import Rig


def run(rig: Rig) -> None:
    agent = start_agent(rig)

    def by_capability(is_crowded: bool) -> Route:
        mesh = Mesh(rig)
        route = mesh.pair(agent.port, profile={"capabilities": [{"name": "work"}]})
        if is_crowded:
            mesh.register_catalogue("worker")
        return replace(route, proxies=route.proxies[:1], path="/capabilities/work").opened()

    routes = {"2,000 instances": by_capability(True), "one agent": by_capability(False)}
    table = medians(rig.options, routes, lambda route: drive(rig, route).cost() | route.memory())
    compare(table, "CPU µs per call")
