"""Providers that write down all that they are sent, each in the channel of its name."""

import asyncio

from livekit.agents import llm, stt, tts
from livekit.agents.voice import io
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import words_in
from livekit.plugins.faults.realtime import RealtimeSession

from differential.ledger import describe


def pipeline(call):
    return {"stt": STT(call.faults), "llm": LLM(call.faults), "tts": TTS(call.faults)}


def adapters(call):
    """With backups that nobody needs."""
    faults = call.faults
    return {
        "stt": stt.FallbackAdapter([STT(faults), STT(faults, name="stt2")]),
        "llm": llm.FallbackAdapter([LLM(faults), LLM(faults, name="llm2")]),
        "tts": tts.FallbackAdapter([TTS(faults), TTS(faults, name="tts2")]),
    }


def realtime(call):
    return {"stt": None, "llm": RealtimeModel(call.faults), "tts": TTS(call.faults)}


class Faults(fakes.Faults):
    """Also writes down each connection that a provider opens or closes."""

    def __init__(self, ledger):
        super().__init__()
        self.note = ledger.note

    def passes(self, point):
        self._note_connection(point)
        return super().passes(point)

    async def at(self, point):
        self._note_connection(point)
        await super().at(point)

    def _note_connection(self, point):
        provider, _, step = point.rpartition(".")
        if step in ("open", "connect", "disconnect", "detach", "interrupt"):
            self.note(provider, step)


def answer(faults, chat_ctx, tools):
    """Depends on the request alone, so a request that is repeated or dropped shifts no other."""
    last = chat_ctx.items[-1] if chat_ctx.items else None
    if last and last.type == "function_call_output":
        return [f"That was {last.name}, and here is your receipt."]
    if not last or last.type != "message" or last.role != "user":
        return ["How can I help you today?"]
    words = last.text_content.split()
    if asked := [word for word in words if word in llm.ToolContext(tools).function_tools]:
        faults.note("script", "the model calls", asked[-1])
        return [fakes.ToolCall(asked[-1])]
    return ["And so on. " * (25 if "story" in words else 2)]


def transcript(chat_ctx):
    return " | ".join(map(describe, chat_ctx.items))


def names(tools):
    return " ".join(sorted(llm.ToolContext(tools).function_tools))


class LLM(fakes.LLM):
    async def _answer(self, chat_ctx, tools):
        return answer(self._faults, chat_ctx, tools)

    def chat(self, *, chat_ctx, tools=None, **options):
        request = f"{transcript(chat_ctx)} | tools: {names(tools or [])}"
        self._faults.note(self.label, "request", request)
        return super().chat(chat_ctx=chat_ctx, tools=tools, **options)


class TTS(fakes.TTS):
    async def _speak(self, path, text, emitter):
        self._faults.note(self.label, path, text)
        await super()._speak(path, text, emitter)


class STT(fakes.STT):
    def stream(self, **options):
        stream = super().stream(**options)
        push_frame = stream.push_frame

        def push(frame):
            self._faults.note(self.label, "audio", words_in(frame))
            push_frame(frame)

        stream.push_frame = push
        return stream

    async def _recognize_impl(self, buffer, **options):
        event = await super()._recognize_impl(buffer, **options)
        self._faults.note(self.label, "recognize", event.alternatives[0].text)
        return event


class RealtimeModel(fakes.RealtimeModel):
    answered = ()

    def session(self, **_):
        self._faults.passes(f"{self.label}.open")
        return _RealtimeSession(self)

    async def _answer(self, chat_ctx, tools):
        self._faults.note(self.label, "request", f"{transcript(chat_ctx)} | tools: {names(tools)}")
        if chat_ctx.items and chat_ctx.items[-1].id in self.answered:
            return ["Anything else?"]
        self.answered = [item.id for item in chat_ctx.items]
        return answer(self._faults, chat_ctx, tools)


class _RealtimeSession(RealtimeSession):
    def _note(self, subject, detail=""):
        self._model._faults.note(self._model.label, subject, detail)

    async def update_chat_ctx(self, chat_ctx):
        self._note("context", transcript(chat_ctx))
        await super().update_chat_ctx(chat_ctx)

    def push_audio(self, frame):
        self._note("audio", words_in(frame))
        super().push_audio(frame)

    async def aclose(self):
        await super().aclose()
        self._note("disconnect")


class Speaker(fakes.AudioOutput):
    def __init__(self, faults, lag):
        super().__init__(faults)
        self._lag = lag
        if lag:
            faults.go_silent(f"{self.label}.playout")

    def _end(self, interrupted):
        before = self.played
        super()._end(interrupted)
        if self._lag:
            later = asyncio.get_running_loop().call_later
            later(self._lag, self._report, self.played - before, interrupted)

    def _report(self, heard, interrupted):
        self._faults.note("script", "playout is reported")
        self.on_playback_finished(playback_position=heard, interrupted=interrupted)

    def on_playback_finished(self, *, playback_position, **details):
        self._faults.note(self.label, "played", f"{playback_position:.3f} s")
        super().on_playback_finished(playback_position=playback_position, **details)


class Captions(io.TextOutput):
    def __init__(self, faults):
        super().__init__(label="captions", next_in_chain=None)
        self._faults, self._text = faults, ""

    async def capture_text(self, text):
        self._text += text

    def flush(self):
        if self._text:
            self._faults.note(self.label, "shown", self._text)
        self._text = ""
