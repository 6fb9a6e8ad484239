"""An MCP server, on either version of the SDK, whose tools pay and never look for duplicates.

A payment appends its receipt to $BANK/<order>. The tool then answers only once $BANK/<order>.done
exists, so a test decides how long it takes.
"""

import os
import uuid
from pathlib import Path
from typing import Annotated

import anyio
from pydantic import BaseModel

BANK, PORT = Path(os.environ["BANK"]), int(os.environ["PORT"])

try:
    from mcp.server.mcpserver import Elicit, MCPServer, Resolve

    server, options = MCPServer("payments", log_level="WARNING"), {"port": PORT}
except ImportError:
    from mcp.server.fastmcp import FastMCP

    server, options, Resolve = FastMCP("payments", log_level="WARNING", port=PORT), {}, None


@server.tool()
async def pay(order_id: str, cents: int) -> str:
    receipt = f"receipt-{uuid.uuid4().hex}"
    with (BANK / order_id).open("a") as account:
        print(receipt, file=account)
    while not (BANK / f"{order_id}.done").exists():
        await anyio.sleep(0.02)
    return receipt


class Consent(BaseModel):
    yes: bool


if Resolve:

    def ask(cents: int) -> Elicit[Consent]:
        return Elicit(f"Pay {cents} cents?", Consent)

    def ask_again(first: Annotated[Consent, Resolve(ask)]) -> Elicit[Consent]:
        return Elicit("Are you sure?", Consent)

    @server.tool()
    async def confirm_and_pay(
        order_id: str, cents: int, consent: Annotated[Consent, Resolve(ask_again)]
    ) -> str:
        """Asks in rounds of its own from the 2026 revision on, and before that by elicitation."""
        return await pay(order_id, cents)


server.run("streamable-http", **options)
