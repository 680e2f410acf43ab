"""A caller who speaks at the pace of a call, and STTs that treat audio as real plugins do."""

import asyncio
import collections
import dataclasses
import math
import re

from livekit import rtc
from livekit.agents import Agent, APIConnectionError, StopResponse, stt, utils
from livekit.agents.types import TimedString
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import FRAME_SECONDS, tone, words_in
from livekit.plugins.faults.stt import STTStream

from call_rig import CallRig
from support import events, now, settle

Type = stt.SpeechEventType


@dataclasses.dataclass
class Habits:
    latency: float = 0.2
    """From the silence after an utterance to its final transcript."""
    endpointing: float = 0.0
    """How much silence ends an utterance."""
    real_time: bool = False
    """Its server works no faster than the audio would play."""
    timestamps: bool = False
    last_word: int = -1
    """Whose end a transcript gives as its own. Older Deepgram plugins give the first word's."""
    interims: bool = False
    words_per_final: float = math.inf
    stays_open: bool = False
    """After its input has ended."""
    waits_for_flush: bool = False
    spelling: dict = dataclasses.field(default_factory=dict)
    joins_digits: bool = False
    empty_finals: bool = False
    """It answers a sound that has no words, as LiveKit Inference does."""
    reports_speech: str = ""
    """Its start, and its end: "before" the final transcript, as OpenAI does, or "after"."""


class Ear(fakes.STT):
    """Takes audio off its queue at once, whatever its server does with it."""

    def __init__(self, faults, name, **habits):
        super().__init__(faults, name=name)
        self.habits, self.is_frozen = Habits(**habits), False
        self._capabilities.interim_results = self.habits.interims
        if self.habits.waits_for_flush:
            self._capabilities.manual_flush = True
        self.seconds_sent = 0.0
        self.connections = set()

    def stream(self, *, conn_options, **_):
        self._faults.passes(f"{self.label}.open")
        return EarStream(self, conn_options)

    def drop(self):
        """Its sockets close. The plugin retries, if it may."""
        self.end(APIConnectionError("the socket closed"))

    def die(self):
        self.end(RuntimeError("dead"))

    def end(self, error=None):
        if not self.connections:
            raise RuntimeError(f"{self.label} has no connection to end")
        for ended in self.connections:
            ended.set_exception(error) if error else ended.set_result(None)
        self.connections.clear()


class Whisper(fakes.STT):
    """Not a streaming STT, and one that finds words in any sound."""

    def __init__(self, faults, name="backup"):
        super().__init__(faults, name=name, streaming=False)

    async def _recognize_impl(self, buffer, **_):
        await self._faults.at(f"{self.label}.recognize")
        audio = utils.merge_frames(buffer).data.tobytes()
        words = b" ".join(re.findall(rb"<words>(.*?)</words>", audio)).decode()
        data = stt.SpeechData(language="en", text=words or "Thank you.")
        return stt.SpeechEvent(Type.FINAL_TRANSCRIPT, alternatives=[data])


class EarStream(STTStream):
    async def _run(self):
        await self._handle.at("connect")
        self._stt.connections.add(ended := asyncio.get_running_loop().create_future())
        replies = utils.aio.Chan()
        tasks = [asyncio.create_task(work(replies)) for work in (self._listen, self._answer)]
        try:
            await asyncio.wait([ended, tasks[1]], return_when=asyncio.FIRST_COMPLETED)
            if ended.done():
                ended.result()
        finally:
            self._stt.connections.discard(ended)
            await utils.aio.cancel_and_wait(*tasks)

    async def _listen(self, replies):
        habits, position, words, in_sound = self._stt.habits, 0.0, [], False
        opened, sound_until, in_speech = now(), 0.0, False

        def reply(kind, latency=habits.latency):
            heard_at = max(now(), opened + position) if habits.real_time else now()
            if latency:
                replies.send_nowait((heard_at + latency, kind, list(words)))
            else:
                self._report(kind, list(words))

        async for item in self._input_ch:
            is_flush = not isinstance(item, rtc.AudioFrame)
            is_sound = not is_flush and any(item.data[:1])
            if is_sound and not in_speech and habits.reports_speech:
                reply(Type.START_OF_SPEECH, latency=0)
            elif is_sound and not in_sound and habits.interims:
                reply(Type.START_OF_SPEECH)
            in_sound, in_speech = is_sound, in_speech or is_sound
            if is_sound and (word := words_in(item)):
                self._heard.append(word)
                words.append((habits.spelling.get(word, word), position))
                if habits.interims:
                    reply(Type.INTERIM_TRANSCRIPT)
            sound_until = position if is_sound else sound_until
            has_paused = not is_sound and position - sound_until >= habits.endpointing
            is_over = is_flush or (has_paused and not habits.waits_for_flush)
            has_ended, in_speech = in_speech and is_over, in_speech and not is_over
            if has_ended and habits.reports_speech == "before":
                reply(Type.END_OF_SPEECH, latency=0)
            is_due = is_over or len(words) >= habits.words_per_final
            if (words and is_due) or (has_ended and habits.empty_finals):
                reply(Type.FINAL_TRANSCRIPT)
                words.clear()
            if has_ended and habits.reports_speech == "after":
                reply(Type.END_OF_SPEECH)
            if not is_flush:
                position += item.duration
                self._stt.seconds_sent += item.duration
        if not habits.stays_open:
            replies.close()

    async def _answer(self, replies):
        async for due, kind, words in replies:
            await asyncio.sleep(due - now())
            self._report(kind, words)

    def _report(self, kind, words):
        if not self._stt.is_frozen:
            has_text = kind in (Type.INTERIM_TRANSCRIPT, Type.FINAL_TRANSCRIPT)
            alternatives = [self._transcript(words)] if has_text else []
            self._event_ch.send_nowait(stt.SpeechEvent(kind, alternatives=alternatives))

    def _transcript(self, words):
        data = stt.SpeechData(language="en", text=" ".join(word for word, _ in words))
        if self._stt.habits.joins_digits:
            data.text = re.sub(r"(?<=\b\d) (?=\d\b)", "", data.text)
        if words and self._stt.habits.timestamps:
            starts = [(word, at + self.start_time_offset) for word, at in words]
            data.words = [TimedString(word, at, at + FRAME_SECONDS) for word, at in starts]
            data.start_time = data.words[0].start_time
            data.end_time = data.words[self._stt.habits.last_word].end_time
        return data


