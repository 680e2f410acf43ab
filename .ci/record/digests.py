"""Compiles replaced bodies with this Python. Reads them as JSON, and prints their digests."""

import json
import runpy
import sys

# By its path, since any Python may run this, with nothing installed.
bytecode = runpy.run_path("livekit-agents/livekit_hardened/patching/bytecode.py")
print(
    json.dumps(
        [
            (label, bytecode["digest"](code))
            for label, source, name, line in json.load(sys.stdin)
            for level in (0, 1)  # with and without `python -O`
            for _, code in bytecode["nested"](compile(source, label, "exec", optimize=level))
            if (code.co_name, code.co_firstlineno) == (name, line)
        ]
    )
)
