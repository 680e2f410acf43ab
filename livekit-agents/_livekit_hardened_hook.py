"""Applies the fixes when `livekit.rtc` or `livekit.agents` has finished importing.

Every Python process of the environment runs this file at start-up, so it imports only `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PACKAGES = ("livekit.rtc", "livekit.agents")


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)

        from livekit_hardened.registry import apply

        apply(module)


class _Finder:
    _delegating = False  # the import system calls finders under its global lock

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if self._delegating:
            return None
        if name == "livekit":
            install()  # a finder added since, such as pytest's, would answer ahead of us
        if name not in PACKAGES:
            return None

        from importlib.util import find_spec

        self._delegating = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._delegating = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


_finder = _Finder()


def install() -> None:
    """Put the finder first on `sys.meta_path`, once however often this runs."""
    sys.meta_path[:] = [_finder, *(finder for finder in sys.meta_path if finder is not _finder)]
