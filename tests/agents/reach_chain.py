"""Serves a call with the installed agent_reach package. Usage: URL_TO_CALL HEADERS_AS_JSON"""

import json
import sys

from agent_reach import ReachClient, serving

url, headers = sys.argv[1], json.loads(sys.argv[2])

with ReachClient(url) as client:
    with serving({name.title(): value for name, value in headers.items()} | {"Depth": "x"}) as call:
        assert (call.subject, call.chain) == ({"agent": "demo/caller"}, ["demo/caller"])
        assert call.depth == 1 and call.handle not in repr(call)
        client.plan("within")
    client.plan("after")
    with serving({}) as call:
        assert (call.subject, call.chain, call.headers) == (None, [], {})
