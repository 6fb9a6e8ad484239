"""Appends each execution to $LEDGER, works for $WORK_MS, and answers with the line it wrote.

An execution is a POST to /order, or a call of the MCP tool `pay`, which answers as JSON and as
server-sent events in turn. It never looks for duplicates. SIGUSR1 breaks every connection that it
has. It reads HTTP by hand, so as to leave the processor to the sidecars.
"""

import asyncio
import contextlib
import itertools
import json
import os
import signal

LEDGER = os.open(os.environ["LEDGER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
WORK = int(os.environ["WORK_MS"]) / 1000
JSON = "application/json"
FORMS = itertools.cycle([(JSON, "{}"), ("text/event-stream", "event: message\ndata: {}\n\n")])
RESULTS = {
    "server/discover": {"supportedVersions": ["2026-07-28"]},
    "tools/list": {"tools": [{"name": "pay"}]},
}
connections = set()


async def execute(headers, name):
    entry = {
        "caller": headers["agent-reach-from"],
        "id": name,
        "session": headers.get("agent-reach-session-id", ""),
        "nonce": os.urandom(16).hex(),
    }
    os.write(LEDGER, json.dumps(entry).encode() + b"\n")
    await asyncio.sleep(WORK)
    return entry


async def answer(path, headers, body):
    if path == "/order":
        return 200, JSON, json.dumps(await execute(headers, body.decode()))
    if path != "/mcp":
        return 200 if path == "/health" else 404, JSON, "{}"
    request = json.loads(body)
    if request["method"] == "tools/call":
        entry = await execute(headers, request["params"]["arguments"]["order_id"])
        result = {"resultType": "complete", "content": [], "structuredContent": entry}
    else:
        result = RESULTS[request["method"]]
    kind, form = next(FORMS)
    message = {"jsonrpc": "2.0", "id": request["id"], "result": result}
    return 200, kind, form.format(json.dumps(message))


async def serve(reader, writer):
    connections.add(writer)
    with contextlib.suppress(OSError, asyncio.IncompleteReadError):
        while True:
            first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode().split("\r\n")
            headers = dict(line.lower().split(": ", 1) for line in lines)
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            status, kind, text = await answer(first.split()[1], headers, body)
            head = f"HTTP/1.1 {status} \r\ncontent-type: {kind}\r\ncontent-length: {len(text)}"
            writer.write(f"{head}\r\n\r\n{text}".encode())
    connections.discard(writer)
    writer.close()


def cut():
    for connection in connections:
        connection.transport.abort()


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, cut)
    server = await asyncio.start_server(serve, "127.0.0.1", int(os.environ["PORT"]), backlog=1024)
    await server.serve_forever()


asyncio.run(main())
