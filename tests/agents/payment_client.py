"""Pays at payment_agent.py with either version of the SDK, and prints each order's receipts.

Usage: retry|confirm, with the server at $URL. It knows nothing of the mesh.
"""

import asyncio
import contextlib
import datetime
import json
import os
import sys
import uuid
from pathlib import Path

import mcp
from mcp.types import ElicitResult

URL, BANK, STORY = os.environ["URL"], Path(os.environ["BANK"]), sys.argv[1]
IS_V2 = hasattr(mcp, "Client")
TIMEOUT = 0.5 if IS_V2 else datetime.timedelta(seconds=0.5)
Failure = mcp.MCPError if IS_V2 else mcp.McpError


@contextlib.asynccontextmanager
async def connect(**options):
    if IS_V2:
        async with mcp.Client(URL, **options) as client:
            yield client
    else:
        from mcp.client.streamable_http import streamable_http_client

        async with (
            streamable_http_client(URL) as (reader, writer, _),
            mcp.ClientSession(reader, writer, **options) as client,
        ):
            await client.initialize()
            yield client


def arguments(order):
    return {"order_id": order, "cents": 500}


async def pay(client, order, tool="pay", timeout=None):
    result = await client.call_tool(tool, arguments(order), timeout)
    return result.content[0].text


async def time_out(client, order):
    """Gives up on the call, and on as many more as it takes for the payment to have begun."""
    while True:
        try:
            sys.exit(f"{order} was answered early: {await pay(client, order, timeout=TIMEOUT)}")
        except Failure as error:
            assert "timed out" in str(error).lower(), error
        if (BANK / order).exists():
            return


async def finish(client, order):
    """A retry that may meet the payment still running, and one that comes after it."""
    asyncio.get_running_loop().call_later(0.1, (BANK / f"{order}.done").touch)
    return [await pay(client, order), await pay(client, order)]


async def retry_in_one_session(order):
    async with connect() as client:
        await time_out(client, order)
        await time_out(client, order)
        return await finish(client, order)


async def retry_in_new_sessions(order):
    for _ in range(2):
        async with connect() as client:
            await time_out(client, order)
    async with connect() as client:
        return await finish(client, order)


async def confirm(order):
    (BANK / f"{order}.done").touch()
    asked, receipts = [], []

    async def agree(_, question):
        asked.append(question.message)
        return ElicitResult(action="accept", content={"yes": True})

    for _ in range(2):
        async with connect(elicitation_callback=agree) as client:
            if IS_V2 and not receipts:
                # The user walks away from the first question, and starts again.
                call = ("confirm_and_pay", arguments(order))
                first = await client.session.call_tool(*call, allow_input_required=True)
                assert first.input_requests, first
            receipts += [await pay(client, order, "confirm_and_pay") for _ in range(2)]
    assert asked == ["Pay 500 cents?", "Are you sure?"], asked
    return receipts


async def main():
    stories = {"retry": [retry_in_one_session, retry_in_new_sessions], "confirm": [confirm]}[STORY]
    orders = {f"{story.__name__}-{uuid.uuid4().hex}": story for story in stories}
    receipts = await asyncio.gather(*(story(order) for order, story in orders.items()))
    print(json.dumps(dict(zip(orders, receipts, strict=True))))


asyncio.run(main())
