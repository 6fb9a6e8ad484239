"""Logs in with the mcp package's own OAuth flow, knowing only the server's URL, and prints what its
tool `who` says. $SSL_CERT_FILE has the gateway's root. Usage: URL"""

import asyncio
import sys

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client


async def main(url):
    async with httpx2.AsyncClient(follow_redirects=True) as browser, asyncio.TaskGroup() as tabs:

        async def open_url(page):
            tabs.create_task(browser.get(page))

        async with (
            httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url)) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            print((await client.call_tool("who")).content[0].text)


asyncio.run(main(sys.argv[1]))
