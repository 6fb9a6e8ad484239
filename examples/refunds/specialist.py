"""Calls a tool with an ordinary MCP client. It copies no header either."""

import os

import uvicorn
from fastapi import FastAPI
from mcp import Client, MCPError
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor

app = FastAPI()
FastAPIInstrumentor.instrument_app(app)
HTTPX2ClientInstrumentor().instrument()  # type: ignore[no-untyped-call]


@app.post("/refund")
async def refund(amount: int) -> object:
    async with Client(f"{os.environ['AGENT_REACH_URL']}/agents/billing/mcp") as billing:
        try:
            return (await billing.call_tool("refund", {"amount": amount})).structured_content
        except MCPError as error:
            return {"error": str(error)}


uvicorn.run(app, port=int(os.environ["PORT"]), log_level="warning")
