"""Only `confirm/` holds tests. With `--doctest-modules`, pytest would import every fix itself."""

from pathlib import Path

collect_ignore = [path.name for path in Path(__file__).parent.iterdir() if path.name != "confirm"]
