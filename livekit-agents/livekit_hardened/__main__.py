"""The status command: which fixes apply in this environment, and why."""

import argparse
import dataclasses
import json
import sys

from .registry import status
from .runtime.settings import HardeningError


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m livekit_hardened",
        description="Show the state of each fix. Exits 1 if a needed fix is unavailable.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()

    try:
        fixes = status()
    except (HardeningError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    from livekit.agents import __version__ as agents
    from livekit.rtc.version import __version__ as rtc

    if args.json:
        rows = [dataclasses.asdict(fix) for fix in fixes]
        print(json.dumps({"livekit-agents": agents, "livekit": rtc, "fixes": rows}, indent=2))
    else:
        print(f"livekit-agents {agents}, livekit {rtc}")
        width = max(len(fix.name) for fix in fixes)
        for fix in fixes:
            print(f"{fix.name:{width}}  {fix.state:16}  {fix.reason}")
    return int(any(fix.needed and fix.state == "unavailable" for fix in fixes))


if __name__ == "__main__":
    sys.exit(main())
