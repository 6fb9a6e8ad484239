"""What the suites share: an empty cluster before and after, the install, a failure's report."""

import os
import shutil
import sys
import time
import unittest

from agents import AWAY, HOME, OPT_IN, STRICT, pod
from cluster import (
    MESH,
    PATIENCE,
    REPOSITORY,
    admit,
    attempt,
    eventually,
    exists,
    get,
    helm,
    in_namespace,
    kubectl,
)

EXAMPLES = "reach-test-examples"
NAMESPACES = [HOME, AWAY, STRICT, EXAMPLES, MESH]
WEBHOOKS = "mutatingwebhookconfiguration/agent-reach"
POLICY = "networkpolicy/agent-reach-agents"


def set_up() -> None:
    assert shutil.which("kubectl"), "put kubectl on PATH"
    eventually("the last suite's namespaces are gone", lambda: not leaving())
    # Checked first, since the clean-up must never remove what somebody else made.
    for name in [WEBHOOKS, *(f"namespace/{namespace}" for namespace in NAMESPACES)]:
        assert not exists(MESH, name), f"this cluster already has {name}: use an empty one"


def leaving() -> bool:
    found = [namespace["metadata"] for namespace in get(MESH, "namespaces")["items"]]
    return any(it["name"] in NAMESPACES and "deletionTimestamp" in it for it in found)


def tear_down() -> None:
    helm("uninstall", "agent-reach", "--ignore-not-found")
    kubectl(MESH, "delete", "namespace", "--ignore-not-found", "--wait=false", *NAMESPACES)


def upgrade(*settings: str) -> list[str]:
    """Helm's arguments."""
    values = [f"--values={os.environ['VALUES']}"] if os.environ.get("VALUES") else []
    flags = [f"--set={setting}" for setting in [f"examples.namespace={EXAMPLES}", *settings]]
    return ["upgrade", "agent-reach", str(REPOSITORY / "k8s"), *values, *flags]


def install(*settings: str) -> None:
    helm(*upgrade(*settings), "--install", "--create-namespace", "--wait", f"--timeout={PATIENCE}s")
    # Helm waits for the pods, and kube-proxy routes their Service only some time after that.
    unfit = pod("default", labels=OPT_IN)
    eventually("the webhook answers", lambda: "set serviceAccountName" in admit(MESH, unfit).stderr)


def diagnose() -> None:
    """Prints what the cluster knows, since the clean-up is about to remove it."""
    for namespace in NAMESPACES:
        base = in_namespace(namespace)
        print(attempt(*base, "get", "pods,events").stdout[-6000:], file=sys.stderr)
        for name in attempt(*base, "get", "pods", "--output=name").stdout.split():
            logs = attempt(*base, "logs", "--all-containers", "--prefix", "--tail=2000", name)
            notable = [line for line in logs.stdout.splitlines() if '"event":"call"' not in line]
            print(*notable[-25:], sep="\n", file=sys.stderr)


class Steps(unittest.TestCase):
    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        began = time.monotonic()
        outcome = super().run(result)
        print(f"    {time.monotonic() - began:.0f} s", file=sys.stderr)
        if outcome and not outcome.wasSuccessful():
            diagnose()
        return outcome
