"""Installs into an environment, with placeholders if upstream's own dependencies are not to be had.

Usage: install.py UV PYTHON ARGUMENT ..., where the arguments are those of `uv pip install`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

NEEDS_PLACEHOLDERS = "livekit-agents==1.9.0"
UNPUBLISHED = ("livekit-protocol", "livekit-local-inference")


def main(uv, python, *arguments):
    install = [uv, "pip", "install", "--quiet", "--python", python, *arguments]
    # Afresh, in case they hold the placeholders of an earlier run.
    install += [f"--reinstall-package={name}" for name in UNPUBLISHED]
    failed = subprocess.run(install).returncode
    if not failed or NEEDS_PLACEHOLDERS not in arguments:
        return failed

    print(f"Taking the newest {' and '.join(UNPUBLISHED)}, with placeholders.", file=sys.stderr)
    with tempfile.NamedTemporaryFile("w") as overrides:
        print(*UNPUBLISHED, sep="\n", file=overrides, flush=True)
        subprocess.run([*install, "--override", overrides.name], check=True)
    return subprocess.run([python, Path(__file__).with_name("placeholders.py")]).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
