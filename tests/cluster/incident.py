"""What an operator does in an incident, with `reach --kube` on this machine.

It needs an installed mesh, and a `reach` of the same build: REACH_BIN, or else the debug one.
"""

import json
import os
import uuid

from agents import IDLE, OPT_IN, call, pod, start
from cluster import CONTEXT, MESH, REPOSITORY, Object, attempt, eventually, kubectl, ready

SHOP, WEB = "reach-test-shop", "reach-test-web"
BANK, CRAWLER = f"{SHOP}/bank", f"{WEB}/crawler"


def reach(*arguments: str, code: int | None = 0) -> Object:
    target = os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")
    program = os.environ.get("REACH_BIN", f"{target}/debug/reach")
    assert os.path.exists(program), "run `cargo build`, or name a reach binary in REACH_BIN"
    done = attempt(program, *arguments, "--json", f"--kube-context={CONTEXT}")
    assert code in (done.returncode, None), (
        f"reach {' '.join(arguments)}\n{done.stdout}{done.stderr}"
    )
    answer: Object = json.loads(done.stdout)
    return answer


def crawl(path: str = "name", *flags: str) -> str:
    return call(WEB, "crawler", f"bank.{SHOP}/{path}", *flags)


def instances() -> dict[str, Object]:
    return {agent["name"]: agent["instances"][0] for agent in reach("agents")["agents"]}


def findings(report: Object) -> dict[str, Object]:
    return {finding["check"]: finding for finding in report["checks"]}


def agents_are_listed_and_examined_across_namespaces() -> None:
    assert {BANK, f"{WEB}/site"} <= instances().keys()
    assert [agent["name"] for agent in reach("agents", "site")["agents"]] == [f"{WEB}/site"]
    report = reach("doctor", "bank")
    assert {finding["status"] for finding in report["checks"]} == {"ok"}, report
    assert [findings(own)["etcd"]["status"] for own in report["sidecars"]] == ["ok"], report
    assert {SHOP, WEB} <= {
        own["agent"].split("/")[0] for own in reach("doctor", code=None)["sidecars"]
    }
    assert "no pod has a sidecar" in json.dumps(reach("doctor", "nobody", code=2))


def another_callers_unknown_outcome_is_settled() -> None:
    keyed = ["--post-data=x", "--header=Idempotency-Key: 1", "--header=Agent-Reach-Timeout-Ms: 700"]
    assert "504" in crawl("cgi-bin/slow", *keyed)
    [unknown] = eventually("it is listed", lambda: reach("calls", "list", BANK)["calls"])
    assert unknown["caller"] == CRAWLER, unknown
    reach("calls", "settle", BANK, unknown["id"], "--ran")
    assert not reach("calls", "list", BANK)["calls"]


def a_context_is_stopped() -> None:
    context = str(uuid.uuid4())
    header = f"--header=Agent-Reach-Context-ID: {context}"
    assert crawl("name", header) == "bank"
    reach("stop", context)
    eventually("its calls are refused", lambda: "409" in crawl("name", header))


def a_caller_is_denied_and_slowed() -> None:
    for change, outcome in [("--deny", "403"), ("--rps=0.001", "429"), ("--lift", "bank")]:
        reach("restrict", BANK, CRAWLER, change)
        eventually(f"{change} holds", lambda outcome=outcome: outcome in crawl())


def an_instance_is_drained_and_put_back() -> None:
    reach("drain", f"--pod={BANK}")
    eventually("it is listed as drained", lambda: instances()[BANK].get("drained"))
    reach("drain", "--pod=bank", "--undo")
    eventually("it takes calls", lambda: crawl() == "bank")


def an_outdated_sidecar_is_listed() -> None:
    kubectl(WEB, "set", "image", "pod/site", "agent-reach=localhost/agent-reach:older")
    outdated = findings(reach("doctor", code=None))["outdated"]
    assert f"{WEB}/site (" in outdated["detail"] and BANK not in outdated["detail"], outdated


def check() -> None:
    try:
        for namespace in [SHOP, WEB]:
            kubectl(MESH, "create", "namespace", namespace)
        start(SHOP, pod("bank", labels=OPT_IN, annotations={"agent-reach.io/allow": CRAWLER}))
        start(WEB, pod("site", labels=OPT_IN))
        start(WEB, pod("crawler", IDLE, OPT_IN, {"agent-reach.io/port": "none"}))
        for namespace, name in [(SHOP, "bank"), (WEB, "site"), (WEB, "crawler")]:
            ready(namespace, name)
        agents_are_listed_and_examined_across_namespaces()
        another_callers_unknown_outcome_is_settled()
        a_context_is_stopped()
        a_caller_is_denied_and_slowed()
        an_instance_is_drained_and_put_back()
        an_outdated_sidecar_is_listed()
    finally:
        kubectl(MESH, "delete", "namespace", "--ignore-not-found", "--wait=false", SHOP, WEB)
