"""An MCP server. Its sidecar decides who may refund how much, and says for whom a call is."""

import json
import os

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("billing", log_level="WARNING")


@server.tool()
def refund(amount: int, context: Context) -> str:
    """Pays an amount back to the user."""
    headers = context.headers or {}
    user = json.loads(headers["agent-reach-on-behalf-of"])["sub"]
    return f"refunded {amount} for {user}, asked by {headers['agent-reach-chain']}"


server.run("streamable-http", port=int(os.environ["PORT"]))
