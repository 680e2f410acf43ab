"""A repeatable STT that is late is asked again, with or without an adapter."""

import asyncio
import math
import random
import time
from unittest import mock

import pytest
from livekit.agents import Agent, APIConnectOptions, StopResponse, stt
from livekit.agents.voice.agent_session import SessionConnectOptions
from livekit.plugins.faults.audio import tone, words_in

from failover.talk import Ear, EarStream, Phone
from livekit_hardened.runtime import metrics
from support import events, now, other_tasks, settle

regression = pytest.mark.regression
PLAIN, TIMED = {}, {"timestamps": True, "interims": True}
either = pytest.mark.parametrize("habits", [PLAIN, TIMED], ids=["plain", "timed"])


class HostedStream(EarStream):
    def __init__(self, provider, conn_options):
        super().__init__(provider, conn_options)
        self._opts, self.is_deaf, self.lag = {"language": "en"}, False, 0

    async def _run(self):
        self.is_deaf, self.lag = False, 0
        self._stt.dialled.append(dict(self._opts))
        await super()._run()

    def _report(self, kind, words):
        if self.lag:
            asyncio.get_running_loop().call_later(self.lag, self._report_late, kind, words)
        elif not self.is_deaf:
            super()._report(kind, words)

    def _report_late(self, kind, words):
        if self.lag and not self._event_ch.closed:
            super()._report(kind, words)


class Hosted(Ear):
    """Passes for repeatable. One socket of it can go deaf, or lag."""

    __module__ = "livekit.plugins.faults.stt"

    def __init__(self, faults, name="primary", **habits):
        super().__init__(faults, name, **habits)
        self.streams, self.dialled = [], []

    def stream(self, *, conn_options, **_):
        self._faults.passes(f"{self.label}.open")
        self.streams.append(HostedStream(self, conn_options))
        return self.streams[-1]


class Local(Hosted):
    pass


def lone(faults, habits=PLAIN, kind=Hosted):
    phone = Phone(faults, PLAIN)
    phone.adapter = phone.primary = kind(faults, **habits)
    return phone


def with_backup(faults, habits=PLAIN, **options):
    phone = Phone(faults, PLAIN, habits)
    phone.primary = Hosted(faults, **habits)
    phone.adapter = stt.FallbackAdapter([phone.primary, phone.backup], **options)
    return phone


async def wait_for_words(phone, words=3):
    """Returns the time from the caller's last word to its transcript."""
    await phone.speak(words)
    began = now()
    while phone.heard != phone.said and now() < began + 30:
        await phone.keep_quiet(0.1)
    waited = now() - began
    await phone.keep_quiet(4)
    return waited


@pytest.fixture
def extras(monkeypatch):
    counted = []

    def sink(metric, value, labels):
        if metric is metrics.EXTRA_REQUESTS and value:
            counted.append(labels)

    monkeypatch.setattr(metrics, "sinks", (sink,))
    return counted


@regression
@either
@pytest.mark.parametrize("rig", [lone, with_backup])
async def test_a_deaf_connection_costs_one_turn_two_seconds(faults, extras, rig, habits):
    async with rig(faults, habits) as phone:
        healthy = await wait_for_words(phone)
        phone.primary.streams[0].is_deaf = True
        waits = [await wait_for_words(phone) - healthy for _ in range(3)]
        assert waits == pytest.approx([2, 0, 0], abs=0.15)
        assert (phone.heard, phone.errors, extras) == (phone.said, [], [{"kind": "stt"}])
        assert (faults.still_open.count("primary"), faults.opened["backup"]) == (1, 0)
        assert phone.session.stt is phone.adapter
    assert (faults.still_open, other_tasks()) == ([], set())


@regression
@either
async def test_a_lasting_outage_costs_at_most_four_seconds_a_turn(faults, habits):
    async with with_backup(faults, habits) as phone:
        healthy = await wait_for_words(phone)
        phone.primary.is_frozen = True
        waits = [await wait_for_words(phone) - healthy for _ in range(5)]
        assert waits == pytest.approx([4, 2, 2, 0, 0], abs=0.15)


@regression
async def test_an_outage_reaches_the_backup_as_soon_in_every_call_of_a_process(faults):
    async def call():
        async with with_backup(faults) as phone:
            healthy = await wait_for_words(phone)
            phone.primary.is_frozen = True
            return await wait_for_words(phone) - healthy

    assert await asyncio.gather(call(), call(), call()) == pytest.approx([4] * 3, abs=0.15)


async def test_coughs_before_a_sentence_reach_no_backup_once_the_budget_is_spent(faults):
    async with with_backup(faults) as phone:
        for _ in range(40):
            await phone.cough()
            await phone.keep_quiet(6)
            await phone.say(2)
        assert phone.heard == phone.said
        assert faults.opened["backup"] <= 4


