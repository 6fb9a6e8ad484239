"""An ordinary MCP server. It charges every time that it is called."""

import os
import uuid

from mcp.server.fastmcp import FastMCP

server = FastMCP("payments", log_level="WARNING", port=int(os.environ["PORT"]))


@server.tool()
def pay(order_id: str, cents: int) -> str:
    """Charges the customer for an order, and gives a receipt."""
    receipt = f"receipt-{uuid.uuid4().hex[:8]}"
    print(f"charged {cents} cents for {order_id}: {receipt}", flush=True)
    return receipt


server.run("streamable-http")
