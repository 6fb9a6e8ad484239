"""Continues the chain of the call that an agent is serving."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol


class Headers(Protocol):
    """A request's headers, as any web framework has them."""

    def items(self) -> Iterable[tuple[str, str]]: ...


@dataclass(frozen=True)
class Served:
    """What the sidecar says of a call. `subject` is `None` unless it is on somebody's behalf."""

    subject: dict[str, Any] | None
    chain: list[str]
    depth: int
    context_id: str | None
    handle: str | None = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        """What to add to a call that is made with another HTTP client."""
        return {"Agent-Reach-Delegation": self.handle} if self.handle else {}


current: ContextVar[Served | None] = ContextVar("agent_reach.served", default=None)


@contextmanager
def serving(headers: Headers) -> Iterator[Served]:
    """Within this block, every `ReachClient` call continues the call that has these headers.

    That holds for this thread or task, and for tasks that it starts.
    """
    ours = {name.lower().removeprefix("agent-reach-"): value for name, value in _ours(headers)}
    served = Served(
        subject=json.loads(ours.get("on-behalf-of", "null")),
        chain=ours["chain"].split(", ") if "chain" in ours else [],
        depth=int(ours.get("depth", "1")),
        context_id=ours.get("context-id"),
        handle=ours.get("delegation"),
    )
    token = current.set(served)
    try:
        yield served
    finally:
        current.reset(token)


def _ours(headers: Headers) -> Iterator[tuple[str, str]]:
    return (pair for pair in headers.items() if pair[0].lower().startswith("agent-reach-"))
