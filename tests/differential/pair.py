"""Holds the same call in two processes: one with the fixes off, and one at default settings."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from differential.ledger import Entry


class Pair(contextlib.ExitStack):
    def __enter__(self):
        self._stderr = self.enter_context(tempfile.TemporaryFile("w+"))
        self._processes = [self._start(LIVEKIT_HARDENED_DISABLE="all"), self._start()]
        return self

    def hold(self, plan):
        """Returns stock's entries, and ours."""
        for process in self._processes:
            print(json.dumps(dataclasses.asdict(plan)), file=process.stdin, flush=True)
        return [self._read(process, plan) for process in self._processes]

    def _start(self, **settings):
        env = {name: value for name, value in os.environ.items() if not name.startswith("LIVEKIT_")}
        process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-m", "differential.runner"],
            cwd=Path(__file__).parent.parent,
            env=env | settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _read(self, process, plan):
        if not (line := process.stdout.readline()):
            self._stderr.seek(0)
            raise RuntimeError(f"could not hold {plan}:\n{self._stderr.read()[-4000:]}")
        return [Entry(*entry) for entry in json.loads(line)]
