"""Providers that follow a plan's outages.

They are the faults plugin's own classes, which are known to be repeatable, as a subclass is not.
"""

import asyncio
import math
import weakref

from livekit import rtc
from livekit.agents import APIConnectionError, APIError, APIStatusError, APITimeoutError, stt, utils
from livekit.agents.types import TimedString
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import FRAME_SECONDS, words_in
from livekit.plugins.faults.stt import STTStream

from failover.outages.line import WORD_FRAMES, is_sound
from failover.outages.plan import IN_MID_OUTPUT, TIMEOUTS
from support import now

Type = stt.SpeechEventType


class Server:
    """The far end of one provider."""

    def __init__(self, provider, record):
        self.provider, self.record = provider, record
        self._words_given = weakref.WeakKeyDictionary()

    @property
    def outage(self):
        return next(iter(self.provider.outages_between(now(), now())), None)

    async def accept(self):
        self.record.note(self.provider.name, "is asked")
        self._words_given[asyncio.current_task()] = 0
        if (outage := self.outage) and outage.fault not in IN_MID_OUTPUT:
            await self.suffer(outage)
        await asyncio.sleep(self.provider.latency)

    async def give_word(self):
        given = self._words_given[asyncio.current_task()] + 1
        self._words_given[asyncio.current_task()] = given
        if (outage := self.outage) and (outage.fault not in IN_MID_OUTPUT or given >= outage.after):
            self.record.broken_outputs.append((self.provider.kind, now()))
            await self.suffer(outage)
        await asyncio.sleep(0.03)

    async def recognize(self):
        try:
            await self.accept()
            if outage := self.outage:
                await self.suffer(outage)
        except APIError:
            self.record.failed_recognitions.append(now())
            raise

    async def suffer(self, outage):
        self.record.note(self.provider.name, outage.fault)
        self.record.faults_met.add((self.provider.kind, outage.fault))
        if outage.fault in ("refuses", "dies"):
            await asyncio.sleep(0.05)
            raise APIConnectionError("the connection was lost")
        if outage.fault == "rejects":
            await asyncio.sleep(0.05)
            raise APIStatusError("out of credit", status_code=402, retryable=False)
        if outage.fault == "times_out":
            await asyncio.sleep(TIMEOUTS[self.provider.kind])
            raise APITimeoutError
        if not outage.resumes or outage.end == math.inf:
            await asyncio.Future()
        await asyncio.sleep(outage.end - now())


def make_llm(faults, server, answer):
    name = server.provider.name
    provider = fakes.LLM(faults, name=name)
    provider._answer = answer
    faults.call(f"{name}.request", server.accept)
    faults.call(f"{name}.chunk", server.give_word)
    return provider


def make_tts(faults, server, sound):
    name = server.provider.name
    provider = fakes.TTS(faults, name=name, streaming=server.provider.streaming)
    provider._sound = sound
    faults.call(f"{name}.stream", server.accept)
    faults.call(f"{name}.synthesize", server.accept)
    faults.call(f"{name}.frame", server.give_word)
    return provider


def make_stt(faults, server):
    traits = server.provider
    provider = fakes.STT(faults, name=traits.name, streaming=traits.streaming)
    if traits.streaming:
        provider.capabilities.interim_results = traits.interims
        provider.stream = lambda *, conn_options, **_: _Socket(provider, conn_options, server)
    faults.call(f"{traits.name}.recognize", server.recognize)
    return provider


class _Socket(STTStream):
    """Like a real plugin, it takes audio off its queue whatever the server does with it."""

    def __init__(self, provider, conn_options, server):
        super().__init__(provider, conn_options)
        self._server, self._traits = server, server.provider

    async def _run(self):
        await self._server.accept()
        sent, results = utils.aio.Chan(), utils.aio.Chan()
        jobs = self._send(sent), self._transcribe(sent, results), self._receive(results)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            await utils.aio.cancel_and_wait(*tasks)

    async def _send(self, sent):
        async for item in self._input_ch:
            sent.send_nowait(item)
        sent.close()

    async def _transcribe(self, sent, results):
        words, words_in_outage, position, quiet = [], 0, 0.0, 0.0

        def report(kind):
            results.send_nowait((now() + self._traits.latency, self._event(kind, words)))
            if kind == Type.FINAL_TRANSCRIPT:
                words.clear()

        async for item in sent:
            outage, is_audio = self._server.outage, isinstance(item, rtc.AudioFrame)
            if outage and (outage.fault not in IN_MID_OUTPUT or words_in_outage >= outage.after):
                if words and outage.fault in IN_MID_OUTPUT and outage.after % 2:
                    if not self._traits.timestamps:
                        self._server.record.broken_off_after.append(words[-1][0])
                    report(Type.FINAL_TRANSCRIPT)  # of the utterance so far
                    await asyncio.sleep(self._traits.latency + 0.01)
                await self._server.suffer(outage)
            if is_audio and is_sound(item) and (word := words_in(item)):
                words.append((word, position + self.start_time_offset))
                words_in_outage += outage is not None
                if self._traits.interims:
                    report(Type.INTERIM_TRANSCRIPT)
            if is_audio:
                position += item.duration
                quiet = 0.0 if is_sound(item) else quiet + item.duration
            if words and (not is_audio or quiet > 0.25):
                report(Type.FINAL_TRANSCRIPT)
        results.close()

    async def _receive(self, results):
        async for due, event in results:
            await asyncio.sleep(due - now())
            self._event_ch.send_nowait(event)

    def _event(self, kind, words):
        data = stt.SpeechData(language="en", text=" ".join(word for word, _ in words), confidence=1)
        if self._traits.timestamps:
            length = WORD_FRAMES * FRAME_SECONDS
            data.words = [TimedString(word, at, at + length) for word, at in words]
            data.start_time, data.end_time = data.words[0].start_time, data.words[-1].end_time
        return stt.SpeechEvent(kind, alternatives=[data])
