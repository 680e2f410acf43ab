"""`user_turn_limit` and a turn's metrics, when the VAD and the STT hear different things."""

import asyncio
import time

import pytest
from livekit.agents import Agent
from livekit.plugins import faults as fakes

from livekit_hardened.confirm.scripted import ScriptedSTT, make_sound, speak_unheard
from midcall.line import Line
from support import now, our_timers, settle

regression = pytest.mark.regression
NO_WORDS = "[sound without words]"


class Patient(Agent):
    def __init__(self):
        super().__init__(instructions="")
        self.exceeded = []

    async def on_user_turn_exceeded(self, ev):
        self.exceeded.append((round(ev.duration), ev.transcript))


class Masking(Patient):
    async def stt_node(self, audio, model_settings):
        async for event in Agent.default.stt_node(self, audio, model_settings):
            if not event.alternatives:
                yield event


async def start(faults, monkeypatch, *, agent=Patient, interim_results=True, llm=None, **handling):
    clock = asyncio.get_running_loop().time
    origin = time.time() - clock()
    monkeypatch.setattr(time, "time", lambda: origin + clock())
    handling = {"user_turn_limit": {"max_duration": 5}} | handling
    provider = ScriptedSTT(faults)
    provider.capabilities.interim_results = interim_results
    models = {"stt": provider, "llm": llm or fakes.LLM(faults)}
    line = await Line(faults, turn_handling=handling, **models).start(agent())
    return line, line.session.stt.send, line.session.current_agent.exceeded


@regression
@pytest.mark.parametrize("bar", [36, 2])
async def test_hold_music_exceeds_the_limit_once(faults, monkeypatch, bar):
    line, _, exceeded = await start(faults, monkeypatch)
    for _ in range(36 // bar):
        await speak_unheard(line.session, bar)
        await settle(0.2)
    assert exceeded == [(5, NO_WORDS)]
    await line.end()


@regression
@pytest.mark.parametrize("kind", ["interim_transcript", "final_transcript"])
async def test_words_put_it_off_and_are_not_passed_on_unmasked(faults, monkeypatch, kind):
    line, send, exceeded = await start(faults, monkeypatch)
    make_sound(line.session)
    await settle(3)
    send(kind, "4111 1111")
    await settle(36)
    assert exceeded == [(8, NO_WORDS)]
    await line.end()


@regression
async def test_hold_music_takes_longer_to_tell_with_no_interim_words(faults, monkeypatch):
    line, _, exceeded = await start(faults, monkeypatch, interim_results=False)
    await speak_unheard(line.session, 36)
    assert exceeded == [(30, NO_WORDS)]
    await line.end()


@regression
async def test_the_wait_for_the_limit_stops_with_the_session(faults, monkeypatch):
    line, _, _ = await start(faults, monkeypatch, interim_results=False)
    make_sound(line.session)
    await settle(1)
    assert our_timers()
    await line.session.aclose()
    assert our_timers() == []


async def test_a_caller_whose_words_are_masked_is_not_cut_in_on(faults, monkeypatch):
    line, send, exceeded = await start(faults, monkeypatch, agent=Masking)
    make_sound(line.session)
    for _ in range(20):
        await settle(2)
        send("final_transcript", "4111")
    assert exceeded == []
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
    assert exceeded == [(5, NO_WORDS)]
    await line.end()


@pytest.mark.parametrize("interims", [False, True])
async def test_a_long_talker_exceeds_it_on_a_final_transcript(faults, monkeypatch, interims):
    line, send, exceeded = await start(faults, monkeypatch, interim_results=interims)
    make_sound(line.session)
    for _ in range(10):
        await settle(2)
        if interims:
            send("interim_transcript", "and then")
    send("final_transcript", "And then.")
    await settle(40)
    assert exceeded == [(20, "And then.")]
    await line.end()


async def test_so_does_one_whose_words_a_realtime_model_transcribes(faults, monkeypatch):
    model = fakes.RealtimeModel(faults)
    model.capabilities.turn_detection = False
    line, send, exceeded = await start(faults, monkeypatch, llm=model)
    make_sound(line.session)
    for _ in range(10):
        await settle(2)
        send("interim_transcript", "and then")
    send("final_transcript", "And then.")
    await settle(40)
    assert exceeded == [(20, "And then.")]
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
