"""What a user may bring in place of the chart's own: etcd, Redis and a CA."""

import ssl
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from agents import AWAY, chart_values
from cluster import MESH, apply, forwarded, kubectl, ready, run, self_signed

PASSWORD = "for-tests"
ETCD, REDIS = f"http://etcd.{AWAY}.svc:2379", f"redis://redis.{AWAY}.svc:6379"
STORES = [
    f"etcd.external.urls={{{ETCD}}}",
    "etcd.external.secret=own-etcd",
    f"redis.external.url={REDIS}",
    "redis.external.secret=own-redis",
]
VALUES = [*STORES, "issuer.caSecret=own-ca"]


def start_stores() -> None:
    listen = [f"--{use}-client-urls=http://0.0.0.0:2379" for use in ["listen", "advertise"]]
    serve("etcd", 2379, ["etcd", "--data-dir=/data/etcd", *listen])
    serve("redis", 6379, ["redis-server", "--dir", "/data", "--requirepass", PASSWORD])
    for store, user in [("etcd", "root"), ("redis", "default")]:
        login = [f"--from-literal=username={user}", f"--from-literal=password={PASSWORD}"]
        kubectl(MESH, "create", "secret", "generic", f"own-{store}", *login)
        ready(AWAY, store)
    with forwarded("pod/etcd", 2379, AWAY) as port:
        etcdctl = ["etcdctl", f"--endpoints=127.0.0.1:{port}", "--command-timeout=60s"]
        run(*etcdctl, "user", "add", f"root:{PASSWORD}")
        run(*etcdctl, "auth", "enable")


def make_ca() -> str:
    """Returns its fingerprint."""
    with TemporaryDirectory() as folder:
        cert = self_signed("own-ca", Path(folder), "keyUsage=critical,keyCertSign")
        return sha256(ssl.PEM_cert_to_DER_cert(cert.read_text())).hexdigest()[:16]


def serve(store: str, port: int, command: list[str]) -> None:
    container = {
        "name": store,
        "image": chart_values()[store]["image"],
        "imagePullPolicy": chart_values()["image"]["pullPolicy"],
        "command": command,
        "resources": {"requests": {"cpu": "50m"}},
        "startupProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 180},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    named = {"apiVersion": "v1", "metadata": {"name": store, "labels": {"app": store}}}
    pod = {"containers": [container], "volumes": [{"name": "data", "emptyDir": {}}]}
    service = {"selector": {"app": store}, "ports": [{"port": port}]}
    apply(AWAY, named | {"kind": "Pod", "spec": pod}, named | {"kind": "Service", "spec": service})
