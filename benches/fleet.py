"""Many callers with a proxy each, in front of an agent's replicas, and open-loop load for them.

Calls arrive on a seeded schedule whether or not earlier ones have been answered, as they do from
many independent agents. Each kind of proxy gets the same schedule at the same time.
"""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .load import Agent
from .mesh import Json, Mesh
from .rig import PROXY_CPU, Rig, free_port

CALLERS = 12
OURS, THEIRS = "reach", "HAProxy leastconn"
CAPABILITIES = [{"name": "read", "effect": "read"}, {"name": "write"}]

# The local port of each caller's proxy.
Fleet = list[int]


@dataclass(frozen=True)
class Call:
    at: float
    caller: int
    work_ms: float
    capability: str = "write"
    timeout: float = 60
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    call: Call
    # 0 if the caller gave up, or lost its connection.
    status: int
    headers: Mapping[str, str]
    took_ms: float

    @property
    def late_ms(self) -> float:
        return self.took_ms - self.call.work_ms


def start_replica(rig: Rig, node: Sequence[str] = ("node",), **options: int) -> Agent:
    port, script = free_port(), Path(__file__).with_name("timed_agent.js")
    process = rig.spawn(*node, script, port, json.dumps(options))
    process.wait_for_port(port)
    return Agent(process, port)


def sidecars(mesh: Mesh, replicas: Sequence[Agent], profile: Json | None = None) -> Fleet:
    profile = {"capabilities": CAPABILITIES} | (profile or {})
    serving = [mesh.sidecar("worker", replica.port, profile=profile) for replica in replicas]
    callers = [mesh.sidecar("caller") for _ in range(CALLERS)]
    for sidecar in serving + callers:
        sidecar.ready()
    return [caller.local for caller in callers]


def haproxies(rig: Rig, replicas: Sequence[Agent]) -> Fleet:
    """Each caller checks each replica every second. They use the certificates of `sidecars`."""
    links, fleet = [free_port() for _ in replicas], [free_port() for _ in range(CALLERS)]
    shared, alpn = rig.render("haproxy.cfg", buffer=16 * 1024), "http/1.1"
    check = "check inter 1s fall 1 rise 2"
    servers = "\n    ".join(f"server s{link} 127.0.0.1:{link} {check}" for link in links)
    configs = {
        link: rig.render("haproxy-callee.cfg", link=link, agent=replica.port, alpn=alpn)
        for link, replica in zip(links, replicas, strict=True)
    }
    for local in fleet:
        configs[local] = rig.render("haproxy-caller.cfg", local=local, servers=servers, alpn=alpn)
    for port, config in configs.items():
        rig.spawn("haproxy", "-f", shared, "-f", config, cpus=PROXY_CPU).wait_for_port(port)
    return fleet


def arrivals(
    rate: float, seconds: float, make: Callable[[random.Random, float, int], Call]
) -> list[Call]:
    """A Poisson process over all callers. `make` gets the generator, the time and the caller."""
    lot, at, calls = random.Random(1), 0.0, []
    while (at := at + lot.expovariate(rate)) < seconds:
        calls.append(make(lot, at, lot.randrange(CALLERS)))
    return calls


def offer(
    fleets: Mapping[str, Fleet],
    calls: Sequence[Call],
    meanwhile: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0),
) -> dict[str, list[Result]]:
    """Sends every call through every fleet, while `meanwhile` runs."""

    async def through(fleet: Fleet, start: float) -> list[Result]:
        sent = []
        for call in calls:
            await asyncio.sleep(start + call.at - time.monotonic())
            sent.append(asyncio.create_task(send(fleet[call.caller], call, start + call.at)))
        return await asyncio.gather(*sent)

    async def everything() -> dict[str, list[Result]]:
        start = time.monotonic()
        runs = asyncio.gather(*(through(fleet, start) for fleet in fleets.values()))
        await meanwhile()
        return dict(zip(fleets, await runs, strict=True))

    return asyncio.run(everything())


def warm_up(fleets: Mapping[str, Fleet]) -> None:
    """Opens the proxies' connections, so that the run pays for few handshakes."""
    offer(fleets, [Call(n / 50, n % CALLERS, 1) for n in range(CALLERS * 12)])


async def send(port: int, call: Call, due: float) -> Result:
    """Time counts from when the call was due, so a slow generator hides no delay."""
    headers = {
        "Host": "localhost",
        "Connection": "close",
        "Content-Length": "2",
        "Work-Ms": f"{call.work_ms:.1f}",
        "Agent-Reach-Timeout-Ms": f"{call.timeout * 1000:.0f}",
        **call.headers,
    }
    lines = [f"POST /agents/worker/{call.capability} HTTP/1.1", *map(": ".join, headers.items())]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write("\r\n".join([*lines, "", "{}"]).encode())
        head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), call.timeout)
        first, *rest = head.decode().lower().strip().split("\r\n")
        status, fields = int(first.split()[1]), dict(line.split(": ", 1) for line in rest)
    except (TimeoutError, ConnectionError, asyncio.IncompleteReadError):
        status, fields = 0, {}
    finally:
        writer.close()
    return Result(call, status, fields, (time.monotonic() - due) * 1000)


def mixed_call(lot: random.Random, at: float, caller: int) -> Call:
    """30 ms of work, as likely a read as a write."""
    return Call(at, caller, 30, lot.choice(["read", "write"]))


def lateness(results: Sequence[Result], seconds: float) -> dict[str, float]:
    """How many reads and writes took `seconds` longer than their work, and how many failed."""
    late = [result.call.capability for result in results if result.late_ms > seconds * 1000]
    return {
        f"reads over {seconds:g} s late": late.count("read"),
        f"writes over {seconds:g} s late": late.count("write"),
        "failed": sum(result.status != 200 for result in results),
        "calls": len(results),
    }
