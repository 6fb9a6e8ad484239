"""A server of the mcp package, which speaks every revision."""

import os

from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

port = int(os.environ["PORT"])
server = MCPServer("tools", log_level="WARNING")
wipes = []


@server.tool()
def who(ctx: Context) -> str:
    """Says which replica answers, who asks, and how often it was wiped."""
    return f"{port} {ctx.request_context.request.headers.get('agent-reach-from')} {len(wipes)}"


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
def wipe() -> str:
    """Stands for anything that few may do."""
    wipes.append(1)
    return "wiped"


class Name(BaseModel):
    name: str


@server.tool()
async def greet(ctx: Context) -> str:
    """Asks the client a question."""
    return f"hello {(await ctx.elicit('Who is there?', Name)).data.name}"


server.run("streamable-http", port=port)
