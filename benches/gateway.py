"""A gateway, and tokens of its issuer."""

import base64
import json
import ssl
import time
from http.client import HTTPSConnection

from .mesh import Mesh
from .rig import OTHER_CPUS, BenchError, Rig, free_port


class Gateway:
    def __init__(self, rig: Rig, mesh: Mesh) -> None:
        self.rig = rig
        # Apart from the certificates, whose folder the sidecars watch.
        self.scratch = rig.dir / "logs"
        rig.run("openssl", "genpkey", "-algorithm", "ed25519", "-out", "issuer.key")
        rig.run("openssl", "pkey", "-in", "issuer.key", "-pubout", "-outform", "DER", "-out", "x")
        key = {"kty": "OKP", "crv": "Ed25519", "x": encode((rig.dir / "x").read_bytes()[-32:])}
        keys = rig.write("keys.json", json.dumps({"keys": [key]}))
        port = free_port()
        own = {
            "listen": f"127.0.0.1:{port}",
            "tls": {"cert": "gateway.crt", "key": "gateway.key"},
            "jwt": {"issuer": "bench", "audience": "bench", "jwks_file": str(keys)},
        }
        mesh.sidecar("gateway", settings={"gateway": own}, cpus=OTHER_CPUS).ready()
        tls = ssl.create_default_context(cafile=rig.dir / "ca.crt")
        tls.check_hostname, tls.verify_flags = False, ssl.VERIFY_DEFAULT
        self.connection = HTTPSConnection("127.0.0.1", port, context=tls)
        rig.callback(self.connection.close)

    def get(self, path: str, token: str) -> bytes:
        self.connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        response = self.connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise BenchError(f"the gateway refused a call: {body!r}")
        return body

    def token(self, subject: str) -> str:
        expires = int(time.time()) + 3600
        claims = {"iss": "bench", "aud": "bench", "sub": subject, "exp": expires}
        signed = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "EdDSA"}, claims))
        text, signature = self.scratch / "signed", self.scratch / "signature"
        text.write_text(signed)
        self.rig.run(
            *("openssl", "pkeyutl", "-sign", "-rawin", "-inkey", "issuer.key"),
            *("-in", text, "-out", signature),
        )
        return f"{signed}.{encode(signature.read_bytes())}"


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
