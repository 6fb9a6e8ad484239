"""Memory, series and watches after 100,000 distinct paths, contexts and unknown agents

Each call to the real agent has a new path and a new context, and is followed by one to a new name.
"""

from ..load import start_agent
from ..mesh import Mesh, Sidecar
from ..report import Figures, Table, show
from ..rig import Rig, fetch

STEPS, CALLS = 5, 20_000


def run(rig: Rig) -> None:
    mesh = Mesh(rig)
    profile = {"rate_limit": {"per_context_per_minute": 100}}
    callee = mesh.sidecar("worker", start_agent(rig).port, profile=profile).ready()
    caller = mesh.sidecar("caller").ready()
    base, table = f"http://127.0.0.1:{caller.local}/agents", Table()
    for step in range(STEPS):
        numbers = range(step * CALLS, (step + 1) * CALLS)
        urls = rig.write("urls", "".join(f"{base}/worker/{n}\n{base}/no-{n}/\n" for n in numbers))
        rig.run("h2load", "--h1", "-n", 2 * CALLS, "-i", urls)
        table[f"{numbers.stop:,}"] = (
            size("caller", caller) | size("callee", callee) | {"watches": mesh.watches()}
        )
    show(table)


def size(name: str, sidecar: Sidecar) -> Figures:
    lines = (fetch(sidecar.admin, "/metrics") or b"").splitlines()
    series = sum(line.startswith(b"reach_") for line in lines)
    return sidecar.process.memory(f"{name}'s") | {f"{name}'s series": series}
