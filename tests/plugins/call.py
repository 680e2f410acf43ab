"""A call on the official plugins, each as primary and backup, with a stdio MCP server."""

import asyncio
import contextlib
import json
import math
import sys
from pathlib import Path

import aiohttp
import openai.resources.chat  # noqa: F401  # loaded lazily, it would block the loop in a timed turn
import psutil
from livekit.agents import Agent, APIConnectOptions, function_tool, llm, mcp, stt, tts, utils
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins import cartesia, deepgram
from livekit.plugins import openai as openai_plugin
from livekit.plugins.faults import Faults
from livekit.plugins.faults.audio import AudioOutput

from call_rig import CallRig
from livekit_hardened import TeardownBudget, set_hedge_delay, set_teardown_budget
from plugins.servers import LEVELS, SAMPLE_RATE, Cartesia, Deepgram, OpenAI, amount_in
from support import ends_within, now

BUDGET = TeardownBudget(drain=2.0, close=2.0)
SLACK = 2.0  # for a busy machine; the total stays under aiohttp's 10 s wait for a close frame
BOUND = BUDGET.drain + BUDGET.close + 0.5 + SLACK
PATIENCE = 15.0
SHORT_TIMEOUT = 1.5  # for the one adapter whose timeout a test is about


async def comes_true(condition, seconds=PATIENCE):
    ends = now() + seconds
    while not condition() and now() < ends:
        await asyncio.sleep(0.01)
    return bool(condition())


async def given(condition, what):
    """Raises no AssertionError, so `--confirm` cannot take a missed step for the defect."""
    if not await comes_true(condition):
        raise RuntimeError(f"never happened: {what}")


async def struck(server):
    await given(lambda: server.hits[server.fault], f"the {server.name}'s fault {server.fault!r}")


def exchange(*, stt="primary", llm="primary"):
    """What one question about the balance leaves in the history."""
    return [
        f"user: balance please, heard by {stt}",
        "balance: 42 euros",
        f"assistant: The {llm} says 42 euros.",
    ]


class Speaker(AudioOutput):
    def __init__(self, faults):
        super().__init__(faults)
        self.forget()

    def forget(self):
        self.samples, self.first_frame_at = [], math.inf

    async def capture_frame(self, frame):
        self.first_frame_at = min(self.first_frame_at, now())
        await super().capture_frame(frame)
        self.samples.extend(frame.data)

    def voices(self):
        """Seconds of audio from each TTS server."""
        counts = {name: self.samples.count(level) for name, level in LEVELS.items()}
        return {name: count / SAMPLE_RATE for name, count in counts.items() if count}


class Pair:
    """Two servers, a plugin for each, and the adapter in front of them."""

    def __init__(self, server, backup=None):
        self.primary, self.backup = server("primary"), (backup or server)("backup")
        self.servers = self.primary, self.backup
        self.changes = []

    def connect(self, kind, plugin, adapter):
        self.adapt(kind, [plugin(server.url) for server in self.servers], adapter)

    def adapt(self, kind, plugins, adapter):
        self.plugins, self.adapter = plugins, adapter(plugins)

        @self.adapter.on(f"{kind}_availability_changed")
        def note(event):
            server = self.servers[self.plugins.index(getattr(event, kind))]
            self.changes.append(f"{server.name} {'up' if event.available else 'down'}")


class PluginCall(CallRig):
    """Leaves every retry and timeout at its default. `async with` calls the subclass's `set_up`."""

    def __init__(self, hedge_delay=None):
        self._hedge_delay, self._stack = hedge_delay, contextlib.AsyncExitStack()
        self.tool_runs, self.on_tool = 0, lambda: None

    async def __aenter__(self):
        await self._stack.enter_async_context(utils.http_context.open())
        await self.set_up()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def close_later(self, *resources):
        for resource in resources:
            self._stack.push_async_callback(resource.aclose)

    async def serve(self, *servers):
        for server in servers:
            await server.start()
            self.close_later(server)

    def use(self, pair):
        """Returns the pair's adapter."""
        if self._hedge_delay is not None:
            set_hedge_delay(pair.adapter, self._hedge_delay)
        self.close_later(*pair.plugins, pair.adapter)
        return pair.adapter

    async def answer(self, *, tool):
        @function_tool
        async def balance():
            """Look the balance up."""
            self.tool_runs += 1
            self.on_tool()
            return "42 euros"

        self.close_later(self.session)
        await self.session.start(Agent(instructions="Be brief.", tools=[balance] * tool))


