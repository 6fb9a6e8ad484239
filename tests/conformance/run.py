"""Runs the official MCP conformance suite against server.js, directly and through two sidecars.
Fails if a check fails or the two results differ. Usage: REACH"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SUITE = "@modelcontextprotocol/conformance@0.1.16"
HERE = Path(__file__).resolve().parent


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


def results(url, folder):
    """Each scenario's checks with their statuses. Those that are only remarks are left out."""
    command = ["npx", "--yes", SUITE, "server", "--suite", "all", "--url", url, "-o", folder]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=600)
    found = Counter(
        (re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", file.parent.name), each["id"], each["status"])
        for file in folder.glob("*/checks.json")
        for each in json.loads(file.read_text())
        if each["status"] != "INFO"
    )
    if not found:
        sys.exit(f"the suite gave no results:\n{ran.stdout[-2000:]}{ran.stderr[-2000:]}")
    return found


def main(reach, folder):
    port, local = free_port(), free_port()
    server = {"id": "server", "port": port, "mcp_path": "/mcp", "command": f"node {HERE}/server.js"}
    mesh, log = folder / "mesh.yaml", folder / "log"
    mesh.write_text(json.dumps({"agents": [{"id": "client", "local": local}, server]}))
    modules = {"NODE_PATH": str(HERE.parents[1] / ".cache/node/node_modules")}
    with log.open("w") as out:
        dev = subprocess.Popen(
            [reach, "dev", mesh], stdout=out, stderr=out, env=os.environ | modules
        )
    try:
        deadline = time.monotonic() + 60
        while "Ready" not in log.read_text():
            if dev.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the mesh did not start:\n{log.read_text()}")
            time.sleep(0.1)
        direct = results(f"http://127.0.0.1:{port}/mcp", folder / "direct")
        meshed = results(f"http://127.0.0.1:{local}/agents/server/mcp", folder / "mesh")
    finally:
        dev.terminate()
        dev.wait()

    faults = []
    for way, found, other in [("directly", direct, meshed), ("through the mesh", meshed, direct)]:
        statuses = Counter(status for *_, status in found.elements())
        print(f"{way}: {len({check[0] for check in found})} scenarios, {dict(statuses)}")
        faults += [f"only {way}: {check}" for check in found - other]
        faults += [f"failed {way}: {check}" for check in found if check[2] == "FAILURE"]
    if faults:
        sys.exit("\n".join(faults))


with tempfile.TemporaryDirectory() as temporary:
    main(sys.argv[1], Path(temporary))
