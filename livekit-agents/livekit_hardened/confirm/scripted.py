"""Providers whose events a test sends itself."""

from livekit.agents import LanguageCode, stt
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from livekit_hardened.confirm.support import settle


class ScriptedSTT(fakes.STT):
    def stream(self, **options):
        self.newest = super().stream(**options)
        return self.newest

    def send(self, kind, text=None, **timings):
        """`kind` is a `SpeechEventType`'s value."""
        words = [] if text is None else [stt.SpeechData(LanguageCode("en"), text, **timings)]
        event = stt.SpeechEvent(stt.SpeechEventType(kind), alternatives=words)
        self.newest._event_ch.send_nowait(event)


def make_sound(session, level=1000):
    """The VAD hears speech, in which the fake STT finds no words, until the `level` is 0."""
    session.input.audio._frames.put_nowait(tone(level=level))


async def speak_unheard(session, seconds=0.5):
    make_sound(session)
    await settle(seconds)
    make_sound(session, 0)
    await settle(0.01)
