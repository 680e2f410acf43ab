"""What `make record` found in each tested release. See docs/maintaining.md."""

from __future__ import annotations

import contextlib
import functools
import json
import pkgutil
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .releases import parse_release

RECORD: dict[str, Any] = json.loads(pkgutil.get_data(__package__, "record.json") or "")


def fingerprint(folder: Path, files: Iterable[str]) -> int:
    crc = 0
    for file in files:
        with contextlib.suppress(OSError):  # another release's, or there is no source
            crc = zlib.crc32((folder / file).read_bytes(), crc)
    return crc


@functools.cache
def is_recorded(package: str) -> bool:
    """Whether the files that the fixes rely on are, byte for byte, those of a tested release."""
    entry, folder = RECORD["packages"][package], Path(sys.modules[package].__path__[0])
    return fingerprint(folder, entry["files"]) in entry["fingerprints"]


def facts_for(fix: str, release: str | None) -> list[str]:
    """Those that hold in the nearest tested release, or with None in every one."""
    oldest, *_, newest = map(parse_release, RECORD["releases"])
    nearest = [min(max(parse_release(release), oldest), newest)] if release else [oldest, newest]
    return [
        fact
        for module in RECORD["fixes"].get(fix, ())
        for fact, (first, last) in RECORD["facts"][module].items()
        if all(parse_release(first) <= each <= parse_release(last) for each in nearest)
    ]
