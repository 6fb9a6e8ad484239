"""An agent that writes down each call that it runs, and keyed load that resends old calls."""

from collections import Counter

from agents import HOME, call, deployment, pod, start
from cluster import eventually, kubectl, pods, ready, restarts, rolled_out

LEDGER = r"""
mkdir -p /tmp/www/cgi-bin && cd /tmp/www && touch /tmp/runs
printf '#!/bin/sh\necho $QUERY_STRING >> /tmp/runs\n' > cgi-bin/pay
echo 'echo Content-Type: text/plain; echo; cat /proc/sys/kernel/random/uuid' >> cgi-bin/pay
chmod +x cgi-bin/pay
httpd -f -p 8080
"""

# Each lane sends a new call, and then again the one that it sent five turns ago.
LOAD = r"""
send() {
  answer=$(wget -q -O - --post-data x --header "Idempotency-Key: $1" \
    "$AGENT_REACH_URL/agents/ledger/cgi-bin/pay?$1" 2>&1) &&
    echo "ok $1 $answer" || { echo "failed $1 $(date +%T) $answer"; sleep 1; }
}
for lane in a b c; do
  (while true; do
    send $HOSTNAME-$lane-$((turn += 1))
    [ $turn -le 5 ] || send $HOSTNAME-$lane-$((turn - 5))
    sleep 0.4
  done) &
done
wait
"""

ONLY_CALLS = {"agent-reach.io/port": "none"}


def start_agent() -> None:
    strict = {"agent-reach.io/port": "8080", "config.agent-reach.io/store.on_loss": "refuse"}
    start(HOME, deployment(pod("ledger", LEDGER, annotations=strict), replicas=2))
    rolled_out(HOME, "deployment/ledger")


def replicas() -> list[str]:
    return [replica["metadata"]["name"] for replica in pods(HOME, "ledger")]


def runs() -> Counter[str]:
    assert not any(map(restarts, pods(HOME, "ledger"))), "a restart has emptied a ledger"
    read = ["--container=agent", "--", "cat", "/tmp/runs"]
    return Counter(key for name in replicas() for key in kubectl(HOME, "exec", name, *read).split())


class Load:
    """Each is the same agent, since keys are a caller's own, and has keys of its own."""

    def __init__(self, name: str) -> None:
        self.name, self.excused = name, 0
        start(HOME, pod("payer", LOAD, annotations=ONLY_CALLS), name)
        ready(HOME, name)

    def lines(self) -> list[list[str]]:
        log = kubectl(HOME, "logs", self.name, "--container=agent")
        return [line.split(maxsplit=2) for line in log.splitlines()]

    def failures(self) -> list[list[str]]:
        return [line for line in self.lines() if line[0] != "ok"]

    def answered(self) -> list[list[str]]:
        return [line for line in self.lines() if line[0] == "ok"]

    def goes_on(self, after_outage: bool = False) -> None:
        """More calls succeed, none has failed, none has run twice, and each has one answer."""
        before = len(self.answered())
        eventually("more calls are answered", lambda: len(self.answered()) >= before + 36)
        failures = self.failures()[self.excused :]
        if after_outage:
            assert all("503" in line[2] for line in failures), failures
            self.excused += len(failures)
        else:
            assert not failures, f"{len(failures)} calls failed: {failures[:5]}"
        self.ran_once()

    def ran_once(self) -> None:
        answers = {(key, answer) for _, key, answer in self.answered()}
        ran = runs()
        assert max(ran.values()) == 1, f"ran twice: {ran.most_common(5)}"
        assert len(answers) == len(dict(answers)) and dict(answers).keys() <= ran.keys()

    def resend(self, key: str) -> str:
        flags = ["--post-data=x", f"--header=Idempotency-Key: {key}"]
        return call(HOME, self.name, f"ledger/cgi-bin/pay?{key}", *flags)

    def stop(self) -> None:
        self.ran_once()
        kubectl(HOME, "delete", "pod", self.name)
