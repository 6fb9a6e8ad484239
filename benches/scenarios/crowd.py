"""Every kind of heavy traffic at once, beside bystanders, and then ten times as much

Sidecars have the `limits.memory` of a 256 MiB container, and Redis has 64 MB. The bystanders make
plain and keyed calls of 20 KB. The control does the same at the same time, with a Redis of its own.
The run fails if a promise of docs/load.md does not hold.
"""

import signal
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ..crowd import EXECUTE, Crowd, modest_socket
from ..load import Route, Run, drive
from ..mesh import Json, Mesh, Sidecar
from ..report import show
from ..rig import BenchError, Rig, fetch, free_port
from ..store import redis_memory, start_redis

# How many times the traffic, and for how many seconds.
RUNS = [(1, 40), (10, 150)]
CONTAINER_MIB = 256
SMALL_REDIS = ("--maxmemory", "64mb", "--maxmemory-policy", "noeviction")
# What a sidecar may keep afterwards, and how long it has to get there.
KEPT_MIB, SETTLES_IN = 24, 90
# The sidecar that read the catalogue also goes on watching it, for ten minutes.
CATALOGUE_MIB = 40

PAIR, CONTROL = "bystander pair", "control"


def run(rig: Rig) -> None:
    broken = []
    for times, seconds in RUNS:
        print(f"\n### {times} times the traffic, for {seconds} s", flush=True)
        before = tcp_shortages()
        with Rig(rig.options) as own:
            found = Stage(own).play(times, seconds)
        if found and tcp_shortages() > before:
            found.append("the kernel ran short of memory for TCP: see net.ipv4.tcp_mem")
        broken += [f"at {times} times, {what}" for what in found]
    if broken:
        raise BenchError("; ".join(broken))


