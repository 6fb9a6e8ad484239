"""Sidecars on a real etcd, with every default on: signing, allow-list, metrics and audit."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from . import pki
from .load import Route
from .rig import PROXY_CPU, BenchError, Process, Rig, fetch, free_port

Json = dict[str, Any]

REGISTRY = "/agent-reach/registry/bench"
# etcd's limit on the operations in one transaction.
BATCH = 128


@dataclass(frozen=True)
class Sidecar:
    process: Process
    local: int
    admin: int

    def ready(self) -> "Sidecar":
        self.process.wait_until("became ready", lambda: fetch(self.admin, "/readyz") is not None)
        return self


class Mesh:
    def __init__(self, rig: Rig, wrapper: Sequence[str] = (), binary: Path | None = None) -> None:
        self.rig = rig
        self.command = [*wrapper, binary or rig.options.binary]
        self.serials = count()
        self.key = rig.write("signing.key", "a-signing-key-that-only-benchmarks-use")
        self.etcd_port = free_port()
        self.etcd_url, peer = (f"http://127.0.0.1:{port}" for port in (self.etcd_port, free_port()))
        self.etcd = rig.spawn(
            *(
                "etcd",
                "--data-dir",
                f"etcd-{self.etcd_port}",
                "--initial-cluster",
                f"default={peer}",
            ),
            *("--listen-client-urls", self.etcd_url, "--advertise-client-urls", self.etcd_url),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        )
        self.etcd.wait_until("served", lambda: fetch(self.etcd_port, "/health") is not None)

    def sidecar(
        self,
        agent: str,
        port: int | None = None,
        *,
        profile: Json | None = None,
        settings: Json | None = None,
        cpus: Sequence[int] = PROXY_CPU,
    ) -> Sidecar:
        """Starts a sidecar, without waiting for it."""
        if not (self.rig.dir / f"{agent}.crt").exists():
            pki.issue(self.rig, agent)
        own: Json = {"id": agent, "namespace": "bench", "instance": f"i{next(self.serials)}"}
        if port:
            own["port"] = port
        if profile:
            own["profile"] = str(self.rig.write("profile.json", json.dumps(profile)))
        ports = {name: free_port() for name in ("local", "mesh", "admin")}
        files = {"cert": f"{agent}.crt", "key": f"{agent}.key", "roots": "ca.crt"}
        common = {
            "agent": own,
            "listen": {name: f"127.0.0.1:{port}" for name, port in ports.items()},
            "registry": {"etcd": [self.etcd_url]},
            "identity": {"files": files},
            "signing": {"key_file": str(self.key)},
        }
        config = self.rig.write("reach.json", json.dumps(common | (settings or {})))
        role = "gateway" if "gateway" in (settings or {}) else "sidecar"
        process = self.rig.spawn(*self.command, role, "--config", config, cpus=cpus)
        return Sidecar(process, ports["local"], ports["admin"])

    def pair(
        self,
        port: int,
        agent: str = "worker",
        *,
        profile: Json | None = None,
        settings: Json | None = None,
        cpus: Sequence[int] = PROXY_CPU,
    ) -> Route:
        """A caller's sidecar, and the sidecar of the agent on `port`."""
        callee = self.sidecar(agent, port, profile=profile, settings=settings, cpus=cpus).ready()
        caller = self.sidecar("caller", settings=settings, cpus=cpus).ready()
        proxies = [caller.process, callee.process]
        return Route(caller.local, proxies, f"/agents/{agent}/work").opened()

    def record(self, agent: str) -> Json:
        """What one instance of the agent has registered."""
        span = {"key": encode(f"{REGISTRY}/{agent}/"), "range_end": encode(f"{REGISTRY}/{agent}0")}
        record: Json = json.loads(base64.b64decode(self.ask("range", span)["kvs"][0]["value"]))
        return record

    def register(self, records: Sequence[Json]) -> None:
        """Writes records that have no sidecar of their own."""
        keys = [f"{REGISTRY}/{record['agent_id']}/{record['instance_id']}" for record in records]
        puts = [
            {"request_put": {"key": encode(key), "value": encode(json.dumps(record))}}
            for key, record in zip(keys, records, strict=True)
        ]
        for first in range(0, len(puts), BATCH):
            self.ask("txn", {"success": puts[first : first + BATCH]})

    def register_catalogue(self, model: str) -> None:
        """2,000 instances of 100 tools, all at the address of the agent `model`."""
        schema = {"type": "object", "properties": {"query": {"type": "string"}}}
        tool = {"description": "Looks something up. " * 8, "input_schema": schema}
        profile = {"capabilities": [tool | {"name": f"tool{n}"} for n in range(100)]}
        record = self.record(model) | {"profile": profile}
        for agent in range(100):
            names = ({"agent_id": f"tools{agent}", "instance_id": f"i{n}"} for n in range(20))
            self.register([record | each for each in names])

    def metric(self, name: str) -> float:
        """One of etcd's own, summed over its labels."""
        lines = (fetch(self.etcd_port, "/metrics") or b"").decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def watches(self) -> float:
        return self.metric("etcd_debugging_mvcc_watcher_total")

    def ask(self, method: str, request: Json) -> Any:
        answer = fetch(self.etcd_port, f"/v3/kv/{method}", json.dumps(request))
        if answer is None:
            raise BenchError(f"etcd refused a {method}:\n{self.etcd.log.read_text()[-2000:]}")
        return json.loads(answer)


def encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
