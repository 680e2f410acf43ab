"""Runs the examples with the fixes off and on, and prints their output side by side."""

import itertools
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

EXAMPLES = {
    "hang_ups.py": "Hang-ups during a payment, a stuck tool and a stuck provider",
    "race.py": "A slow primary model (hedge delay 1 s)",
    "call_outcome.py": "A success that then fails",
    "metrics_order.py": "Metrics handlers added before start()",
    "tts_recovery.py": "A TTS provider that has recovered",
}
WIDTH = 44


def run(example: str, disable: str) -> list[str]:
    command = [sys.executable, str(Path(__file__).with_name(example))]
    env = os.environ | {"LIVEKIT_HARDENED_DISABLE": disable}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    if result.returncode:
        sys.exit(f"{example} failed:\n{result.stderr}")
    wrap = textwrap.TextWrapper(WIDTH - 2, subsequent_indent="  ").wrap
    return [row for line in result.stdout.splitlines() for row in wrap(line)]


def main() -> None:
    print(f"livekit-agents {version('livekit-agents')}\n\n  {'fixes off':{WIDTH}}fixes on")
    with ThreadPoolExecutor(3) as pool:
        runs = {name: [pool.submit(run, name, off) for off in ("all", "")] for name in EXAMPLES}
        for name, (off, on) in runs.items():
            print(f"\n{EXAMPLES[name]}: examples/{name}")
            for left, right in itertools.zip_longest(off.result(), on.result(), fillvalue=""):
                print(f"  {left:{WIDTH}}{right}")


if __name__ == "__main__":
    main()
