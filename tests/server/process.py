"""One livekit-server process, in development mode."""

import asyncio
import itertools
import json
import shutil

import psutil

from worker.cloud import until

KEY, SECRET = "devkey", "secret"  # those of --dev
INTERFACE, ADDRESS = "isolated", "10.9.0.1"  # as ./isolated sets them up
_ports = itertools.count(7880)  # all are free in a new namespace


class ServerProcess:
    def __init__(self, folder, webhook):
        self._log, self._process, self._port = folder / "server.log", None, next(_ports)
        self.url = f"ws://127.0.0.1:{self._port}"
        self._config = {
            "port": self._port,
            "bind_addresses": ["127.0.0.1"],
            "rtc": {
                "node_ip": ADDRESS,
                "use_external_ip": False,
                "udp_port": self._port,
                "tcp_port": 0,
                # With none, it would give its clients public ones. Nothing listens here.
                "stun_servers": ["127.0.0.1:9"],
            },
            "turn": {"enabled": False},
            "webhook": {"api_key": KEY, "urls": [webhook]},
            "logging": {"level": "info"},
        }

    async def start(self):
        with self._log.open("a") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(shutil.which("livekit-server"), "--dev"),
                env={"LIVEKIT_CONFIG": json.dumps(self._config)},  # and no developer's REDIS_HOST
                stdout=log,
                stderr=log,
            )
        await until(lambda: self._process.returncode is not None or self._is_listening(), 60)
        if not self._is_listening():
            raise RuntimeError(f"livekit-server did not start:\n{self._log.read_text()}")

    async def kill(self):
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.wait()

    def _is_listening(self):
        sockets = psutil.net_connections("tcp")
        return any(s.laddr.port == self._port and s.status == "LISTEN" for s in sockets)
