"""Runs each measure named on standard input, from the module named on the command line."""

import importlib
import json
import logging
import sys

logging.disable()
module = importlib.import_module(sys.argv[1])
for line in sys.stdin:
    name, *arguments = line.split()
    print(json.dumps(getattr(module, name)(*arguments)), flush=True)
