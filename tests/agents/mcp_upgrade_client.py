"""Asks of mcp_agent.py's replicas only what the last release can do too. Prints how many replicas
answered the calls that have no session. Usage: URL"""

import asyncio
import sys

from mcp import Client


async def replicas(url, mode, calls):
    async with Client(url, mode=mode) as client:
        assert "who" in {tool.name for tool in (await client.list_tools()).tools}
        answers = [(await client.call_tool("who")).content[0].text.split() for _ in range(calls)]
    assert all(answer[1] == "demo/caller" for answer in answers), answers
    return len({answer[0] for answer in answers})


async def main(url):
    assert await replicas(url, "legacy", 10) == 1
    assert await replicas(url + "/", "legacy", 5) == 1
    print(await replicas(url, "auto", 40))


asyncio.run(main(sys.argv[1]))
