"""Uses each agent over both bindings with a2a-sdk, and reads a refusal. Usage: URL..."""

import asyncio
import itertools
import sys

from a2a.client import ClientConfig, create_client
from a2a.helpers import new_text_message
from a2a.types import GetTaskRequest, Role, SendMessageRequest


async def send(client, message):
    [event] = [event async for event in client.send_message(SendMessageRequest(message=message))]
    return event.task.id


async def main():
    for url, binding in itertools.product(sys.argv[1:], ["JSONRPC", "HTTP+JSON"]):
        config = ClientConfig(streaming=False, supported_protocol_bindings=[binding])
        client = await create_client(url, config)
        message = new_text_message("hello", role=Role.ROLE_USER)
        task = await send(client, message)
        assert await send(client, message) == task, (url, binding)
        message.parts[0].text = "other"
        [refusal] = await asyncio.gather(send(client, message), return_exceptions=True)
        assert "message_id_reused" in str(refusal), (url, binding, refusal)
        for _ in range(4):
            assert (await client.get_task(GetTaskRequest(id=task))).id == task
        await client.close()


asyncio.run(main())
