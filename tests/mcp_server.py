"""The least MCP server. Run as a program, it serves stdio and never answers a call to `wait`."""

import json
import os
import sys
from pathlib import Path

TOOLS = [
    {"name": name, "description": name, "inputSchema": {"type": "object", "properties": {}}}
    for name in ("balance", "wait")
]


def answer(request):
    if "id" not in request:
        return None
    result = {
        "initialize": {
            "protocolVersion": request.get("params", {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "bank", "version": "1"},
        },
        "tools/list": {"tools": TOOLS},
        "tools/call": {"content": [{"type": "text", "text": "42 euros"}]},
    }.get(request["method"], {})
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(str(os.getpid()))
    for line in sys.stdin:
        request = json.loads(line)
        if request.get("params", {}).get("name") != "wait" and (reply := answer(request)):
            print(json.dumps(reply), flush=True)
