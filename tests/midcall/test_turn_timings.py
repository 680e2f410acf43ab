"""`user_turn_limit` and a turn's metrics, when the VAD and the STT hear different things."""

import asyncio
import time

import pytest
from livekit.agents import Agent

from livekit_hardened.confirm.scripted import ScriptedSTT, make_sound, speak_unheard
from midcall.line import Line
from support import now, settle

regression = pytest.mark.regression


class Patient(Agent):
    def __init__(self):
        super().__init__(instructions="")
        self.exceeded = []

    async def on_user_turn_exceeded(self, ev):
        self.exceeded.append((round(ev.duration), ev.transcript))


async def start(faults, monkeypatch, **handling):
    clock = asyncio.get_running_loop().time
    origin = time.time() - clock()
    monkeypatch.setattr(time, "time", lambda: origin + clock())
    handling = {"user_turn_limit": {"max_duration": 5}} | handling
    line = await Line(faults, stt=ScriptedSTT(faults), turn_handling=handling).start(Patient())
    return line, line.session.stt.send, line.session.current_agent.exceeded


@regression
@pytest.mark.parametrize("bar", [36, 2])
async def test_hold_music_exceeds_the_limit_once(faults, monkeypatch, bar):
    line, _, exceeded = await start(faults, monkeypatch)
    for _ in range(36 // bar):
        await speak_unheard(line.session, bar)
        await settle(0.2)
    assert exceeded == [(5, "")]
    await line.end()


@regression
async def test_interim_words_put_it_off_and_are_not_passed_on(faults, monkeypatch):
    line, send, exceeded = await start(faults, monkeypatch)
    make_sound(line.session)
    send("interim_transcript", "4111 1111")
    await settle(36)
    assert exceeded == [(10, "")]
    await line.end()


@regression
async def test_the_time_counts_from_the_end_of_the_agents_speech(faults, monkeypatch):
    line, _, exceeded = await start(faults, monkeypatch)
    speech = line.session.say("word " * 80, allow_interruptions=False)
    await settle(1)
    make_sound(line.session)
    await speech
    await settle(4.5)
    assert exceeded == []
    await settle(1)
    assert exceeded == [(5, "")]
    await line.end()


async def test_a_long_talker_exceeds_it_on_a_final_transcript(faults, monkeypatch):
    line, send, exceeded = await start(faults, monkeypatch)
    make_sound(line.session)
    send("interim_transcript", "and then")
    await settle(7)
    send("final_transcript", "And then.")
    await settle(20)
    assert exceeded == [(7, "And then.")]
    await line.end()


@pytest.mark.parametrize(("sound", "handling"), [(4, {}), (9, {"turn_detection": "manual"})])
async def test_short_sounds_and_manual_turns_do_not(faults, monkeypatch, sound, handling):
    line, _, exceeded = await start(faults, monkeypatch, **handling)
    for _ in range(5):
        await speak_unheard(line.session, sound)
        await settle(3)
    assert exceeded == []
    await line.end()


@pytest.mark.parametrize(
    ("wait", "is_timed", "words_began", "delay"),
    [
        pytest.param(20, False, 19, None, marks=regression),
        pytest.param(20, True, 19, None, marks=regression),
        pytest.param(3, True, 2.5, None, marks=regression),
        (4, False, -0.3, 4),
        (20, True, -0.3, 20),
    ],
)
async def test_transcription_delay(faults, monkeypatch, wait, is_timed, words_began, delay):
    line, send, _ = await start(faults, monkeypatch, user_turn_limit={})
    origin = now() - 0.1
    await speak_unheard(line.session)
    offset = now() + words_began - origin
    await settle(wait)
    send("final_transcript", "yes", start_time=offset if is_timed else 0)
    await settle(5)
    [metrics] = [m.metrics for m in line.session.history.messages() if m.role == "user"]
    assert metrics.get("transcription_delay") == (delay and pytest.approx(delay, abs=0.1))
    assert len(line.replies) == 1
    await line.end()
