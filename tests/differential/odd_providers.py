"""Healthy providers that look ill: they think for long, do work of their own, or keep quiet."""

import asyncio
import contextlib
import functools
import os

from livekit import rtc
from livekit.agents import APIError, llm, stt, tts, utils
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone, words_in
from livekit.plugins.faults.stt import STTStream

from differential import providers
from failover.outages import line

SETTLED = 35  # by then, the outage that leaves a backup marked down is long over
LONG_SENTENCE = "Then " + "on and " * 11 + "on."
Type = stt.SpeechEventType


def adapters(call):
    extra, faults = call.plan.extra, call.faults
    os.environ["LIVEKIT_HARDENED_HEDGE_DELAY"] = str(extra.get("delay", ""))
    call.microphone = Microphone(faults)
    options = {
        "vad": line.VAD(faults),
        "stt": stt.FallbackAdapter(_ears(call), vad=line.VAD(faults, name="stt_vad")),
        "llm": _model(call, "llm"),
        "tts": _voices(call)[0],
        "turn_handling": {
            "turn_detection": "stt" if extra.get("decides_turns") else "vad",
            "interruption": {"mode": "vad", "resume_false_interruption": False},
            "preemptive_generation": {"enabled": call.plan.preemptive},
        },
    }
    if not extra.get("alone"):
        options["llm"] = llm.FallbackAdapter([options["llm"], _model(call, "llm2")])
        options["tts"] = tts.FallbackAdapter(_voices(call))
    for kind in ("stt", "llm", "tts"):

        @options[kind].on(f"{kind}_availability_changed")
        def note(change, kind=kind):
            call.ledger.note("availability", kind, str(change.available))

    if kind := extra.get("down"):
        call.spawn(_leave_the_backup_down(faults, kind, options[kind]))
    return options


async def _leave_the_backup_down(faults, kind, adapter):
    """Both providers fail a request. Only the primary has recovered by the next."""
    paths, ask = {
        "stt": (["recognize"], lambda: adapter.recognize(fakes.speech("test"))),
        "llm": (["request"], lambda: adapter.chat(chat_ctx=llm.ChatContext()).collect()),
        "tts": (["stream", "synthesize"], lambda: adapter.synthesize("test").collect()),
    }[kind]
    await asyncio.sleep(1)
    for name in (kind, f"{kind}2"):
        for path in paths:
            faults.fail(f"{name}.{path}")
    for _ in range(2):
        with contextlib.suppress(APIError):
            await ask()
        for path in paths:
            faults.recover(f"{kind}.{path}")
        await asyncio.sleep(6)


class Microphone(line.Microphone):
    """Says "cough" as a wordless sound, and "..." as a pause of 2.2 s."""

    def say(self, words):
        if words.startswith("cough"):
            words = "cough"
        for word in words.split():
            sounds = {"cough": [tone()] * 3, "...": [tone(level=0)] * 22}
            self._queued += sounds.get(word, [fakes.speech(word), tone()])
        self._queued += [tone(level=0)] * 6


def _ears(call):
    faults = call.faults
    backup = Whisper(faults) if call.plan.extra.get("whisper") else Ear(call, "stt2", 0.2, 0.3)
    longest_pause = 2.5 if call.plan.extra.get("decides_turns") else 0.3
    return [Ear(call, "stt", call.plan.extra.get("stt_latency", 0), longest_pause), backup]


class Whisper(providers.STT):
    """Makes up words for a sound that has none."""

    def __init__(self, faults):
        super().__init__(faults, name="stt2", streaming=False)

    async def _recognize_impl(self, buffer, **options):
        event = await super()._recognize_impl(buffer, **options)
        event.alternatives[0].text = event.alternatives[0].text or "Thank you."
        return event


class Ear(fakes.STT):
    def __init__(self, call, name, latency, longest_pause):
        super().__init__(call.faults, name=name)
        self.note = functools.partial(call.ledger.note, name)
        self.latency, self.longest_pause = latency, longest_pause
        self.ignores_coughs = call.plan.extra.get("ignores_coughs")

    def stream(self, *, conn_options, **_):
        self.note("open")
        return EarStream(self, conn_options)


