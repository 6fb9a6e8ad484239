"""Tries the installed agent_reach package. Usage: URL_THROUGH_SIDECARS URL_OF_THE_AGENT KEY"""

import importlib.metadata
import importlib.resources
import sys
import uuid

from agent_reach import ReachClient, __version__, errors

through, direct, key = sys.argv[1:]
assert importlib.resources.files("agent_reach").joinpath("py.typed").is_file()
assert __version__ == importlib.metadata.version("agent-reach")


def raised(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except errors.ReachError as error:
        assert type(error) is kind, repr(error)
        return error
    raise AssertionError(f"no {kind.__name__}")


with ReachClient(through + "/") as client:
    context = uuid.uuid4()
    sent = {"task_spec": {"goal": "é"}, "context_id": str(context)}
    assert client.plan({"goal": "é"}, context) == sent
    assert client.execute(task_spec={"goal": "é"}, context_id=str(context), message_id="m") == sent

    error = raised(errors.AgentConflictError, client.execute, {"goal": "x"}, message_id="m")
    assert (error.status, error.code) == (409, "message_id_reused")
    error = raised(errors.ProtocolValidationError, client.validate, {})
    assert (error.code, error.delivered, error.body) == (None, "yes", "no goal")
    error = raised(errors.IntentNotSupportedError, client.delegate, {})
    assert error.status is None and "plan" in str(error)

assert raised(errors.ReachError, ReachClient(through + "x").plan, {}).code == "agent_not_found"
ReachClient(direct).plan({"goal": "unsigned"})
ReachClient(direct, api_key=key).plan({"goal": "signed"})
