"""One mesh's life, from install to uninstall. The steps run in order and build on each other.

From step 07 to step 14 a pod keeps six 2 s calls in flight, and none of them may fail.
"""

import json
import re
import sys
import unittest
from contextlib import closing
from datetime import datetime
from functools import partial
from http.client import HTTPConnection

import admission
import credentials
import external
import incident
from agents import (
    AWAY,
    HOME,
    IDLE,
    LOAD,
    OPT_IN,
    SERVE,
    STRICT,
    account,
    call,
    config_map,
    container,
    deployment,
    fetch,
    load_goes_on,
    load_results,
    pod,
    start,
    workload,
)
from cluster import (
    CONTROL,
    MESH,
    PATIENCE,
    Object,
    admit,
    apply,
    eventually,
    exists,
    forwarded,
    get,
    helm,
    kubectl,
    pods,
    ready,
    restarts,
    rolled_out,
)
from suite import EXAMPLES, POLICY, Steps, install, set_up, tear_down

import gateway

setUpModule, tearDownModule = set_up, tear_down

ONLY_CALLS = {"agent-reach.io/port": "none"}


def identity(name: str) -> Object:
    status: Object = json.loads(fetch(HOME, name, "http://127.0.0.1:8913/status"))
    return status


def worker_names() -> set[str]:
    return {worker["metadata"]["name"] for worker in pods(HOME, "worker")}


def closed_by_the_policy() -> set[str]:
    """The pods that it selects. Whether it is enforced is up to the cluster's network plugin."""
    terms = [
        term["key"]
        if term["operator"] == "Exists"
        else f"{term['key']} {term['operator'].lower()} ({','.join(term['values'])})"
        for term in get(HOME, POLICY)["spec"]["podSelector"]["matchExpressions"]
    ]
    selected = get(HOME, "pods", f"--selector={','.join(terms)}")["items"]
    return {found["metadata"]["name"] for found in selected}


def console_shows(caller: str, callee: str) -> bool:
    with (
        forwarded("deployment/agent-reach-console", 8914) as port,
        closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection,
    ):
        try:
            connection.request("GET", "/api/mesh")
            mesh = json.load(connection.getresponse())
        except ConnectionError:  # It has no probe, so it is ready before it listens.
            return False
    edges = [(edge["from"], edge["to"]) for edge in mesh["edges"] if edge["calls"]]
    return not mesh["problems"] and (f"{HOME}/{caller}", f"{HOME}/{callee}") in edges


