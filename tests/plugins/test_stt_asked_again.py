"""A session's only STT goes deaf: `inference.STT` and Deepgram's, with nothing set."""

import asyncio
from types import SimpleNamespace

import pytest
from livekit.agents import inference, utils
from livekit.plugins import deepgram, openai
from livekit.plugins.faults import Faults

from call_rig import OpenMicrophone
from livekit_hardened.providers.transcription.habits import turn_limit
from plugins import stt_servers
from plugins.call import comes_true
from plugins.inference_call import Microphone
from plugins.inference_servers import CREDENTIALS, InferenceSTT
from plugins.stt_call import RATE, SttCall

pytestmark = pytest.mark.real_time
QUESTION = "my balance please"


class LoneCall(SttCall):
    """Each plugin keeps its own address, as a repeatable one must. Its sockets go to a stand-in."""

    def __init__(self, plugin):
        super().__init__("deepgram")
        self._is_inference = plugin == "inference"
        self.primary = (InferenceSTT if self._is_inference else stt_servers.Deepgram)("primary")
        self.languages = []

    async def set_up(self):
        await self.serve(self.primary)

    async def __aexit__(self, *_):
        self.primary.disconnect()
        await super().__aexit__()

    async def _dial(self, url, **options):
        address = f"{self.primary.url}{self.primary.path}"
        socket = await utils.http_context.http_session().ws_connect(address, **options)
        send = socket.send_str

        async def send_str(text):
            if "session.create" in text:
                self.languages.append("de" if '"language": "de"' in text else "en")
            await send(text)

        if self._is_inference:
            socket.send_str = send_str
        else:
            self.languages.append("de" if "language=de" in url else "en")
        return socket

    async def start(self):
        line = SimpleNamespace(ws_connect=self._dial, closed=False)
        if self._is_inference:
            ears = inference.STT("deepgram/nova-3", http_session=line, **CREDENTIALS)
        else:
            ears = deepgram.STT(http_session=line, **RATE)
        microphone = Microphone if self._is_inference else OpenMicrophone
        self.build(Faults(), microphone=microphone, stt=ears, session_close_transcript_timeout=0.1)
        await self.answer(tool=False)


@pytest.mark.regression
@pytest.mark.parametrize(
    ("plugin", "fault"), [("inference", "frozen"), ("inference", "silent"), ("deepgram", "frozen")]
)
async def test_it_is_asked_again_and_then_reconnects_with_its_options(plugin, fault):
    async with LoneCall(plugin) as call:
        await call.start()
        await call.ask(QUESTION)
        [stream] = call.session.stt._streams
        stream.update_options(language="de")
        await asyncio.sleep(0.5)  # Deepgram's reconnects for it
        call.languages.clear()
        call.primary.fault, call.primary.strikes_left = fault, 1
        await call.ask(QUESTION, patience=8)
        assert call.primary.hits[fault] == 1
        assert await comes_true(lambda: len(call.languages) == 2, 8)
        await call.ask(QUESTION, patience=8)
        assert call.heard == [f"{QUESTION}, heard by primary"] * 3
        assert (call.languages, call.errors) == (["de", "de"], [])


@pytest.mark.parametrize("plugin", ["inference", "deepgram"])
async def test_a_healthy_one_keeps_its_only_connection(plugin):
    async with LoneCall(plugin) as call:
        await call.start()
        await call.ask(QUESTION)
        await asyncio.sleep(2.5)
        assert (len(call.heard), call.languages, call.errors) == (1, ["en"], [])


@pytest.mark.parametrize(
    ("detection", "limit"), [({"type": "semantic_vad"}, 6), ({"silence_duration_ms": 2500}, 2.5)]
)
def test_the_pause_that_openai_waits_through_is_read_from_its_options(detection, limit):
    plugin = openai.STT(api_key="dummy", use_realtime=True, turn_detection=detection)
    assert turn_limit(plugin, ends_turns=False) == limit
