"""Checks how the application builds a provider, with no key and no connection."""

from __future__ import annotations

import inspect
import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .patches import Patches
from .problems import choices

_OFFICIAL = ("livekit.agents.inference.", "livekit.plugins.")
_KEYS = ("api_key", "api_secret")


class _Dialled(BaseException):
    """Not an `Exception`, which a client would catch in order to try again."""


def check_arguments(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Raise the `TypeError` that calling `function` would."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        known, text = signature.parameters, str(error)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in known.values())
        if not takes_any and (wrong := next((name for name in kwargs if name not in known), None)):
            advice = choices(wrong, [name for name in known if name != "self"])
            text = f"got an unexpected keyword argument {wrong!r}; {advice}"
        raise TypeError(f"{function.__qualname__}() {text}") from None


def run_offline(
    cls: type, function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[bool, Any]:
    """Run the constructor or factory of a hosted provider. Returns whether it ran, and its result.

    One that is LiveKit's and takes a key only notes its settings. Any other might load a model.
    """
    parameters = inspect.signature(function).parameters
    if not cls.__module__.startswith(_OFFICIAL) or "api_key" not in parameters:
        return False, None
    uses_vertex = kwargs.get("vertexai") or os.environ.get("GOOGLE_GENAI_USE_VERTEXAI")
    if uses_vertex and "vertexai" in parameters:
        return False, None  # it would search this machine for credentials
    keys = {name: "offline-" * 4 for name in _KEYS if name in parameters}
    thread = threading.current_thread()

    def refuse(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            raise _Dialled
        return original(*args, **kwargs)

    with Patches() as patches:
        patches.wrap(socket, "getaddrinfo", refuse)
        patches.wrap(socket.socket, "connect", refuse)
        try:
            return True, function(*args, **{**kwargs, **keys})
        except (Exception, _Dialled):  # it wants more than a key, which production may well have
            return False, None
