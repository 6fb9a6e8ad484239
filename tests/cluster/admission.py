"""What a real API server makes of the webhook's answers."""

import json

from agents import AWAY, HOME, IDLE, OPT_IN, STRICT, account, pod
from cluster import Object, admit, apply, eventually, get, post_to_control


def check_all() -> None:
    apply(HOME, account("probe"))
    refusals_name_their_cause()
    pods_that_did_not_opt_in_are_left_alone()
    warnings_reach_the_user()
    a_pod_needs_no_name_or_namespace()
    a_second_admission_changes_nothing()
    fields_from_a_later_kubernetes_survive()
    a_restricted_namespace_with_a_quota_admits_the_sidecar()
    a_pod_with_resources_of_its_own_stays_valid()


def admitted(namespace: str, manifest: Object) -> tuple[Object, str]:
    answer = admit(namespace, manifest)
    assert answer.returncode == 0, answer.stderr
    return json.loads(answer.stdout), answer.stderr


def has_sidecar(admitted_pod: Object) -> bool:
    names = [container["name"] for container in admitted_pod["spec"].get("initContainers", [])]
    return "agent-reach" in names


def refusals_name_their_cause() -> None:
    clashing = pod("probe")
    clashing["spec"]["containers"][0]["ports"].append({"containerPort": 8912})
    for manifest, cause in [
        (pod("probe", hostNetwork=True), "remove hostNetwork"),
        (clashing, "port 8912 clashes"),
        (pod("probe", annotations={"agent-reach.io/prot": "80"}), "nearest is agent-reach.io/port"),
        (pod("probe", labels={"agent-reach.io/inject": "true"}), "write enabled or disabled"),
        (pod("default", labels=OPT_IN), "set serviceAccountName"),
    ]:
        answer = admit(HOME, manifest)
        assert answer.returncode != 0 and cause in answer.stderr, answer


def pods_that_did_not_opt_in_are_left_alone() -> None:
    opt_out = {"agent-reach.io/inject": "disabled"}
    for namespace, manifest in [
        (HOME, pod("probe", labels=opt_out)),
        (HOME, pod("probe", annotations=opt_out)),
        (AWAY, pod("default")),
    ]:
        result, warnings = admitted(namespace, manifest)
        assert not has_sidecar(result) and not warnings, (result, warnings)


def warnings_reach_the_user() -> None:
    for manifest, injected, warning in [
        (pod("default"), False, "no sidecar was added"),
        (pod("probe", IDLE), True, "the pod has no port"),
        (pod("worker"), True, "Deployment worker also uses the ServiceAccount worker"),
    ]:
        result, warnings = admitted(HOME, manifest)
        assert has_sidecar(result) == injected and warning in warnings, (result, warnings)


def a_pod_needs_no_name_or_namespace() -> None:
    result, warnings = admitted(HOME, pod("probe") | {"metadata": {"generateName": "probe-"}})
    assert has_sidecar(result) and not warnings, (result, warnings)


def a_second_admission_changes_nothing() -> None:
    first, _ = admitted(HOME, pod("probe"))
    first["spec"]["containers"].append({**first["spec"]["containers"][0], "name": "b", "env": []})
    second, _ = admitted(HOME, first)
    del first["spec"]["containers"][1]["env"]
    assert second["spec"] == first["spec"], (first, second)


def fields_from_a_later_kubernetes_survive() -> None:
    """This API server would drop them, so the review goes straight to the webhook."""
    request = {
        "uid": "1",
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "namespace": HOME,
        "operation": "CREATE",
        "userInfo": {},
        "dryRun": True,
        "object": pod("probe", later={"field": 1}, volumes=[{"name": "v", "later": {}}]),
    }
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    status, answer = post_to_control("/inject", review)
    assert status == 200, answer
    patch = json.loads(bytes(answer["response"]["patch"]))
    assert {step["op"] for step in patch} == {"add"}, patch
    paths = {step["path"] for step in patch}
    assert "/spec/volumes/-" in paths and not paths & {"/spec", "/spec/volumes"}, paths
    assert post_to_control("/inject", {"no": "review"})[0] == 400


def a_restricted_namespace_with_a_quota_admits_the_sidecar() -> None:
    hard = {f"{bound}.cpu": "2" for bound in ["requests", "limits"]}
    hard |= {f"{bound}.memory": "1Gi" for bound in ["requests", "limits"]}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "all"}}
    apply(STRICT, account("probe"), {**quota, "spec": {"hard": hard}})
    eventually(
        "the quota counts", lambda: get(STRICT, "quota", "all").get("status", {}).get("used")
    )
    manifest = pod("probe")
    agent = manifest["spec"]["containers"][0]
    agent["resources"] = {"limits": {"cpu": "100m", "memory": "32Mi"}}
    assert "violates PodSecurity" in admit(STRICT, manifest).stderr
    agent["securityContext"] = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    assert has_sidecar(admitted(STRICT, manifest)[0])


def a_pod_with_resources_of_its_own_stays_valid() -> None:
    tight = {"cpu": "100m", "memory": "64Mi"}
    for own in [{"limits": tight}, {"requests": tight}, {"requests": tight, "limits": tight}]:
        for agents in [{}, {"requests": tight}, {"limits": tight}]:
            manifest = pod("probe", resources=own)
            manifest["spec"]["containers"][0]["resources"] = agents
            assert has_sidecar(admitted(HOME, manifest)[0])
