"""The official AssemblyAI plugin, with no adapter and every retry at its default."""

import pytest
from aiohttp import web
from livekit.agents import Agent, utils
from livekit.plugins.faults import Faults, offline_session

from call_rig import OpenMicrophone
from plugins import stt_servers
from plugins.call import comes_true, given
from plugins.stt_call import STTS

pytestmark = [pytest.mark.real_time, pytest.mark.regression]


class Overloaded(stt_servers.AssemblyAI):
    async def serve(self, request):
        if self.strikes("503"):
            self.fault = None
            return web.Response(status=503)
        return await super().serve(request)


async def test_a_dropped_socket_and_one_503_do_not_leave_the_call_deaf():
    server, faults, heard = Overloaded("primary"), Faults(), []
    await server.start()
    async with utils.http_context.open():
        session = offline_session(
            faults, stt=STTS["assemblyai"][1](server.url), session_close_transcript_timeout=0.1
        )
        microphone = session.input.audio = OpenMicrophone(faults)
        session.on("user_input_transcribed", lambda event: heard.append(event.transcript))
        try:
            await session.start(Agent(instructions=""))
            microphone.words.append("hello")
            await given(lambda: faults.visits("llm.request"), "the first reply")

            server.fault = "503"
            server.disconnect()
            await given(lambda: server.hits["503"], "the 503")
            microphone.words.extend(["my", "balance"])
            assert await comes_true(lambda: faults.visits("llm.request") == 2, 8)
            assert (heard[-1], server.requests) == ("my balance, heard by primary", 3)
        finally:
            await session.aclose()
            await server.aclose()
