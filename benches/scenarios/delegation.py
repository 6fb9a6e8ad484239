"""What a chain adds to a hop

1 KiB each way, from an agent in the middle of a chain to the next. CPU is for both sidecars. A hop
is signed and verified once for each delegation, so `first` makes every call for a new one, and its
time is a Python client's, beside `plain, first` by the same client.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from ..gateway import Gateway
from ..load import KIB, Route, drive, payload, start_agent, warm_up
from ..mesh import Mesh
from ..report import Figures, medians, percentile, show
from ..rig import BenchError, Rig, fetch, free_port

HANDLE = "Agent-Reach-Delegation"
TO_MIDDLE = "/agents/middle/handle"
FIRST_CALLS = 2000


class Middle(BaseHTTPRequestHandler):
    """Gives its handle away, so that the load can make its calls."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        handle = self.headers.get(HANDLE, "").encode()
        self.send_response(200 if handle else 404)
        self.send_header("Content-Length", str(len(handle)))
        self.end_headers()
        self.wfile.write(handle)

    def log_message(self, format: str, *args: object) -> None:
        pass


def run(rig: Rig) -> None:
    server = rig.enter_context(ThreadingHTTPServer(("127.0.0.1", free_port()), Middle))
    Thread(target=server.serve_forever, daemon=True).start()
    rig.callback(server.shutdown)

    mesh, policy = Mesh(rig), {"policy": {"gateways": ["bench/gateway"]}}
    worker = mesh.sidecar("worker", start_agent(rig).port, settings=policy).ready()
    middle = mesh.sidecar("middle", server.server_port, settings=policy).ready()
    plain = Route(middle.local, [middle.process, worker.process]).opened()
    gateway = Gateway(rig, mesh)
    tokens = [gateway.token(f"user-{number}") for number in range(FIRST_CALLS)]

    def handled(handle: bytes | None) -> Route:
        if not handle:
            raise BenchError("the middle agent got no handle")
        return replace(plain, headers=[f"{HANDLE}: {handle.decode()}"])

    routes = {
        "plain": plain,
        "child": handled(fetch(middle.local, TO_MIDDLE)),
        "delegated": handled(gateway.get(TO_MIDDLE, tokens[0])),
    }
    for route in routes.values():
        warm_up(rig, route)

    def measure(route: Route) -> Figures:
        alone = drive(rig, route, connections=1, seconds=rig.options.seconds / 4)
        return {"p50 µs": alone.latency(50)} | drive(rig, route).cost()

    def measure_first(is_delegated: bool) -> Figures:
        if not is_delegated:
            return one_by_one(plain, [{}] * FIRST_CALLS)
        # A token's delegations differ once half a second lies between them.
        time.sleep(0.5)
        # The gateway has closed it while it was idle. The next request opens another.
        gateway.connection.close()
        return one_by_one(plain, [{HANDLE: gateway.get(TO_MIDDLE, it).decode()} for it in tokens])

    show(medians(rig.options, routes, measure))
    show(medians(rig.options, {"plain, first": False, "delegated, first": True}, measure_first))


def one_by_one(route: Route, headers: Sequence[dict[str, str]]) -> Figures:
    connection, body, micros = HTTPConnection("127.0.0.1", route.port), payload(KIB).encode(), []
    before = route.cpu_seconds()
    for each in headers:
        started = time.perf_counter_ns()
        connection.request("POST", route.path, body, each)
        response = connection.getresponse()
        answer = response.read()
        micros.append((time.perf_counter_ns() - started) // 1000)
        if response.status != 200:
            raise BenchError(f"a call failed: {answer!r}")
    cpu = (route.cpu_seconds() - before) * 1e6 / len(headers)
    connection.close()
    return {"p50 µs": percentile(micros, 50), "CPU µs per call": cpu}
