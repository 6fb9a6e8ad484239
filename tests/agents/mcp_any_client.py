"""Uses each server in one session, with either version of the mcp package. At an /mcp endpoint,
policy denies `wipe`. Usage: URL..."""

import asyncio
import sys

from mcp import ClientSession, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client


async def introduce(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


async def use(url):
    is_guarded = url.endswith("/mcp")
    async with (
        (streamable_http_client if is_guarded else sse_client)(url) as (read, write, *_),
        ClientSession(read, write, elicitation_callback=introduce) as session,
    ):
        await session.initialize()
        names = {tool.name for tool in (await session.list_tools()).tools}
        assert "add" in names and ("wipe" in names) != is_guarded, (url, names)
        if is_guarded:
            [refusal] = await asyncio.gather(session.call_tool("wipe"), return_exceptions=True)
            assert isinstance(refusal, Exception) and "forbidden" in str(refusal), (url, refusal)
        assert (await session.call_tool("add", {"a": 2, "b": 3})).content[0].text == "5", url
        assert (await session.call_tool("greet")).content[0].text == "hello Ada", url


async def main():
    await asyncio.gather(*map(use, sys.argv[1:]))


asyncio.run(main())