@regression
async def test_a_short_attempt_timeout_still_says_when_the_backup_is_asked(faults):
    async with with_backup(faults, attempt_timeout=1.5) as phone:
        healthy = await wait_for_words(phone)
        phone.primary.is_frozen = True
        assert await wait_for_words(phone) - healthy == pytest.approx(1.5, abs=0.15)


@regression
@either
@pytest.mark.parametrize("lag", [1.9, 2.0, 2.1, 2.3, 3, 5])
async def test_no_word_is_doubled_when_the_first_connection_answers_late(faults, habits, lag):
    async with lone(faults, habits | {"stays_open": True}) as phone:
        phone.primary.streams[0].lag = lag + 0.3 * ("interims" in habits)
        await phone.say(1, pause=10)
        await phone.say(3, pause=10)
        assert (phone.heard, faults.opened["primary"] > 1) == (phone.said, True)


@regression
async def test_the_streams_own_options_hold_on_every_connection(faults):
    async with lone(faults) as phone:
        [own] = phone.primary.streams
        own._opts, own.is_deaf = {"language": "de"}, True
        await phone.say("hallo", pause=6)
        assert [options["language"] for options in phone.primary.dialled] == ["en", "de", "de"]


@regression
async def test_a_wrapper_on_the_stt_sees_only_the_sessions_stream(faults):
    phone = lone(faults)
    phone.primary.stream = wrapper = mock.Mock(wraps=phone.primary.stream)
    async with phone:
        phone.primary.streams[0].is_deaf = True
        await phone.say("hello", pause=6)
        assert (phone.heard, wrapper.call_count) == (["hello"], 1)


@regression
async def test_the_node_runs_once_and_what_it_withholds_is_never_sent(faults):
    phone, runs = lone(faults), []

    class Masking(Agent):
        async def stt_node(self, audio, model_settings):
            runs.append(now())
            masked = (tone(level=0) if words_in(f).isdigit() else f async for f in audio)
            async for event in Agent.default.stt_node(self, masked, model_settings):
                phone.note(event)
                yield event

        async def on_user_turn_completed(self, turn_ctx, new_message):
            raise StopResponse

    phone.new_agent = lambda: Masking(instructions="")
    async with phone:
        await phone.say("4 1 1 1 4 1 1 1", pause=6)
        assert faults.opened["primary"] == 1
        phone.primary.streams[0].is_deaf = True
        await phone.say("it ends in 9 9 thanks", pause=6)
        assert (phone.heard, len(runs)) == (["it", "ends", "in", "thanks"], 1)
        assert not any(map(str.isdigit, phone.primary.heard))


@regression
async def test_words_have_their_true_times_on_every_connection(faults, monkeypatch):
    loop, began = asyncio.get_running_loop(), time.time()
    monkeypatch.setattr(time, "time", lambda: began + loop.time())
    async with lone(faults, TIMED) as phone:
        times = []
        for is_deaf in (False, True, False, True, False):
            await phone.keep_quiet(7)
            phone.primary.streams[0].is_deaf = is_deaf
            times.append(now())
            await phone.say(1, pause=2.5)
        assert [final.start_time for final in phone.finals] == pytest.approx(times, abs=0.2)


@pytest.mark.parametrize(
    ("seconds", "pause", "speaks"),
    [(0.3, 2.5, True), (0.3, 2.5, False), (2, 0.7, False)],
)
async def test_noise_runs_up_few_requests_and_replaces_nothing(
    faults, extras, seconds, pause, speaks
):
    async with lone(faults) as phone:
        for _ in range(100 if speaks else 200):
            await phone.cough(seconds)
            await phone.keep_quiet(pause)
            if speaks:
                await phone.say(2)
        await phone.say("hello")
        assert (phone.heard, len(phone.primary.dialled)) == (phone.said, 1 + len(extras))
        assert len(extras) <= 5  # of 200 sounds


@regression
async def test_a_caller_who_keeps_trying_is_heard_though_noise_has_spent_the_budget(faults):
    async with lone(faults) as phone:
        for _ in range(4):
            await phone.cough()
            await phone.keep_quiet(25)
            await phone.say("yes")
        phone.primary.streams[0].is_deaf = True
        for _ in range(3):
            await phone.say("hello", pause=3)
        assert phone.heard == phone.said


@regression
async def test_coughs_leave_a_request_for_a_sentence(faults):
    async with lone(faults) as phone:
        for _ in range(4):
            await phone.cough()
            await phone.keep_quiet(25)
            healthy = await wait_for_words(phone, 15)
        phone.primary.streams[0].is_deaf = True
        assert await wait_for_words(phone, 15) - healthy == pytest.approx(2, abs=0.15)