class Call(CallRig):
    """`async with` starts the servers. `start()` answers the call, so faults can come first."""

    def __init__(self, folder, *, stt_timeout=30.0, llm_timeout=30.0, tts_timeout=30.0):
        self.stt, self.llm, self.tts = self._pairs = Pair(Deepgram), Pair(OpenAI), Pair(Cartesia)
        self._servers = [server for pair in self._pairs for server in pair.servers]
        self._timeouts = stt_timeout, llm_timeout, tts_timeout
        self._pid, self._mcp_requests = folder / "pid", folder / "requests"
        self.session = self._child = None

    async def __aenter__(self):
        self._test_tasks = asyncio.all_tasks()
        for server in self._servers:
            await server.start()
        self._http = aiohttp.ClientSession()
        stt_timeout, llm_timeout, _ = self._timeouts
        options = {"api_key": "dummy", "http_session": self._http, "sample_rate": SAMPLE_RATE}
        self.stt.connect(
            "stt",
            lambda url: deepgram.STT(base_url=f"{url}/v1/listen", **options),
            lambda all: stt.FallbackAdapter(all, attempt_timeout=stt_timeout, max_retry_per_stt=0),
        )
        self.llm.connect(
            "llm",
            lambda url: openai_plugin.LLM(base_url=f"{url}/v1", api_key="dummy"),
            lambda all: llm.FallbackAdapter(all, attempt_timeout=llm_timeout),
        )
        self.tts.connect(
            "tts",
            lambda url: cartesia.TTS(base_url=url, word_timestamps=False, **options),
            lambda all: tts.FallbackAdapter(all, max_retry_per_tts=0),
        )
        return self

    async def __aexit__(self, kind, *_):
        try:
            if kind is None:
                await self._close_providers()
        finally:
            if self._child and self._child.is_running():
                self._child.kill()
            for server in self._servers:
                await server.aclose()
            await self._http.close()

    async def start(self, *, last_transcript_wait=0.1):
        """May be called again after a hang-up, for a new session on the same providers."""
        program = Path(__file__).with_name("tapped_mcp_server.py")
        bank = mcp.MCPServerStdio(
            command=sys.executable,
            args=[str(path) for path in (program, self._pid, self._mcp_requests)],
            client_session_timeout_seconds=60,
        )
        self.build(
            Faults(),
            speaker=Speaker,
            stt=self.stt.adapter,
            llm=self.llm.adapter,
            tts=self.tts.adapter,
            tools=[mcp.MCPToolset(id="bank", mcp_server=bank)],
            turn_handling={"endpointing": {"min_delay": 0.1}},
            # The default of 2 s would use up `drain`, and make every close a forced one.
            session_close_transcript_timeout=last_transcript_wait,
            conn_options=SessionConnectOptions(
                tts_conn_options=APIConnectOptions(timeout=self._timeouts[2])
            ),
        )
        set_teardown_budget(self.session, BUDGET)
        await self.session.start(Agent(instructions="You are a bank teller."))
        self._child = psutil.Process(int(self._pid.read_text()))

    async def ask(self, seconds=PATIENCE):
        """Ask for the balance, and return the voices that answered."""
        replies = len(self.replies)
        self.speaker.forget()
        self.microphone.say("balance please")
        assert await comes_true(
            lambda: len(self.replies) > replies and self.session.agent_state == "listening", seconds
        ), f"no reply: {self.transcript()}"
        return self.speaker.voices()

    def transcript(self):
        lines = []
        for item in self.session.history.items:
            if item.type == "message":
                lines.append(f"{item.role}: {item.text_content.strip()}")
            elif item.type == "function_call_output":
                lines.append(f"{item.name}: {amount_in(item.output)}")
        return lines

    def mcp_calls(self):
        """The tool calls that have reached the child process."""
        requests = map(json.loads, self._mcp_requests.read_text().split("\n")[:-1])
        return [r["params"]["name"] for r in requests if r.get("method") == "tools/call"]

    async def hang_up(self):
        """Close the session within the bound, and check that nothing of it is left."""
        await ends_within(BOUND, self.session.aclose())
        assert len(self.closes) == 1
        # Cartesia's sockets, and the tasks that close them, belong to the plugin's pool.
        servers = [*self.stt.servers, *self.llm.servers]

        def left():
            streams = [f"{type(s).__name__} {s.name}" for s in servers if s.streams]
            tasks = [t for t in self._client_tasks() if not runs(t, "ConnectionPool.")]
            return streams + tasks + [self._child] * self._child.is_running()

        await comes_true(lambda: not left(), SLACK)  # a server needs a moment to see a socket close
        assert left() == []

    async def _close_providers(self):
        for pair in self._pairs:
            for provider in (pair.adapter, *pair.plugins):
                await ends_within(PATIENCE, provider.aclose())
        # Before the HTTP session closes, since that would hide a WebSocket that nobody owns.
        assert await comes_true(lambda: not any(s.streams for s in self._servers), SLACK)
        await self._http.close()
        assert await comes_true(lambda: not any(s.connections for s in self._servers), SLACK)
        assert self._client_tasks() == []

    def _client_tasks(self):
        """The servers share the loop, and all their tasks are aiohttp's request handlers."""
        return [t for t in asyncio.all_tasks() - self._test_tasks if not runs(t, "RequestHandler.")]


def runs(task, prefix):
    # aiohttp makes tasks of coroutine-like objects, which have no name.
    return getattr(task.get_coro(), "__qualname__", "").startswith(prefix)
