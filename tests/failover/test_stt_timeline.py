"""What a failed-over STT stream keeps of upstream's own bookkeeping."""

import time

import pytest
from livekit.agents import APIConnectionError, APIConnectOptions, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone, words_in
from livekit.plugins.faults.stt import STTStream

from support import before, ends_within, now, settle


class TimedStream(STTStream):
    """Stamps each utterance as plugins do: its place in this connection, plus the offset."""

    @property
    def manual_flush(self):
        return self._stt.label == "backup"

    async def _run(self):
        await self._handle.at("connect")
        position = 0.0
        async for frame in self._input_ch:
            if words := words_in(frame):
                start = position + self.start_time_offset
                data = stt.SpeechData(language="en", text=words, start_time=start)
                final = stt.SpeechEventType.FINAL_TRANSCRIPT
                self._event_ch.send_nowait(stt.SpeechEvent(final, alternatives=[data]))
            position += frame.duration


class TimedSTT(fakes.STT):
    @property
    def model(self):
        return self.label

    def stream(self, *, conn_options, **_):
        return TimedStream(self, conn_options)


@pytest.fixture
def adapter(faults, monkeypatch):
    """Its primary dies after 2 s, having read nothing."""

    async def die():
        await settle(2)
        raise APIConnectionError

    real = time.time
    monkeypatch.setattr(time, "time", lambda: 1e6 + now() if running() else real())
    faults.call("primary.connect", die)
    providers = [TimedSTT(faults, name=name) for name in ("primary", "backup")]
    return stt.FallbackAdapter(providers, max_retry_per_stt=0)


def running():
    try:
        now()
    except RuntimeError:
        return False
    return True


async def call_in(stream, frames, words_at):
    for index in range(frames):
        await settle(0.1)
        stream.push_frame(fakes.speech(str(index)) if index in words_at else tone(level=0))


@pytest.mark.regression
@pytest.mark.parametrize("offset", [None, 30])
async def test_replayed_and_later_words_have_their_true_times(adapter, offset):
    async with adapter.stream() as stream:
        if offset:
            stream.start_time_offset = offset
        await call_in(stream, 40, words_at=(5, 30))
        heard = [(await ends_within(1, anext(stream))).alternatives[0] for _ in range(2)]
    assert [data.start_time - (offset or 0) for data in heard] == pytest.approx([0.5, 3], abs=0.15)


@pytest.mark.skipif(before("1.9.0"), reason="streams have no manual_flush yet")
async def test_manual_flush_follows_the_provider(adapter):
    async with adapter.stream() as stream:
        await settle(1)
        assert not stream.manual_flush
        await settle(2)
        assert stream.manual_flush


@pytest.mark.skipif(before("1.6.10"), reason="adapters have no metrics_metadata yet")
async def test_metrics_name_the_provider_that_served(adapter):
    async with adapter.stream() as stream:
        await call_in(stream, 40, words_at=(30,))
        await anext(stream)
    assert adapter.metrics_metadata["model_name"] == "backup"


@pytest.mark.skipif(before("1.8.10"), reason="streams do not report progress yet")
async def test_progress_gives_the_outer_stream_its_retries_back(faults):
    provider = fakes.STT(faults)
    adapter = stt.FallbackAdapter([provider], max_retry_per_stt=0)
    async with adapter.stream(conn_options=APIConnectOptions(max_retry=1)) as stream:
        for outage in range(4):
            faults.fail("stt.frame", times=1)
            stream.push_frame(tone(level=0))
            await settle(5)
            stream.push_frame(fakes.speech(str(outage)))
            assert (await anext(stream)).alternatives[0].text == str(outage)
