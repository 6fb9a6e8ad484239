"""The processes, files and ports of one scenario, all gone when it ends."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from string import Template

# The proxies under test share the last CPU. The load, the agents and the stores get the others.
ALL_CPUS = sorted(os.sched_getaffinity(0))
PROXY_CPU = ALL_CPUS[-1:]
OTHER_CPUS = ALL_CPUS[:-1] or ALL_CPUS

# Debian keeps haproxy and nginx outside an ordinary user's PATH. `make bench` installs Envoy.
PATH = f"{os.environ['PATH']}:/usr/sbin:{Path(__file__).parents[1] / '.cache/venv-bench/bin'}"
PATIENCE = 60

# Below the ephemeral range, so that no outgoing connection takes one, and below the tests' ports.
PORTS = count(12000)


class BenchError(Exception):
    """The run cannot give a true figure."""


@dataclass(frozen=True)
class Options:
    binary: Path
    rounds: int
    seconds: float
    soak_minutes: float
    baseline: Path | None = None


@dataclass(frozen=True)
class Process:
    child: subprocess.Popen[bytes]
    log: Path

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.child.pid}/stat").read_text().rpartition(")")[2].split()
        user, system = fields[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def memory(self, label: str = "") -> dict[str, float]:
        """RssAnon is what one more process costs. RSS adds code, which a node's sidecars share."""
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return {
            f"{label} {name} MiB".strip(): int(status.partition(field)[2].split()[0]) / 1024
            for name, field in (("RssAnon", "RssAnon:"), ("RSS", "VmRSS:"))
        }

    def peak_mib(self) -> float:
        """The highest that its RSS has been."""
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def wait_until(self, what: str, check: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not check():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"{self.log.stem} never {what}:\n{self.log.read_text()[-2000:]}")
            time.sleep(0.001)

    def wait_for_port(self, port: int) -> None:
        self.wait_until(f"listened on {port}", lambda: is_open(port))

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()


class Rig(ExitStack):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.dir = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="reach-bench-")))
        self.serials = count()
        # Apart from the certificates, whose folder the sidecars watch.
        (self.dir / "logs").mkdir()
        os.sched_setaffinity(0, OTHER_CPUS)
        # Audit lines go down a pipe to a reader, as they do in a container.
        self.log_reader = self.enter_context(
            subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        )

    def write(self, name: str, content: str) -> Path:
        path = self.dir / f"{next(self.serials)}-{name}"
        path.write_text(content)
        return path

    def render(self, template: str, **values: object) -> Path:
        """Fills in one of the files in peers/."""
        text = (Path(__file__).parent / "peers" / template).read_text()
        return self.write(template, Template(text).substitute(values, dir=self.dir))

    def spawn(
        self, *command: object, cpus: Sequence[int] = OTHER_CPUS, pass_fds: Sequence[int] = ()
    ) -> Process:
        program = which(str(command[0]))
        log = self.dir / "logs" / f"{next(self.serials)}-{Path(program).name}.log"
        pinned = ["taskset", "-c", ",".join(map(str, cpus)), program, *map(str, command[1:])]
        with log.open("w") as errors:
            child = subprocess.Popen(
                pinned,
                cwd=self.dir,
                env={"PATH": PATH},
                stdout=self.log_reader.stdin,
                stderr=errors,
                pass_fds=pass_fds,
            )
        process = Process(child, log)
        self.callback(process.kill)
        return process

    def run(self, *command: object) -> str:
        words = [which(str(command[0])), *map(str, command[1:])]
        done = subprocess.run(words, cwd=self.dir, capture_output=True, text=True)
        if done.returncode != 0:
            raise BenchError(f"{command[0]} failed: {done.stderr}")
        return done.stdout


def which(program: str) -> str:
    if found := shutil.which(program, path=PATH):
        return found
    raise BenchError(f"{program} is missing: `make bench` installs it")


def free_port() -> int:
    return next(port for port in PORTS if not is_open(port))


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(port: int, path: str, body: str | None = None) -> bytes | None:
    """The body of a 200 answer to a GET, or to a POST of `body`."""
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    except OSError:
        return None
    finally:
        connection.close()
