"""Refuses connections that would leave this machine."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Callable
from typing import Any

from .patches import Patches
from .problems import Problem


def is_local(host: str | bytes | None) -> bool:
    name = host.decode() if isinstance(host, bytes) else host
    if not name or name.lower() == "localhost":
        return True
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def refuse_others(patches: Patches, report: Callable[[Problem], None]) -> None:
    def check(host: str | bytes | None) -> None:
        if not is_local(host):
            name = host.decode() if isinstance(host, bytes) else host
            text = f"the call tried to reach {name}: replace that client, or pass network=True"
            report(Problem("script", text))
            raise ConnectionRefusedError(text)

    def resolve(original: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
        check(host)
        return original(host, *args, **kwargs)

    def connect(original: Callable[..., Any], sock: socket.socket, address: Any) -> Any:
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            check(address[0])
        return original(sock, address)

    patches.wrap(socket, "getaddrinfo", resolve)
    patches.wrap(socket.socket, "connect", connect)
    patches.wrap(socket.socket, "connect_ex", connect)
