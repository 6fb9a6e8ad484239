"""The agent at the far end of every pair of proxies, and the load at the near end."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .report import Figures, percentile
from .rig import BenchError, Process, Rig, fetch, free_port

KIB = 1024
CONNECTIONS = 64


@dataclass(frozen=True)
class Agent:
    process: Process
    port: int


@dataclass(frozen=True)
class Route:
    """Where to send calls, and the proxies that carry them."""

    port: int
    proxies: Sequence[Process]
    path: str = "/agents/worker/work"
    headers: Sequence[str] = ()

    def opened(self) -> "Route":
        """Waits for the first call to get through."""
        self.proxies[0].wait_until(
            "carried a call", lambda: fetch(self.port, self.path, payload(KIB)) is not None
        )
        return self

    def stop(self) -> None:
        """Lets the proxies end by themselves, which is when a profile of them is written."""
        for proxy in self.proxies:
            proxy.child.terminate()
            proxy.child.wait()

    def memory(self, label: str = "") -> Figures:
        """The largest of each figure among the proxies."""
        each = [proxy.memory(label) for proxy in self.proxies]
        return {column: max(one[column] for one in each) for column in each[0]}

    def cpu_seconds(self) -> float:
        return sum(proxy.cpu_seconds() for proxy in self.proxies)


@dataclass(frozen=True)
class Run:
    micros: list[int]
    failed: int
    seconds: float
    cpu_seconds: float

    def cost(self) -> Figures:
        calls = len(self.micros)
        return {"CPU µs per call": self.cpu_seconds * 1e6 / calls, "calls/s": calls / self.seconds}

    def latency(self, percent: float) -> float:
        return percentile(self.micros, percent)


def payload(size: int) -> str:
    """A JSON document of exactly this size."""
    frame = {"task": "summarise", "priority": 3, "tags": ["a", "b"], "text": ""}
    return json.dumps(frame | {"text": "x" * (size - len(json.dumps(frame)))})


def start_agent(rig: Rig, size: int = KIB) -> Agent:
    """Reads each request to its end, then answers with `size` bytes."""
    port, answer = free_port(), rig.write("answer.json", payload(size))
    config = rig.render("agent.cfg", port=port, answer=answer, buffer=size + 32 * KIB)
    process = rig.spawn("haproxy", "-f", config)
    process.wait_for_port(port)
    return Agent(process, port)


def drive(
    rig: Rig,
    route: Route,
    *,
    connections: int = CONNECTIONS,
    size: int = KIB,
    rate: int | None = None,
    seconds: float | None = None,
    may_fail: bool = False,
) -> Run:
    """POSTs over HTTP/1.1, as fast as answers come or at `rate` calls a second in all.

    h2load logs every call's own time, where wrk adds estimates to its histogram.
    """
    seconds = seconds or rig.options.seconds
    body, log = rig.write("body.json", payload(size)), rig.dir / "logs" / f"{next(rig.serials)}.tsv"
    flags = [f"--header={header}" for header in ("Content-Type: application/json", *route.headers)]
    if rate:
        flags.append(f"--rps={rate / connections}")
    before = route.cpu_seconds()
    summary = rig.run(
        *("h2load", "--h1", "-c", connections, "-D", f"{seconds * 1000:.0f}ms", "-d", body),
        *("--log-file", log, *flags, f"http://127.0.0.1:{route.port}{route.path}"),
    )
    cpu_seconds = route.cpu_seconds() - before
    calls = [line.split("\t") for line in log.read_text().splitlines()]
    body.unlink()
    log.unlink()
    micros = [int(took) for _, status, took in calls if status == "200"]
    failed = int(re.findall(r"(\d+) failed", summary)[0])
    if not micros or (failed and not may_fail):
        raise BenchError(f"calls failed:\n{summary}{route.proxies[0].log.read_text()[-2000:]}")
    return Run(micros, failed, seconds, cpu_seconds)


def warm_up(rig: Rig, route: Route, connections: int = CONNECTIONS) -> None:
    """Opens the pools' connections, so that no round pays for handshakes."""
    drive(rig, route, connections=connections)