class Talker:
    """Says a word a frame. Subclasses say where the frames go."""

    def __init__(self, faults, *habits, **options):
        names = ("primary", "backup", "third")
        self.ears = [Ear(faults, name, **own) for name, own in zip(names, habits, strict=False)]
        self.primary, self.backup = self.ears[0], self.ears[min(1, len(habits) - 1)]
        self.faults, self.adapter = faults, stt.FallbackAdapter(self.ears, **options)
        self._changes = events(self.adapter, "stt_availability_changed")
        self.said, self.finals, self.turns, self.kinds = [], [], [], []

    @property
    def changes(self):
        return [(change.stt.label, change.available) for change in self._changes]

    @property
    def heard(self):
        return [word for final in self.finals for word in final.text.split()]

    def note(self, event):
        self.kinds.append(event.type)
        if event.type == Type.FINAL_TRANSCRIPT:
            self.finals.append(event.alternatives[0])

    async def speak(self, words):
        """A sentence, or that many words that have not been said before."""
        if isinstance(words, int):
            words = " ".join(f"w{len(self.said) + n}" for n in range(words))
        self.said += words.split()
        await self.play(map(fakes.speech, words.split()))

    async def say(self, words, pause=1.0):
        await self.speak(words)
        await self.keep_quiet(pause)

    async def cough(self, seconds=0.3):
        await self.play([tone()] * round(seconds / FRAME_SECONDS))

    async def keep_quiet(self, seconds):
        await self.play([tone(level=0)] * round(seconds / FRAME_SECONDS))

    async def play(self, frames):
        for frame in frames:
            await settle(FRAME_SECONDS)
            self.push(frame)
        await settle(0.001)


class Phone(Talker, CallRig):
    """Through a session and its VAD, to an agent that only listens."""

    turn_detection = "vad"

    def new_agent(self):
        note, turns = self.note, self.turns

        class Listener(Agent):
            async def stt_node(self, audio, model_settings):
                async for event in Agent.default.stt_node(self, audio, model_settings):
                    note(event)
                    yield event

            async def on_user_turn_completed(self, turn_ctx, new_message):
                turns.append(new_message.text_content)
                raise StopResponse

        return Listener(instructions="")

    async def __aenter__(self):
        self.build(
            self.faults,
            stt=self.adapter,
            user_away_timeout=None,
            turn_handling={"turn_detection": self.turn_detection},
        )
        return await self.start(wait=0.001)

    async def __aexit__(self, *_):
        await self.end()

    @property
    def streams(self):
        """How many each provider has opened, and how many of those are open."""
        still_open = collections.Counter(self.faults.still_open)
        return [(self.faults.opened[ear.label], still_open[ear.label]) for ear in self.ears]


class Wire(Talker):
    """Straight into the adapter's stream, with no session."""

    async def __aenter__(self):
        self.stream = self.adapter.stream()
        self.push, self.reading = self.stream.push_frame, asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *_):
        self.faults.recover()
        await self.stream.aclose()

    async def _read(self):
        async for event in self.stream:
            self.note(event)
