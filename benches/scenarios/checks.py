"""What claims, schemas and Rego add to a call

1 KiB each way. CPU is for both sidecars, without Redis, which keeps no file here.
"""

from dataclasses import replace

from ..load import Route, drive, start_agent, warm_up
from ..mesh import Mesh
from ..report import Figures, medians, show
from ..rig import Rig
from ..store import start_redis

SCHEMA = {
    "type": "object",
    "required": ["task", "text"],
    "additionalProperties": False,
    "properties": {
        "task": {"enum": ["summarise", "translate"]},
        "priority": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]+$"}},
        "text": {"type": "string", "maxLength": 4096},
    },
}

REGO = """package agent_reach

default allow := false

allow if {
    input.caller.namespace == "bench"
    input.method in {"GET", "POST"}
    startswith(input.path, "/work")
}
"""


def run(rig: Rig) -> None:
    routes = pairs(rig, Mesh(rig))
    for route in routes.values():
        warm_up(rig, route)

    def measure(route: Route) -> Figures:
        alone = drive(rig, route, connections=1, seconds=rig.options.seconds / 4)
        return {"p50 µs": alone.latency(50)} | drive(rig, route).cost()

    show(medians(rig.options, routes, measure))


def pairs(rig: Rig, mesh: Mesh) -> dict[str, Route]:
    agent, redis = start_agent(rig).port, start_redis(rig)
    store = {"store": {"redis": f"redis://127.0.0.1:{redis}"}}
    profile = {"capabilities": [{"name": "work", "input_schema": SCHEMA}]}
    policy = {"policy": {"rego": str(rig.write("allow.rego", REGO))}}
    keyed = mesh.pair(agent, "keyed", settings=store)
    return {
        "plain": mesh.pair(agent, settings=store),
        "schema-checked": mesh.pair(agent, "schema", profile=profile),
        "Rego-checked": mesh.pair(agent, "rego", settings=policy),
        "keyed": replace(keyed, headers=["Agent-Reach-Intent: execute"]),
    }
