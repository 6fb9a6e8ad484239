"""Streams: the delay of an event, and the memory of 5,000 held open

The delay runs from the agent's write to the caller's read.
"""

import sys
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from ..load import Route
from ..mesh import Mesh
from ..report import Figures, medians, percentile, show
from ..rig import PATIENCE, BenchError, Rig, free_port

STREAMS = 5000


def run(rig: Rig) -> None:
    port = free_port()
    agent = rig.spawn(sys.executable, Path(__file__).parents[1] / "stream_agent.py", port)
    agent.wait_for_port(port)
    pair = Mesh(rig).pair(port)

    def measure(route: Route) -> Figures:
        delays: list[float] = []
        with closing(HTTPConnection("127.0.0.1", route.port, timeout=PATIENCE)) as connection:
            events = subscribe(connection, route.path)
            end = time.monotonic() + rig.options.seconds / 2
            while time.monotonic() < end:
                sent = next_event(events)
                delays.append((time.monotonic_ns() - sent) / 1000)
        return {"p50 µs": percentile(delays, 50), "p99 µs": percentile(delays, 99)}

    routes = {
        "through two sidecars": Route(pair.port, [], "/agents/worker/ticks"),
        "direct": Route(port, [], "/ticks"),
    }
    table = medians(rig.options, routes, measure)
    through, direct = table.values()
    show(table | {"added": {column: through[column] - direct[column] for column in direct}})

    def memory() -> Figures:
        caller, callee = pair.proxies
        return caller.memory("caller's") | callee.memory("callee's")

    before = memory()
    for _ in range(STREAMS):
        connection = HTTPConnection("127.0.0.1", pair.port, timeout=PATIENCE)
        subscribe(rig.enter_context(closing(connection)), "/agents/worker/hold")
    show({"no stream": before, f"{STREAMS:,} streams": memory()})


def subscribe(connection: HTTPConnection, path: str) -> HTTPResponse:
    """Opens a stream, and reads its first event."""
    connection.request("GET", path)
    events = connection.getresponse()
    if events.status != 200:
        raise BenchError(f"a stream was refused: {events.read().decode()}")
    next_event(events)
    return events


def next_event(events: HTTPResponse) -> int:
    sent = int(events.readline().removeprefix(b"data:"))
    events.readline()
    return sent