class Mesh(Steps):
    outsider: gateway.Outsider

    def test_01_one_install_is_all_that_the_examples_need(self) -> None:
        install("examples.enabled=true", "issuer.certificateLifetime=1m")
        rolled_out(EXAMPLES, "deployment/visitor")
        logs = [EXAMPLES, "logs", "deployment/visitor", "--container=agent"]
        eventually("the visitor is greeted", lambda: "Hello from greeter-" in kubectl(*logs))

    def test_02_injected_pods_call_each_other(self) -> None:
        strict = {**OPT_IN, "pod-security.kubernetes.io/enforce": "restricted"}
        for name, labels in [(HOME, OPT_IN), (AWAY, {}), (STRICT, strict)]:
            metadata = {"name": name, "labels": labels}
            apply(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        start(HOME, deployment(pod("worker"), replicas=2))
        start(HOME, pod("caller", IDLE, annotations=ONLY_CALLS, automountServiceAccountToken=False))
        start(AWAY, pod("stranger", IDLE, labels=OPT_IN, annotations=ONLY_CALLS))
        rolled_out(HOME, "deployment/worker")
        ready(HOME, "caller")
        self.assertIn(call(HOME, "caller", "worker/name"), worker_names())
        self.assertTrue(exists(HOME, POLICY) and exists(AWAY, POLICY))

        files = kubectl(HOME, "exec", "caller", "--", "find", "/", "-xdev", "-path", "*/run/*")
        self.assertEqual(files, "", "the agent's container has gained a token")

        # These two take minutes, so they start now and are looked at in step 15.
        start(
            HOME, pod("late", f"sleep 120; {SERVE}", annotations={"agent-reach.io/exposed": "true"})
        )
        hung = pod("hung", IDLE, annotations=ONLY_CALLS, volumes=[{"name": "v", "emptyDir": {}}])
        once = {"exec": {"command": ["sh", "-c", "test -e /v/seen || ! touch /v/seen"]}}
        hung["spec"]["containers"][0] |= {
            "livenessProbe": {**once, "failureThreshold": 1, "timeoutSeconds": 30},
            "volumeMounts": [{"name": "v", "mountPath": "/v"}],
        }
        start(HOME, hung)
        alive = "http://127.0.0.1:8913/status"
        eventually(
            "the late one's sidecar is up", lambda: fetch(HOME, "late", alive).startswith("{")
        )
        self.assertIn("404", call(HOME, "caller", "late/name"), "registered before it is healthy")
        self.assertEqual(closed_by_the_policy(), {"caller", "hung", *worker_names()})

    def test_03_admission(self) -> None:
        admission.check_all()

    def test_03_an_incident_needs_only_a_kubeconfig(self) -> None:
        incident.check()

    def test_04_a_job_whose_init_container_calls_an_agent_completes(self) -> None:
        first = container('wget -q -O - "$AGENT_REACH_URL/agents/worker/name"', "first")
        job = pod("job", "true", annotations=ONLY_CALLS, initContainers=[first])
        job["spec"]["restartPolicy"] = "Never"
        start(HOME, workload("batch/v1", "Job", job, backoffLimit=0))
        kubectl(HOME, "wait", "--for=condition=Complete", f"--timeout={PATIENCE}s", "job/job")
        self.assertIn(kubectl(HOME, "logs", "job/job", "-c", "first").strip(), worker_names())

    def test_05_an_agent_gets_only_its_own_certificate_and_data(self) -> None:
        credentials.check_all()

    def test_06_a_pod_injected_offline_obeys_its_config_maps_as_they_change(self) -> None:
        def rules(path: str) -> Object:
            rego = f'package agent_reach\nallow if input.path == "{path}"\n'
            return config_map("rules", {"paths.rego": rego})

        profile = config_map(
            "profile", {"profile.yaml": "capabilities: [name: name, name: secret]"}
        )
        maps = {"agent-reach.io/profile": "profile", "agent-reach.io/policy": "rules"}
        manifest = pod("guarded", annotations=maps)
        image = manifest["spec"]["containers"][0]["imagePullPolicy"]
        sidecar = get(HOME, "pod/caller")["spec"]["initContainers"][0]["image"]
        flags = [f"--mesh-namespace={MESH}", f"--image={sidecar}", f"--image-pull-policy={image}"]
        inject = ["exec", "--stdin", CONTROL, "--", "reach", "inject", *flags, "-"]
        apply(HOME, account("guarded"), profile, rules("/name"))
        kubectl(HOME, "create", "-f-", stdin=kubectl(MESH, *inject, stdin=json.dumps(manifest)))
        ready(HOME, "guarded")
        self.assertEqual(call(HOME, "caller", "guarded/name"), "guarded")
        self.assertIn("404", call(HOME, "caller", "guarded/cgi-bin/slow"))
        self.assertIn("403", call(HOME, "caller", "guarded/secret"))
        apply(HOME, rules("/secret"))
        eventually(
            "the new rule holds", lambda: call(HOME, "caller", "guarded/secret") == "guarded"
        )
        kubectl(HOME, "delete", "pod/guarded", "--wait=false")

    def test_07_a_rolling_update_admits_another_namespace_and_fails_no_call(self) -> None:
        ready(AWAY, "stranger")
        self.assertIn("403", call(AWAY, "stranger", f"worker.{HOME}/name"))
        start(HOME, pod("load", LOAD, annotations=ONLY_CALLS))
        ready(HOME, "load")
        load_goes_on()
        old = worker_names()
        allow = {
            "agent-reach.io/allow": f"{HOME}/*, {AWAY}/stranger, {gateway.AGENT}",
            "config.agent-reach.io/policy.gateways": gateway.AGENT,
        }
        apply(HOME, deployment(pod("worker", annotations=allow), replicas=2))
        rolled_out(HOME, "deployment/worker")
        eventually("the old pods are gone", lambda: not old & worker_names())
        load_goes_on()
        self.assertEqual({line.split()[1] for line in load_results()}, old | worker_names())
        self.assertIn(call(AWAY, "stranger", f"worker.{HOME}/name"), worker_names())

    def test_08_certificates_are_renewed_under_load(self) -> None:
        names = ["load", *worker_names()]
        before = {name: identity(name)["certificate_expires"] for name in names}
        eventually(
            "each certificate is renewed",
            lambda: all(identity(name)["certificate_expires"] != before[name] for name in names),
        )
        load_goes_on()

    def test_09_an_upgrade_replaces_the_control_plane_and_keeps_the_mesh(self) -> None:
        before = identity("load")["fingerprints"]
        Mesh.outsider = gateway.prepare()
        install(r"sidecar.annotations.config\.agent-reach\.io/drain\.timeout=10m", *gateway.VALUES)
        self.assertEqual(get(MESH, CONTROL)["status"]["observedGeneration"], 2)
        # One that is leaving still answers on the connections that it has.
        replicas = ["pods", "--selector=app.kubernetes.io/component=control"]
        eventually("the old replicas are gone", lambda: len(get(MESH, *replicas)["items"]) == 2)
        admitted = json.loads(admit(HOME, pod("new", serviceAccountName="caller")).stdout)
        self.assertGreater(admitted["spec"]["terminationGracePeriodSeconds"], 600)
        load_goes_on()
        after = identity("load")["fingerprints"]
        for kept in ["roots", "signing_keys"]:
            self.assertEqual(after[kept], before[kept])

    def test_10_a_gateway_admits_a_token_and_another_carries_its_session_on(self) -> None:
        first, second = gateway.replicas()
        self.assertEqual(self.outsider.call(first, {})[0], 401)
        self.assertEqual(self.outsider.turn(first), 1)
        kubectl(MESH, "delete", "pod", first, "--wait=false")
        self.assertEqual(self.outsider.turn(second), 2)

    def test_11_the_root_is_rotated_under_load(self) -> None:
        self.rotate("root", "roots")

    def test_12_the_signing_key_is_rotated_under_load(self) -> None:
        self.rotate("key", "signing_keys")

    def rotate(self, subject: str, fingerprint: str) -> None:
        before = identity("load")["fingerprints"][fingerprint]
        kubectl(MESH, "exec", CONTROL, "--", "reach", "rotate", subject)
        for name in ["load", *worker_names()]:
            self.assertNotIn(before, identity(name)["fingerprints"][fingerprint])
            self.assertEqual(restarts(get(HOME, "pod", name)), 0)
        for replica in gateway.replicas():
            self.outsider.turn(replica)
        load_goes_on()

    def test_13_the_console_shows_who_calls_whom(self) -> None:
        eventually("the calls are shown", lambda: console_shows("load", "worker"))

    def test_14_without_the_control_plane_only_pods_that_opted_in_are_refused(self) -> None:
        joining = pod("new", serviceAccountName="caller")
        kubectl(MESH, "scale", CONTROL, "--replicas=0")
        replicas = ["pods", "--selector=app.kubernetes.io/component=control"]
        eventually("the replicas are gone", lambda: not exists(MESH, *replicas))
        self.assertIn("failed calling webhook", admit(HOME, joining).stderr)
        self.assertEqual(
            admit(AWAY, pod("stranger-2", serviceAccountName="stranger")).returncode, 0
        )
        opted_out = pod(
            "new", labels={"agent-reach.io/inject": "disabled"}, serviceAccountName="load"
        )
        self.assertEqual(admit(HOME, opted_out).returncode, 0)
        load_goes_on()
        kubectl(MESH, "scale", CONTROL, "--replicas=2")
        rolled_out(MESH, CONTROL)
        eventually("pods are injected again", lambda: "reach-mesh" in admit(HOME, joining).stdout)
        load_goes_on()
        print(f"{len(load_results())} calls, none failed", end=" ", file=sys.stderr)
        kubectl(HOME, "delete", "pod/load", "--wait=false")

    def test_15_a_late_agent_is_waited_for_and_a_hung_one_is_restarted_soon(self) -> None:
        ready(HOME, "late")
        eventually("it is called", lambda: call(HOME, "caller", "late/name") == "late")
        self.assertEqual(restarts(get(HOME, "pod/late")), 0)
        # Its preStop hook waits for a drain, and none is coming.
        hung = get(HOME, "pod/hung")
        run = hung["status"]["containerStatuses"][0]["lastState"]["terminated"]
        began, ended = (datetime.fromisoformat(run[key]) for key in ["startedAt", "finishedAt"])
        self.assertLess((ended - began).seconds, hung["spec"]["terminationGracePeriodSeconds"])

    def test_16_the_mesh_recovers_when_its_stores_are_replaced(self) -> None:
        kubectl(MESH, "delete", "pod", "agent-reach-etcd-0", "agent-reach-redis-0")
        for store in ["etcd", "redis"]:
            rolled_out(MESH, f"statefulset/agent-reach-{store}")
        # This caller has never heard of that agent, and a call with a key needs Redis.
        keyed = ["--post-data=x", "--header=Idempotency-Key: after"]
        eventually(
            "it is called", lambda: call(HOME, "hung", "late/cgi-bin/slow", *keyed) == "late"
        )
        # The pod that ran step 05's call is gone too, so only Redis's volume can know its answer.
        keyed = ["--post-data=x", "--header=Idempotency-Key: first"]
        resend = partial(call, HOME, "caller", "worker/cgi-bin/slow", *keyed)
        answer = eventually("it is answered", lambda: re.fullmatch(r"worker-\S+", resend()))
        self.assertNotIn(answer[0], worker_names())

    def test_17_uninstall_leaves_nothing_outside_its_namespace(self) -> None:
        helm("uninstall", "agent-reach", "--wait")
        shared = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings"
        self.assertFalse(exists(MESH, shared, "--selector=app.kubernetes.io/name=agent-reach"))
        eventually(
            "the policies are gone", lambda: not (exists(HOME, POLICY) or exists(AWAY, POLICY))
        )
        plain = json.loads(admit(HOME, pod("new", serviceAccountName="caller")).stdout)
        self.assertNotIn("initContainers", plain["spec"])
        # Sidecars that have lost the whole mesh must still stop well within their grace period.
        kubectl(HOME, "delete", "deployments,pods", "--all", "--timeout=120s")

    def test_18_a_new_mesh_takes_the_users_own_stores_and_ca(self) -> None:
        kubectl(MESH, "delete", "secret", "agent-reach-identity")
        external.start_stores()
        root = external.make_ca()
        install(*external.VALUES)
        self.assertFalse(exists(MESH, "statefulsets"))
        start(HOME, pod("worker"))
        start(HOME, pod("caller", IDLE, annotations=ONLY_CALLS))
        for name in ["worker", "caller"]:
            ready(HOME, name)
        self.assertEqual(identity("caller")["fingerprints"]["roots"], root)
        keyed = ["--post-data=x", "--header=Idempotency-Key: first"]
        self.assertEqual(call(HOME, "caller", "worker/cgi-bin/slow", *keyed), "worker")
        eventually("the call is shown", lambda: console_shows("caller", "worker"))


if __name__ == "__main__":
    unittest.main(verbosity=2, failfast=True)
