"""The tools of mcp_agent.py, on version 1 of the mcp package."""

import os

from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel

server = FastMCP("tools", log_level="WARNING", port=int(os.environ["PORT"]))


class Name(BaseModel):
    name: str


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
def wipe() -> str:
    return "wiped"


@server.tool()
async def greet(ctx: Context) -> str:
    return f"hello {(await ctx.elicit('Who is there?', Name)).data.name}"


server.run("streamable-http")
