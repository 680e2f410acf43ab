"""What is special about an STT that does not stream, and so sits in a `StreamAdapter`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from livekit.agents.stt import STT, FallbackAdapter, SpeechEvent, SpeechEventType, StreamAdapter
from livekit.agents.stt.stream_adapter import StreamAdapterWrapper

from ...patching import Slot

wants_empty_answers = Slot[bool]("wants_empty_answers")


class EmptyAnswer(SpeechEvent):
    """One that `StreamAdapter` drops. It is passed to an outer adapter, never to the program."""


def may_make_up_words(provider: STT[Any]) -> bool:
    """Models such as Whisper find words in a cough."""
    nested = provider._stt_instances if isinstance(provider, FallbackAdapter) else ()
    return isinstance(provider, StreamAdapter) or any(map(may_make_up_words, nested))


def report_empty_answers(stream: Any) -> None:
    async def recognize(*args: Any, **kwargs: Any) -> Any:
        answer = await wrapped.recognize(*args, **kwargs)
        if not (answer.alternatives and answer.alternatives[0].text):
            events.send_nowait(EmptyAnswer(SpeechEventType.FINAL_TRANSCRIPT))
        return answer

    wants_empty_answers.set(stream, True)
    if type(stream) is StreamAdapterWrapper:  # a subclass may want more of its STT than this
        wrapped, events = stream._wrapped_stt, stream._event_ch
        vars(stream)["_wrapped_stt"] = SimpleNamespace(recognize=recognize)
