"""The client: one method for each intent."""

import hashlib
import json
import time
import uuid
from types import TracebackType
from typing import Any

import httpx

from ._chain import current
from ._signature import sign
from .errors import AgentConflictError, IntentNotSupportedError, ProtocolValidationError, ReachError

_DISCOVERY = "/.well-known/agent-reach"
_ERRORS = {409: AgentConflictError, 422: ProtocolValidationError}
# A little over the sidecar's longest time-out, whose error says more than ours could.
_TIMEOUT = 910.0

ContextId = str | uuid.UUID | None


class ReachClient:
    """Calls one agent, as in `ReachClient("http://127.0.0.1:8910/agents/planner")`.

    Each method returns the agent's answer: decoded JSON, or text if it is not JSON. Calls that
    share a `context_id`, a UUIDv4, are one conversation; without one, a call continues that
    of `serving`, or starts its own. Calls that share a `message_id` run once, so pass one where
    you may try again.

    A sidecar signs what it forwards. Give `api_key` only where the receiver checks your own
    signature.
    """

    def __init__(
        self, base_url: str, api_key: str | None = None, *, timeout: float = _TIMEOUT
    ) -> None:
        url = httpx.URL(base_url)
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(f"{base_url!r} is not a URL like http://127.0.0.1:8910/agents/planner")
        self._base_url = base_url.rstrip("/")
        self._api_key = api_key
        self._endpoints: dict[str, str] = {}
        self._speaks_1_2 = False
        # HTTP_PROXY must not take a call away from the sidecar next door.
        is_local = url.host in ("127.0.0.1", "::1", "localhost")
        self._http = httpx.Client(timeout=timeout, trust_env=not is_local)

    def plan(
        self, task_spec: Any, context_id: ContextId = None, *, message_id: str | None = None
    ) -> Any:
        """Asks how the agent would do the task."""
        return self._call("plan", task_spec, context_id, message_id)

    def execute(
        self, task_spec: Any, context_id: ContextId = None, *, message_id: str | None = None
    ) -> Any:
        """Has the agent do the task."""
        return self._call("execute", task_spec, context_id, message_id)

    def validate(
        self, task_spec: Any, context_id: ContextId = None, *, message_id: str | None = None
    ) -> Any:
        """Has the agent check the task, or its result."""
        return self._call("validate", task_spec, context_id, message_id)

    def delegate(
        self, task_spec: Any, context_id: ContextId = None, *, message_id: str | None = None
    ) -> Any:
        """Hands the task over to the agent."""
        return self._call("delegate", task_spec, context_id, message_id)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> "ReachClient":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _call(
        self, intent: str, task_spec: Any, context_id: ContextId, message_id: str | None
    ) -> Any:
        path = self._endpoint(intent)
        served = current.get()
        context = str(context_id or (served and served.context_id) or uuid.uuid4())
        body = json.dumps({"task_spec": task_spec, "context_id": context}).encode()
        headers = {"Agent-Reach-Intent": intent, "Agent-Reach-Context-ID": context}
        if served:
            headers |= served.headers
        if message_id is not None:
            headers["Agent-Reach-Message-ID"] = message_id
        if self._api_key:
            headers["Agent-Reach-Body-Hash"] = hashlib.sha256(body).hexdigest()
            signature = sign(self._api_key, int(time.time()), "POST", path, headers)
            headers["Agent-Reach-Signature"] = signature
        if self._speaks_1_2:
            headers |= {f"X-{name}": value for name, value in headers.items()}
        return self._send("POST", path, body, headers | {"Content-Type": "application/json"})

    def _endpoint(self, intent: str) -> str:
        # Asked again on every miss, since the agent may have been upgraded.
        if intent not in self._endpoints:
            self._discover()
        if intent not in self._endpoints:
            offered = ", ".join(self._endpoints) or "none"
            raise IntentNotSupportedError(
                f"{self._base_url} does not take the intent {intent}; it takes: {offered}",
                code="intent_not_supported",
            )
        return self._endpoints[intent]

    def _discover(self) -> None:
        try:
            document = self._send("GET", _DISCOVERY, None, {})
        except ReachError as error:
            error.delivered = "no"
            raise
        try:
            intents = document.get("supported_intents", [])
            listed = {intent: f"/{intent}" for intent in intents} | document.get("endpoints", {})
            self._endpoints = {
                intent.lower(): httpx.URL(endpoint).raw_path.decode()
                for intent, endpoint in listed.items()
            }
            self._speaks_1_2 = str(document.get("version")).split(".")[:2] == ["1", "2"]
        except (AttributeError, TypeError, httpx.InvalidURL) as error:
            detail = f"{self._base_url}{_DISCOVERY} is not an Agent-Reach document"
            raise ReachError(detail, body=str(document)) from error

    def _send(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Any:
        url = self._base_url + path
        try:
            response = self._http.request(method, url, content=body, headers=headers)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ReachError(f"cannot reach {url}: {error}; is the sidecar running?") from error
        except httpx.HTTPError as error:
            raise ReachError(f"no answer from {url}: {error}", delivered="unknown") from error
        try:
            answer = response.json()
        except ValueError:
            answer = response.text
        if response.is_success:
            return answer
        raise _refusal(response, answer)


def _refusal(response: httpx.Response, answer: Any) -> ReachError:
    code = response.headers.get("Agent-Reach-Error")
    problem = answer if code and isinstance(answer, dict) else {}
    kind = _ERRORS.get(response.status_code, ReachError)
    if code == "intent_not_supported":
        kind = IntentNotSupportedError
    return kind(
        problem.get("detail")
        or f"{response.url} answered {response.status_code}: {response.text[:200]}",
        status=response.status_code,
        code=code,
        delivered=problem.get("delivered", "yes"),
        body=response.text,
    )
