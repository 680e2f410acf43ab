"""Runs the MCP server, and copies its requests to a file: `<pidfile> <requests file>`."""

import runpy
import sys
from pathlib import Path


def tapped(lines):
    with open(sys.argv[2], "a", buffering=1) as log:
        for line in lines:
            log.write(line)
            yield line


if __name__ == "__main__":
    sys.stdin = tapped(sys.stdin)
    runpy.run_path(str(Path(__file__).parent.parent / "mcp_server.py"), run_name="__main__")
