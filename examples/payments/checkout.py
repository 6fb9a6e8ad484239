"""An ordinary LangGraph run that prices an order and pays for it. Usage: ORDER [--crash]

With --crash it dies after paying, before LangGraph has saved that. Run again, it resumes from
checkout.sqlite and so calls the tool a second time. Only its URL is the mesh's.
"""

import asyncio
import os
import signal
import sys
from typing import TypedDict

from langchain_core.runnables import RunnableConfig
from langchain_mcp_adapters.client import MultiServerMCPClient
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph

SIDECAR = os.environ.get("AGENT_REACH_URL", "http://127.0.0.1:8910")
servers = MultiServerMCPClient(
    {"payments": {"transport": "streamable_http", "url": f"{SIDECAR}/agents/payments/mcp"}}
)


class Order(TypedDict, total=False):
    order_id: str
    cents: int
    receipt: str


def price(state: Order) -> Order:
    print("pricing", flush=True)
    return {"cents": 500}


async def pay(state: Order) -> Order:
    print("paying", flush=True)
    tools = {tool.name: tool for tool in await servers.get_tools()}
    content = await tools["pay"].ainvoke({"order_id": state["order_id"], "cents": state["cents"]})
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"receipt": content[0]["text"]}


async def main(order_id: str) -> None:
    steps = StateGraph(Order).add_sequence([price, pay]).add_edge(START, "price")
    config: RunnableConfig = {"configurable": {"thread_id": order_id}}
    async with AsyncSqliteSaver.from_conn_string("checkout.sqlite") as checkpoints:
        graph = steps.compile(checkpointer=checkpoints)
        is_unfinished = (await graph.aget_state(config)).next
        start = None if is_unfinished else Order(order_id=order_id)
        order = await graph.ainvoke(start, config, durability="sync")
    print(order["receipt"])


asyncio.run(main(sys.argv[1]))