class EarStream(STTStream):
    async def _run(self):
        results = utils.aio.Chan()
        answering = asyncio.create_task(self._answer(results))
        try:
            await self._listen(results)
            results.close()
            await answering
        finally:
            await utils.aio.cancel_and_wait(answering)

    async def _listen(self, results):
        ear, words, quiet = self._stt, None, 0.0
        async for frame in self._input_ch:
            if not isinstance(frame, rtc.AudioFrame):
                continue
            ear.note("audio", words_in(frame))
            if line.is_sound(frame):
                if words is None:
                    self._event_ch.send_nowait(stt.SpeechEvent(Type.START_OF_SPEECH))
                words, quiet = (words or []) + words_in(frame).split(), 0.0
            elif words is not None and (quiet := quiet + frame.duration) >= ear.longest_pause:
                results.send_nowait((asyncio.get_running_loop().time() + ear.latency, words))
                words = None

    async def _answer(self, results):
        async for due, words in results:
            await asyncio.sleep(due - asyncio.get_running_loop().time())
            if words or not self._stt.ignores_coughs:
                data = stt.SpeechData(language="en", text=" ".join(words), confidence=1)
                self._event_ch.send_nowait(stt.SpeechEvent(Type.FINAL_TRANSCRIPT, "", [data]))
            self._event_ch.send_nowait(stt.SpeechEvent(Type.END_OF_SPEECH))


def _model(call, name):
    seconds = call.plan.extra.get("llm_latency", 0) if name == "llm" else 0.3
    if name in call.plan.extra.get("graphs", ()):
        return Graph(call, name, seconds)

    async def answer(chat_ctx, tools):
        call.ledger.note(name, "request", providers.transcript(chat_ctx))
        if (short_answer := _without_a_caller(chat_ctx)) is not None:
            return [short_answer]
        await asyncio.sleep(seconds)
        if "book" in getattr(chat_ctx.items[-1], "text_content", ""):
            return [fakes.ToolCall("book")]
        return [f"Right you are, I see it. {LONG_SENTENCE}"]

    # The plugin's own class is known to be repeatable, as a subclass is not.
    model = fakes.LLM(call.faults, name=name)
    model._answer = answer
    return model


def _without_a_caller(chat_ctx):
    """A test request is answered at once, and the agent's greeting is empty."""
    if not any(getattr(item, "role", "") == "user" for item in chat_ctx.items):
        return "" if chat_ctx.items else "Ready."
    return None


class Graph(llm.LLM):
    """Takes a payment inside each request, as an agent framework behind an LLM's interface does."""

    def __init__(self, call, name, seconds):
        super().__init__()
        self.call, self.name, self.seconds, self.payments = call, name, seconds, 0

    def chat(self, *, chat_ctx, tools=None, conn_options, **_):
        self.call.ledger.note(self.name, "request", providers.transcript(chat_ctx))
        self.call.ledger.note(self.name, "options", str(conn_options))
        return GraphStream(self, chat_ctx=chat_ctx, tools=tools or [], conn_options=conn_options)


class GraphStream(llm.LLMStream):
    async def _run(self):
        graph = self._llm
        await graph.call.faults.at(f"{graph.name}.request")
        if (short_answer := _without_a_caller(self.chat_ctx)) is not None:
            return self._say(short_answer)
        if graph.call.plan.extra.get("preamble"):
            self._say("One moment, if you please. ")
        graph.payments += 1
        graph.call.effect(payment := f"payment {graph.payments} by {graph.name}", "begins")
        await asyncio.sleep(graph.seconds)
        graph.call.effect(payment, "ends")
        self._say(f"That was {payment}. {LONG_SENTENCE}")

    def _say(self, text):
        delta = llm.ChoiceDelta(role="assistant", content=text)
        self._event_ch.send_nowait(llm.ChatChunk(id="graph", delta=delta))


def _voices(call):
    extra, faults = call.plan.extra, call.faults
    primary = Voice(faults, name="tts", streaming=not extra.get("local_tts"))
    if not extra.get("local_tts") and extra.get("tts_latency", 0) < 1.9:
        hosted = fakes.TTS(faults, name="tts")  # repeatable, and never unusually silent
        hosted._speak, primary.latency = primary._speak, extra.get("tts_latency", 0)
        return [hosted, Voice(faults, name="tts2")]
    primary.latency, primary.per_word = (
        extra.get("tts_latency", 0),
        extra.get("seconds_per_word", 0),
    )
    if primary.per_word and extra.get("raced") != "tts":
        return [primary]  # its long sentences are late, so a backup would be asked
    return [primary, Voice(faults, name="tts2")]


class Voice(fakes.TTS):
    latency = per_word = 0

    async def _speak(self, path, text, emitter):
        self._faults.note(self.label, path, text)
        if text != "test":
            await asyncio.sleep(self.latency + self.per_word * len(text.split()))
        await super()._speak(path, text, emitter)
