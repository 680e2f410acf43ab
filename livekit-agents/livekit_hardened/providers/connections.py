"""Makes a provider's next request dial anew: what silenced one socket may have hit them all."""

from __future__ import annotations

import asyncio
from typing import Any

from livekit.agents.utils import ConnectionPool

from .repeatable import fields


async def retire_connections(provider: Any) -> None:
    """Those in use go on serving whoever has them."""
    for pool in fields(provider, ["_pool", "_ws._pool"]):
        if isinstance(pool, ConnectionPool):
            for connection in list(pool._available):
                pool.remove(connection)
            if pool._connect_lock.locked():  # by a handshake, which may be what is stuck
                pool._connect_lock = asyncio.Lock()
    # ElevenLabs' plugin sends every request down one socket.
    if hasattr(provider, "_TTS__current_connection"):
        socket = provider._TTS__current_connection
        # It would close under a request that is still waiting for its text.
        if socket and socket._active_contexts.issuperset(socket._context_data):
            socket.mark_non_current()
        if provider._connection_lock.locked():
            provider._connection_lock = asyncio.Lock()
    # The clients of OpenAI, Anthropic and LiveKit Inference keep HTTP connections alive.
    for connections in fields(provider, ["_client._client._transport._pool.connections"]):
        for connection in connections:
            if connection.is_idle():
                await connection.aclose()
