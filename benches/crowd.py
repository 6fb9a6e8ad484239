"""The heavy traffic of the `crowd` scenario. Each kind is within the sidecar's stated limits.

It is sent on bare sockets, so that thousands of open calls share one copy of their body.
"""

import asyncio
import socket
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from .rig import fetch

# For each kind, how many calls got each status. 0 is a lost connection.
Statuses = dict[str, Counter[int]]

KIB = 1024
EXECUTE = "Agent-Reach-Intent: execute"
ASYNC = "Prefer: respond-async"


def modest_socket() -> socket.socket:
    """With their usual buffers, so many sockets would use up the memory that the kernel allows TCP.

    It would then drop segments all over the machine, and calls would stall for minutes.
    """
    made = socket.socket()
    for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
        made.setsockopt(socket.SOL_SOCKET, buffer, 64 * KIB)
    return made


@dataclass
class Crowd:
    # The local ports of the caller that sends most of it, and of 16 that call one slow agent.
    caller: int
    many: Sequence[int]
    times: int
    # The port of the agent that holds the async calls.
    agent: int
    statuses: Statuses = field(default_factory=lambda: defaultdict(Counter))

    def send(self, kinds: Callable[["Crowd"], Awaitable[object]], seconds: float) -> Statuses:
        """Hangs up on whatever is still open after `seconds`."""

        async def for_a_while() -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(kinds(self), seconds)

        asyncio.run(for_a_while())
        return self.statuses

    async def of_many_callers(self) -> None:
        body = b"x" * 300 * KIB
        await self.open(
            1600, lambda n: self.call("waiting", "slow/slowly", body=body, port=self.many[n % 16])
        )

    async def of_one_caller(self) -> None:
        prompt, upload = b"x" * 200 * KIB, b"x" * 1024 * KIB
        rows = b'{"rows":[%s]}' % b",".join([b'{"id":1}'] * 90_000 + [b'"%s"' % (b"x" * 3_700_000)])
        callback = (ASYNC, "Agent-Reach-Callback: /slowly")
        kinds = [
            self.repeat(581, 8, self.send_twice),
            self.repeat(20_000, 32, lambda _: self.call("tiny keyed", "keys/tiny", EXECUTE)),
            self.repeat(2000, 8, self.begin_session),
            self.open(2000, lambda _: self.call("streams", "model/stream", body=prompt, hold=True)),
            self.open(200, lambda _: self.call("unread streams", "model/flood", hold=True)),
            self.finish_jobs_together(),
            self.repeat(1, 4, lambda _: self.call("checked JSON", "table/checked", body=rows)),
            self.repeat(1, 2, lambda _: self.call("catalogue", "")),
            self.open(2, lambda _: self.stall_upload()),
            self.open(40, lambda _: self.call("to a frozen peer", "frozen/tiny", body=upload)),
            self.repeat(128, 8, lambda _: self.call("callbacks", "jobs/tiny", *callback)),
        ]
        await asyncio.gather(*kinds)

    async def repeat(
        self, count: int, at_once: int, call: Callable[[int], Awaitable[None]]
    ) -> None:
        numbers = iter(range(count * self.times))

        async def in_turn() -> None:
            for number in numbers:
                await call(number)

        await asyncio.gather(*(in_turn() for _ in range(at_once)))

    async def open(self, count: int, call: Callable[[int], Awaitable[None]]) -> None:
        """Begins the calls without waiting for any, ten at a time."""
        calls = []
        try:
            for number in range(count * self.times):
                calls.append(asyncio.ensure_future(call(number)))
                if number % 10 == 9:
                    await asyncio.sleep(0.005)
            await asyncio.gather(*calls)
        finally:
            for each in calls:
                each.cancel()

    async def send_twice(self, number: int) -> None:
        key = f"Idempotency-Key: {number}"
        for _ in range(2):
            await self.call("900 KB answers", "answers/large", EXECUTE, key)

    async def begin_session(self, _: int) -> None:
        await self.call("sessions", "chat/tiny", "Agent-Reach-Session-ID: new")

    async def finish_jobs_together(self) -> None:
        patience = "Agent-Reach-Timeout-Ms: 300000"
        await self.repeat(
            400, 64, lambda _: self.call("async", "jobs/job", EXECUTE, ASYNC, patience)
        )
        await asyncio.to_thread(fetch, self.agent, "/release")

    async def stall_upload(self) -> None:
        head = b"POST /agents/keys/tiny HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked"
        piece = b"%s\r\n\r\nA000\r\n%s\r\n" % (head, b"x" * 0xA000)
        await self.exchange("stalled uploads", self.caller, [piece], hold=True)

    async def call(
        self,
        kind: str,
        target: str,
        *headers: str,
        body: bytes = b"{}",
        port: int | None = None,
        hold: bool = False,
    ) -> None:
        """With no `target` it reads the catalogue."""
        start = f"POST /agents/{target}" if target else "GET /v1/agents"
        fields = ["Host: localhost", "Content-Type: application/json", "Connection: close"]
        lines = [f"{start} HTTP/1.1", *fields, f"Content-Length: {len(body)}", *headers, "", ""]
        await self.exchange(kind, port or self.caller, ["\r\n".join(lines).encode(), body], hold)

    async def exchange(self, kind: str, port: int, pieces: Sequence[bytes], hold: bool) -> None:
        """With `hold`, an answer of 200 is left open and unread."""
        loop = asyncio.get_running_loop()
        with modest_socket() as link:
            link.setblocking(False)
            try:
                await loop.sock_connect(link, ("127.0.0.1", port))
                for piece in pieces:
                    await loop.sock_sendall(link, piece)
                status = int((await loop.sock_recv(link, 12))[9:] or 0)
                self.statuses[kind][status] += 1
                if hold and status == 200:
                    await asyncio.Future()
                while await loop.sock_recv(link, 256 * KIB):
                    pass
            except ConnectionError:
                self.statuses[kind][0] += 1
            # Calls that never have to wait must not keep the others from their turn.
            await asyncio.sleep(0)
