"""Passes a user's request on. It copies no header: OpenTelemetry carries the delegation."""

import os

import httpx
import uvicorn
from fastapi import FastAPI
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor

app = FastAPI()
FastAPIInstrumentor.instrument_app(app)
HTTPXClientInstrumentor().instrument()  # type: ignore[no-untyped-call]

mesh = httpx.AsyncClient(base_url=os.environ["AGENT_REACH_URL"], timeout=60, trust_env=False)


@app.get("/refund")
async def refund(amount: int) -> object:
    return (await mesh.post("/agents/specialist/refund", params={"amount": amount})).json()


uvicorn.run(app, port=int(os.environ["PORT"]), log_level="warning")
