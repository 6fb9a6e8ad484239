"""Talks to replicas of mcp_agent.py with the mcp package, where policy denies `wipe`. Prints how
many replicas answered the calls that have no session. Usage: URL"""

import asyncio
import sys

from mcp import Client, MCPError


async def replicas(url, mode, calls):
    async with Client(url, mode=mode) as client:
        assert (client.protocol_version >= "2026") == (mode == "auto")
        assert {tool.name for tool in (await client.list_tools()).tools} == {"who", "add", "greet"}
        try:
            await client.call_tool("wipe")
            raise AssertionError("wipe was allowed")
        except MCPError as error:
            assert "forbidden" in str(error), error
        answers = [(await client.call_tool("who")).content[0].text.split() for _ in range(calls)]
    assert all(answer[1:] == ["demo/caller", "0"] for answer in answers), answers
    return len({answer[0] for answer in answers})


async def main(url):
    assert await replicas(url, "legacy", 100) == 1
    assert await replicas(url + "/", "legacy", 5) == 1
    await replicas(url + "/", "auto", 1)
    print(await replicas(url, "auto", 40))


asyncio.run(main(sys.argv[1]))