class Stage:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.mesh, self.redis = rig, Mesh(rig), start_redis(rig, *SMALL_REDIS)
        self.busy, self.calm = start_agent(rig), start_agent(rig)
        self.sidecars: dict[str, Sidecar] = {}
        for name in ("crowd", "answers", "keys", "chat", "model", "jobs", "frozen"):
            self.start(name, self.busy)
        checked = {"name": "checked", "input_schema": {"type": "object"}}
        self.start("table", self.busy, {"capabilities": [checked]})
        self.start("slow", self.busy, {"concurrency": {"max": 1, "queue": 10_000}})
        self.many = [self.start(f"caller{number}").local for number in range(16)]
        self.start("bystander")
        self.start("shop", self.calm)
        apart = start_redis(rig, *SMALL_REDIS)
        self.start("control", redis=apart)
        self.start("control-shop", self.calm, redis=apart)
        for sidecar in self.sidecars.values():
            sidecar.ready()

    def start(
        self, name: str, port: int | None = None, profile: Json | None = None, redis: int = 0
    ) -> Sidecar:
        settings = {
            "limits": {"memory": f"{CONTAINER_MIB * 7 // 8}MiB"},
            "store": {"redis": f"redis://127.0.0.1:{redis or self.redis}"},
        }
        self.sidecars[name] = self.mesh.sidecar(name, port, profile=profile, settings=settings)
        return self.sidecars[name]

    def route(self, caller: str, agent: str) -> Route:
        own = self.sidecars[caller]
        return Route(own.local, [own.process], f"/agents/{agent}/medium").opened()

    def play(self, times: int, seconds: int) -> list[str]:
        """Gives the promises that were broken."""
        routes = {
            PAIR: self.route("bystander", "shop"),
            CONTROL: self.route("control", "control-shop"),
            "from the crowd's sidecar": self.route("crowd", "shop"),
        }
        routes |= {f"{name}, keyed": replace(it, headers=[EXECUTE]) for name, it in routes.items()}
        routes["to the sidecar of the streams"] = self.route("bystander", "model")
        self.route("crowd", "frozen")
        self.mesh.register_catalogue("shop")
        frozen = self.sidecars["frozen"].process.child
        frozen.send_signal(signal.SIGSTOP)
        crowd = Crowd(self.sidecars["crowd"].local, self.many, times, self.busy)

        def stand_by(route: Route) -> Run:
            load = {"connections": 4, "size": 20_000, "rate": 20}
            return drive(self.rig, route, seconds=seconds, may_fail=True, **load)

        # Two processes, since one may not have so many files open.
        with ProcessPoolExecutor(2) as senders, ThreadPoolExecutor(len(routes)) as threads:
            kinds = (Crowd.of_one_caller, Crowd.of_many_callers)
            sent = [senders.submit(crowd.send, each, seconds) for each in kinds]
            runs = threads.map(stand_by, routes.values())
            broken = judge_bystanders(dict(zip(routes, runs, strict=True)))
        frozen.send_signal(signal.SIGCONT)
        # Async calls outlive their callers, so any that are still held must be let go.
        fetch(self.busy, "/release")
        print()
        for kind, statuses in (sent[0].result() | sent[1].result()).items():
            counts = (f"{count:,} got {status}" for status, count in sorted(statuses.items()))
            print(f"- {kind}: {', '.join(counts)}")
        print(f"- Redis: {self.redis_peak_mib():.0f} MiB at its peak")
        if any(fetch(agent, "/twice") != b"0" for agent in (self.busy, self.calm)):
            broken.append("a call ran twice")
        return broken + self.judge_memory()

    def redis_peak_mib(self) -> float:
        return redis_memory(self.rig, self.redis, "used_memory_peak") / 2**20

    def judge_memory(self) -> list[str]:
        processes = {name: sidecar.process for name, sidecar in self.sidecars.items()}
        if ended := [name for name, it in processes.items() if it.child.poll() is not None]:
            return [f"the sidecar of {name} ended" for name in ended]

        def kept() -> dict[str, float]:
            return {name: it.memory()["RssAnon MiB"] for name, it in processes.items()}

        def hoarders() -> list[str]:
            beyond = kept()
            beyond["crowd"] -= CATALOGUE_MIB
            return [name for name, mib in beyond.items() if mib > KEPT_MIB]

        deadline = time.monotonic() + SETTLES_IN
        while hoarders() and time.monotonic() < deadline:
            time.sleep(1)
        peaks, after = {name: it.peak_mib() for name, it in processes.items()}, kept()
        largest = sorted(peaks, key=peaks.__getitem__, reverse=True)[:6]
        show({it: {"peak RSS MiB": peaks[it], "RssAnon MiB after": after[it]} for it in largest})
        over = [f"{name} passed its limit" for name, mib in peaks.items() if mib > CONTAINER_MIB]
        return over + [f"{name} kept {after[name]:.0f} MiB" for name in hoarders()]


def judge_bystanders(runs: Mapping[str, Run]) -> list[str]:
    p99 = {name: run.latency(99) / 1000 for name, run in runs.items()}
    show(
        {
            name: {"calls": len(run.micros), "failed": run.failed, "p99 ms": p99[name]}
            for name, run in runs.items()
        }
    )
    broken = [f"calls failed: {name}" for name, run in runs.items() if run.failed]
    slow = [kind for kind in ("", ", keyed") if p99[PAIR + kind] > 3 * p99[CONTROL + kind]]
    return broken + [f"p99 is over three times the control's: {PAIR}{kind}" for kind in slow]


def start_agent(rig: Rig) -> int:
    port, script = free_port(), Path(__file__).parents[1] / "crowd_agent.js"
    # Node cannot size a TCP socket's buffers, but its connections inherit those of the listener.
    with modest_socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        agent = rig.spawn("node", script, listener.fileno(), pass_fds=[listener.fileno()])
    agent.wait_for_port(port)
    return port


def tcp_shortages() -> int:
    """How often the kernel has run short of memory for TCP."""
    names, counts, *_ = (
        line.split() for line in Path("/proc/net/netstat").read_text().splitlines()
    )
    return int(counts[names.index("TCPMemoryPressures")])