@regression
async def test_words_that_were_late_long_ago_are_not_brought_back(faults):
    """They could answer a newer question, or get past a mask on the text that is off by now."""
    async with lone(faults) as phone:
        phone.primary.is_frozen = phone.primary.streams[0].is_deaf = True
        await phone.say("4 1 1 1", pause=25)
        phone.primary.is_frozen = False
        for _ in range(2):
            await phone.say("hello", pause=3)
        assert phone.heard == ["hello"] * 2


@regression
@pytest.mark.parametrize("pause", [1.5, 2.05, 2.15, 2.5])
async def test_an_impatient_caller_is_heard_in_order(faults, pause):
    async with lone(faults, {"latency": 0.6}) as phone:
        phone.primary.streams[0].is_deaf = True
        await phone.say(3, pause)
        await phone.say(10, pause=5)
        assert phone.heard == phone.said


async def test_an_stt_that_is_always_slow_is_asked_twice_once(faults, extras):
    async with lone(faults, {"latency": 3}) as phone:
        for _ in range(20):
            await phone.say(3, pause=6)
        assert (phone.heard, len(phone.primary.dialled)) == (phone.said, 1 + len(extras))
        assert len(extras) <= 1


@pytest.mark.parametrize("point", ["open", "connect"])
async def test_a_second_connection_that_is_refused_is_dropped_quietly(faults, point):
    async with lone(faults, {"latency": 3}) as phone:
        faults.fail(f"primary.{point}")
        await phone.say("hello", pause=6)
        assert (phone.heard, phone.errors) == (["hello"], [])
        assert (faults.visits(f"primary.{point}"), faults.still_open.count("primary")) == (2, 1)


@pytest.mark.parametrize("why", ["unknown class", "inf", "raised timeout", "diarization"])
async def test_who_is_not_asked_again(faults, monkeypatch, why):
    phone = lone(faults, kind=Local if why == "unknown class" else Hosted)
    phone.primary.capabilities.diarization = why == "diarization"
    if why == "inf":
        monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", str(math.inf))
    if why == "raised timeout":
        slow = SessionConnectOptions(stt_conn_options=APIConnectOptions(timeout=60))
        build = phone.build
        phone.build = lambda *args, **options: build(*args, conn_options=slow, **options)
    async with phone:
        phone.primary.streams[0].is_deaf = True
        await phone.say("hello", pause=11)
        assert (phone.heard, faults.opened["primary"]) == ([], 1)


@regression
async def test_errors_and_retries_are_stocks_after_a_replacement(faults):
    async with lone(faults) as phone:
        phone.primary.streams[0].is_deaf = True
        await phone.say("hello", pause=6)
        phone.primary.drop()
        await phone.keep_quiet(1)
        await phone.say("again")
        assert (phone.heard, faults.opened["primary"]) == (phone.said, 2)
        assert [event.error.recoverable for event in phone.errors] == [True]


@regression
async def test_what_the_second_connection_was_sent_is_counted_once(faults):
    phone = lone(faults, {"stays_open": True})
    usage = events(phone.primary, "metrics_collected")
    async with phone:
        await phone.keep_quiet(5)
        phone.primary.streams[0].is_deaf = True
        await phone.say("hello", pause=6)
        assert [used.audio_duration for used in usage] == [pytest.approx(1 + 0.2 + 3, abs=0.15)]


@pytest.mark.parametrize("after", [1, 2.15, 2.5, 4.35, 4.45])
async def test_a_close_at_any_stage_leaves_nothing(faults, after):
    phone = lone(faults, {"stays_open": True})
    async with phone:
        phone.primary.streams[0].is_deaf = True
        await phone.say("hello", pause=0.1)
        await settle(after)
        began = now()
    assert now() - began < 2.2  # stock's wait for the caller's last words
    assert (faults.still_open, other_tasks()) == ([], set())


@regression
@pytest.mark.parametrize("seed", range(25))
async def test_random_deafness_loses_and_repeats_no_word(faults, seed):
    rng = random.Random(seed)
    habits = {name: rng.random() < 0.5 for name in ("timestamps", "interims", "stays_open")}
    async with lone(faults, habits | {"latency": rng.choice([0, 0.15, 0.7])}) as phone:
        for _ in range(3):
            await phone.say(rng.randint(1, 25), pause=rng.choice([1, 12]))
            await phone.speak(rng.randint(0, 8))
            phone.primary.streams[0].is_deaf = True
            for _ in range(rng.randint(1, 3)):
                await phone.say(rng.randint(1, 25), pause=rng.choice([0.2, 0.7, 2, 3]))
            await phone.keep_quiet(8)
    assert phone.heard == phone.said
    assert (faults.still_open, other_tasks()) == ([], set())
