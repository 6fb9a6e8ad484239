"""Test agents, which are BusyBox scripts, and ways to see what they see."""

import json
from functools import cache

from cluster import Object, apply, attempt, eventually, helm, in_namespace, kubectl

# A labelled namespace, an unlabelled one, and one with the "restricted" standard and a quota.
HOME, AWAY, STRICT = "reach-test-home", "reach-test-away", "reach-test-strict"
OPT_IN = {"agent-reach.io/inject": "enabled"}

SERVE = r"""
mkdir -p /tmp/www/cgi-bin && cd /tmp/www
echo "$HOSTNAME" | tee name > secret
printf '#!/bin/sh\nsleep 2\necho Content-Type: text/plain\necho\nhostname\n' > cgi-bin/slow
printf '#!/bin/sh\necho Content-Type: text/plain\necho\nenv | grep CLAIMS\n' > cgi-bin/claims
chmod +x cgi-bin/*
httpd -f -p 8080
"""
IDLE = "sleep 3600"

# POSTs are never sent twice, so a lost call shows. Those with a key also pass through Redis.
LOAD = r"""
call() {
  answer=$(wget -q -O - --post-data x "$@" "$AGENT_REACH_URL/agents/worker/cgi-bin/slow" 2>&1) &&
    echo "ok $answer" || { echo "failed $(date +%T) $answer"; sleep 1; }
}
for lane in 1 2 3; do
  (while true; do call; done) &
  sleep 0.3
  (while true; do call --header "Idempotency-Key: $lane-$((turn += 1))"; done) &
  sleep 0.3
done
wait
"""


@cache
def chart_values() -> Object:
    values: Object = json.loads(helm("get", "values", "agent-reach", "--all", "--output=json"))
    return values


def image() -> Object:
    values = chart_values()
    return {"image": values["examples"]["image"], "imagePullPolicy": values["image"]["pullPolicy"]}


def container(script: str, name: str = "agent") -> Object:
    """Dies on SIGTERM with its calls still open, as the least careful agent would."""
    port = {"ports": [{"containerPort": 8080}]} if SERVE in script else {}
    command = ["sh", "-c", f"trap exit TERM; ({script}) & wait $!".replace("$", "$$")]
    return {"name": name, "command": command, **image(), **port}


def pod(
    name: str,
    script: str = SERVE,
    labels: Object | None = None,
    annotations: Object | None = None,
    **spec: object,
) -> Object:
    metadata = {"labels": {"app": name, **(labels or {})}, "annotations": annotations or {}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, **metadata},
        "spec": {"serviceAccountName": name, "containers": [container(script)], **spec},
    }


def account(name: str) -> Object:
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}


def config_map(name: str, data: dict[str, str]) -> Object:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def workload(api_version: str, kind: str, of: Object, **spec: object) -> Object:
    metadata = dict(of["metadata"])
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": metadata.pop("name")},
        "spec": {"template": {"metadata": metadata, "spec": of["spec"]}, **spec},
    }


def deployment(of: Object, replicas: int) -> Object:
    selector = {"matchLabels": {"app": of["metadata"]["name"]}}
    return workload("apps/v1", "Deployment", of, selector=selector, replicas=replicas)


def start(namespace: str, agent: Object, name: str = "") -> None:
    """With a name, it is one more pod of that agent."""
    metadata = agent["metadata"]
    renamed = {"metadata": metadata | {"name": name or metadata["name"]}}
    apply(namespace, account(metadata["name"]), agent | renamed)


def fetch(namespace: str, name: str, url: str, *flags: str) -> str:
    """What a pod's agent gets for a URL: the body, or wget's line with the status."""
    script = f'wget -q -O - "$@" "{url}" 2>&1'
    command = ["exec", name, "--container=agent", "--", "sh", "-c", script, "sh", *flags]
    return attempt(*in_namespace(namespace), *command).stdout.strip()


def call(namespace: str, name: str, route: str, *flags: str) -> str:
    return fetch(namespace, name, f"$AGENT_REACH_URL/agents/{route}", *flags)


def load_results() -> list[str]:
    lines = kubectl(HOME, "logs", "load", "--container=agent").splitlines()
    failed = [line for line in lines if not line.startswith("ok worker-")]
    assert not failed, f"{len(failed)} of {len(lines)} calls failed: {failed[:5]}"
    return lines


def load_goes_on() -> None:
    """No call has failed, and two more rounds of calls succeed."""
    before = len(load_results())
    eventually("more calls are answered", lambda: len(load_results()) >= before + 12)
