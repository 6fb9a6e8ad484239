"""The bytes that Redis holds for each keyed call, kept answer, session and turn

The growth of Redis's `used_memory` over thousands of calls with answers of 100 bytes, divided by
their number. Each row has a Redis and a pair of sidecars of its own.
"""

from dataclasses import replace

from ..load import drive, start_agent
from ..mesh import Json, Mesh
from ..report import Figures, show
from ..rig import Rig
from ..store import redis_memory, start_redis

KEYED, SESSION = "Agent-Reach-Intent: execute", "Agent-Reach-Session-ID: new"

# For each, the header of its calls, and settings of the store.
ROWS: dict[str, tuple[str, Json]] = {
    "an idempotency record": (KEYED, {"budget": "1KiB"}),
    "the same with its answer": (KEYED, {}),
    "a session of one turn": (SESSION, {"keep": {"replay": "0s"}}),
    "the same with its replay record": (SESSION, {}),
}


def run(rig: Rig) -> None:
    agent = start_agent(rig, 100).port

    def measure(header: str, store: Json) -> Figures:
        port = start_redis(rig)
        store = store | {"redis": f"redis://127.0.0.1:{port}", "edge_interval": "0s"}
        route = replace(Mesh(rig).pair(agent, settings={"store": store}), headers=[header])
        drive(rig, route, connections=4, seconds=0.5)
        before = redis_memory(rig, port, "used_memory")
        calls = len(drive(rig, route, connections=4).micros)
        grown = redis_memory(rig, port, "used_memory") - before
        return {"calls": calls, "bytes each": grown / calls}

    show({name: measure(*row) for name, row in ROWS.items()})
