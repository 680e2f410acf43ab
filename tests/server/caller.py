"""A second `rtc.Room`, which publishes a microphone and listens to the agent."""

import asyncio

from livekit import rtc

from room.sound import is_loud, tone

RATE, FRAME = 24000, 0.05
LOUD = tone(FRAME, RATE)
QUIET = bytes(len(LOUD))


class Caller:
    def __init__(self, ear):
        self.speaking, self.transcript, self.subscriptions = False, "", 0
        self._ear, self._room, self._tasks = ear, rtc.Room(), []
        self._microphone = rtc.AudioSource(RATE, 1)
        self._room.on("track_subscribed", lambda track, *_: self._spawn(self._listen(track)))
        self._room.register_text_stream_handler(
            "lk.transcription", lambda reader, _: self._spawn(self._read(reader))
        )

    @property
    def company(self):
        return list(self._room.remote_participants)

    async def join(self, url, token):
        await self._room.connect(url, token)
        track = rtc.LocalAudioTrack.create_audio_track("microphone", self._microphone)
        options = rtc.TrackPublishOptions(source=rtc.TrackSource.SOURCE_MICROPHONE)
        await self._room.local_participant.publish_track(track, options)
        self._spawn(self._speak())

    async def leave(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._room.disconnect()
        await self._microphone.aclose()

    async def _speak(self):
        """A second of audio is queued, so that a busy test process does not break up a word."""
        samples = QUIET
        while True:
            if self.speaking != (samples is LOUD):
                samples = LOUD if self.speaking else QUIET
                self._microphone.clear_queue()
            await self._microphone.capture_frame(rtc.AudioFrame(samples, RATE, 1, len(LOUD) // 2))

    async def _listen(self, track):
        self.subscriptions += 1
        stream = rtc.AudioStream(track, sample_rate=RATE, frame_size_ms=int(FRAME * 1000))
        try:
            async for event in stream:
                if is_loud(event.frame.data):
                    self._ear.hear(event.frame.duration)
        finally:
            await stream.aclose()

    async def _read(self, reader):
        async for words in reader:
            self.transcript += words

    def _spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
