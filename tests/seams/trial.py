"""Tries edits on a copy of upstream. Usage: trial.py FOLDER, with a trial as JSON on each line.

Each runs in a fork that has imported everything but livekit.agents, which saves most of the time.
"""

import contextlib
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

folder = Path(sys.argv[1])
sys.path[:0] = [str(folder), str(Path(__file__).parent.parent)]
sys.dont_write_bytecode = True
COPIED = ("livekit.agents", "livekit.rtc", "livekit.plugins", "livekit_hardened")
OF_THE_TESTS = tuple(path.stem for path in Path(sys.path[1]).iterdir())


def import_the_rest():
    program = "import sys, seams.behaviour; print(*sys.modules)"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path[:2])}
    for name in subprocess.check_output([sys.executable, "-c", program], env=env).decode().split():
        if not name.startswith((*COPIED, *OF_THE_TESTS)):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


@contextlib.contextmanager
def edited(files):
    paths = {folder / "livekit" / name: text for name, text in files.items()}
    for path, text in paths.items():
        if path.exists():  # renamed, so that its bytecode is valid again afterwards
            path.rename(path.with_suffix(".kept"))
        path.write_text(text)
    yield
    for path in paths:
        path.unlink()
        with contextlib.suppress(FileNotFoundError):
            path.with_suffix(".kept").rename(path)


def observe(fixes, disable="", reverse=False):
    own_errors = []
    handler = logging.Handler()
    handler.emit = lambda record: own_errors.append(record.getMessage())
    handler.addFilter(lambda record: record.getMessage().startswith("internal error"))
    logging.getLogger().addHandler(handler)

    import livekit_hardened

    os.environ["LIVEKIT_HARDENED_DISABLE"] = disable
    if reverse:
        livekit_hardened.registry._FIXES = livekit_hardened.registry._FIXES[::-1]
    from seams import behaviour

    states = livekit_hardened.status()
    assert sys.modules["livekit.agents"].__file__.startswith(str(folder))
    active = [fix.name for fix in states if fix.state == "active" and fix.name in fixes]
    return {
        "down": {
            fix.name: fix.reason for fix in states if fix.needed and fix.state == "unavailable"
        },
        "results": {name: behaviour.result_of(name) for name in active},
        "own errors": own_errors,
    }


import_the_rest()
for line in sys.stdin:
    files, fixes, set_up = json.loads(line)
    with edited(files):
        if (child := os.fork()) == 0:
            signal.alarm(120)
            try:
                print(json.dumps(observe(fixes, **set_up)), flush=True)
            except BaseException as error:
                print(json.dumps({"crash": repr(error)}), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"crash": f"wait status {status}"}), flush=True)
