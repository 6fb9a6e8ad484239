"""kubectl and Helm, bound to the one context that the user named."""

import base64
import json
import os
import re
import ssl
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from email.message import Message
from http.client import HTTPSConnection
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, TypeVar

T = TypeVar("T")
Object = dict[str, Any]

CONTEXT = os.environ.get("CONTEXT") or sys.exit(
    "Name a cluster that may be changed: make test-cluster CONTEXT=kind-reach"
)
REPOSITORY = Path(__file__).resolve().parents[2]
MESH = "reach-test-mesh"
CONTROL = "deployment/agent-reach-control"

# Seconds. Only a failing test waits this long.
PATIENCE = 180


def attempt(*command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=2 * PATIENCE, check=False
    )


def run(*command: str, stdin: str = "") -> str:
    done = attempt(*command, stdin=stdin)
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


def in_namespace(namespace: str) -> list[str]:
    return ["kubectl", "--context", CONTEXT, "--namespace", namespace]


def kubectl(namespace: str, *arguments: str, stdin: str = "") -> str:
    return run(*in_namespace(namespace), *arguments, stdin=stdin)


def helm(*arguments: str) -> str:
    return run("helm", "--kube-context", CONTEXT, "--namespace", MESH, *arguments)


def get(namespace: str, *arguments: str) -> Object:
    found: Object = json.loads(kubectl(namespace, "get", "--output=json", *arguments))
    return found


def exists(namespace: str, *arguments: str) -> bool:
    return bool(kubectl(namespace, "get", "--ignore-not-found", "--output=name", *arguments))


def apply(namespace: str, *objects: Object) -> None:
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    kubectl(namespace, "apply", "--filename=-", stdin=json.dumps(listed))


def admit(namespace: str, pod: Object) -> subprocess.CompletedProcess[str]:
    """Puts a pod through admission without running it."""
    flags = ["--dry-run=server", "--output=json", "--filename=-"]
    return attempt(*in_namespace(namespace), "create", *flags, stdin=json.dumps(pod))


def rolled_out(namespace: str, workload: str) -> None:
    kubectl(namespace, "rollout", "status", f"--timeout={PATIENCE}s", workload)


def ready(namespace: str, name: str) -> None:
    kubectl(namespace, "wait", "--for=condition=Ready", f"--timeout={PATIENCE}s", f"pod/{name}")


def pods(namespace: str, app: str) -> list[Object]:
    found: list[Object] = get(namespace, "pods", f"--selector=app={app}")["items"]
    return found


def components(name: str) -> list[str]:
    """The names of the chart's pods of one kind that are ready, and not on their way out."""
    found = get(MESH, "pods", f"--selector=app.kubernetes.io/component={name}")["items"]
    return [
        pod["metadata"]["name"]
        for pod in found
        if "deletionTimestamp" not in pod["metadata"]
        and {status["ready"] for status in pod["status"].get("containerStatuses", [])} == {True}
    ]


def restarts(pod: Object) -> int:
    statuses = pod["status"]["initContainerStatuses"] + pod["status"]["containerStatuses"]
    return sum(status["restartCount"] for status in statuses)


def eventually(what: str, check: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(1)
    return result


@contextmanager
def forwarded(target: str, port: int, namespace: str = MESH) -> Iterator[int]:
    """A port on loopback that leads to a Service or a pod."""
    command = [*in_namespace(namespace), "port-forward", target, f":{port}", "--address=127.0.0.1"]
    with subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, text=True) as process:
        try:
            assert process.stdout
            line = process.stdout.readline()
            announced = re.search(r"Forwarding from 127\.0\.0\.1:(\d+)", line)
            assert announced, f"cannot forward a port to {target}: {line}"
            yield int(announced[1])
        finally:
            process.terminate()


def https(
    target: str, port: int, tls: ssl.SSLContext, method: str, path: str, **request: Any
) -> tuple[int, Message, bytes]:
    with (
        forwarded(target, port) as local,
        closing(HTTPSConnection("127.0.0.1", local, context=tls, timeout=PATIENCE)) as connection,
    ):
        connection.request(method, path, **request)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def secret(name: str, key: str) -> str:
    return base64.b64decode(get(MESH, "secret", name)["data"][key]).decode()


def self_signed(name: str, folder: Path, extension: str) -> Path:
    """Makes a TLS Secret in the mesh's namespace, and returns its certificate's file."""
    cert, key = folder / "cert", folder / "key"
    new = ["openssl", "req", "-x509", "-newkey=ec", "-pkeyopt=ec_paramgen_curve:P-256", "-noenc"]
    run(*new, f"-subj=/CN={name}", f"-addext={extension}", f"-out={cert}", f"-keyout={key}")
    kubectl(MESH, "create", "secret", "tls", name, f"--cert={cert}", f"--key={key}")
    return cert


def post_to_control(path: str, body: Object, token: str = "") -> tuple[int, Object]:
    tls = ssl.create_default_context(cadata=secret("agent-reach-services", "ca.crt"))
    request = {"body": json.dumps(body), "headers": {"Authorization": f"Bearer {token}"}}
    status, _, answer = https("service/agent-reach-control", 443, tls, "POST", path, **request)
    return status, json.loads(answer)
