"""Calls in which nothing is lost, but transcripts, playout reports or realtime replies come late.

Most must go exactly as on stock. In those that name something as `overdue`, it is late enough to be
taken for lost, and the call must still do the same work, and none on a guess.
"""

from livekit.agents import stt
from livekit.plugins import faults as fakes

from differential import promises, providers
from differential.comparison import without
from differential.odd_providers import Ear, EarStream, Microphone
from differential.plans import CARD, Dice, Plan
from failover.outages import line

REQUESTS = ["hello", "book", "book", "charge", f"card {CARD}"]
LONG_TALK = "and " * 60 + "book"
WORDS = ["user_input_transcribed", "conversation_item_added"]
HOOKED = ["plain", "turn mask", "stt mask"]  # the first has an `llm_node`


def generate(seed):
    dice = Dice(seed)
    overdue = dice.choice([None, None, None, "transcript", "report"])
    agent = "bare" if overdue else dice.choice(["bare", "bare", *HOOKED])
    is_overdue = overdue == "transcript" or agent in HOOKED
    extra = {
        "overdue": overdue,
        "realtime": not overdue and dice.chance(0.3),
        "decides_turns": dice.chance(0.4),
        "final_lag": dice.seconds((7.5, 11), (11, 25)) if is_overdue else dice.seconds((0, 5.5)),
        "mishears": dice.chance(0.5),
        "max_duration": dice.choice([None, 5]) if agent != "bare" or not overdue else None,
    }
    utterances = (
        ["charge"] if overdue == "report" else REQUESTS if overdue else [*REQUESTS, LONG_TALK]
    )
    pauses = [(70, 71)] if overdue else [(1, 8), (15, 40)]
    return Plan(
        providers="differential.late:slow_providers",
        extra={name: value for name, value in extra.items() if value},
        preemptive=dice.chance(0.5),
        first_agent=agent,
        ignored_events=WORDS if overdue or dice.chance(0.5) else [],
        moves=[[dice.seconds(*pauses), "say", dice.choice(utterances)] for _ in range(3)],
        latency={"realtime.reply": dice.seconds((0, 9), (9, 30))},
        report_lag=dice.seconds((4, 20) if overdue == "report" else (0, 2.9)),
        ends_after=dice.seconds((70, 71) if overdue else (0, 30)),
    )


def slow_providers(call):
    extra, faults = call.plan.extra, call.faults
    call.microphone = Microphone(faults)
    model = fakes.LLM(faults)  # the plugin's own class is known to run no tools itself
    model._answer = providers.LLM(faults)._answer
    decides = extra.get("decides_turns") and not extra.get("realtime")
    options = {
        "vad": line.VAD(faults),
        "stt": HastyEar(call, "stt", extra["final_lag"], 0.3),
        "llm": model,
        "tts": providers.TTS(faults),
        "turn_handling": {
            "turn_detection": "stt" if decides else "vad",
            "interruption": {"mode": "vad", "resume_false_interruption": False},
            "preemptive_generation": {"enabled": call.plan.preemptive},
            "user_turn_limit": {"max_duration": extra.get("max_duration")},
        },
    }
    options["stt"].mishears = extra.get("mishears")
    return options | (providers.realtime(call) if extra.get("realtime") else {})


class HastyEar(Ear):
    """Gives interim words as the caller stops. If it `mishears`, they ask for a withdrawal."""

    def stream(self, *, conn_options, **_):
        return HastyStream(self, conn_options)


class HastyStream(EarStream):
    async def _answer(self, results):
        async def with_interim_words():
            async for due, words in results:
                text = "withdraw" if self._stt.mishears else " ".join(words)
                data = [stt.SpeechData(language="en", text=text)]
                kind = stt.SpeechEventType.INTERIM_TRANSCRIPT
                self._event_ch.send_nowait(stt.SpeechEvent(kind, alternatives=data))
                yield due, words

        await super()._answer(with_interim_words())


def what_is_overdue_changes_no_work(call):
    if not call.plan.extra.get("overdue"):
        return
    stock, ours = (side.find("effects: *", "history: user: *") for side in (call.stock, call.ours))
    call.forbid("it is lost", without(stock, ours, key=lambda e: e.text))
    call.forbid("it is added", without(call.ours.find("effects: *"), stock, key=lambda e: e.text))
    charges = call.ours.find("effects: tool charge begins")
    reports = {entry.time for entry in call.ours.find("script: playout is reported")}
    call.forbid(
        "it comes before the terms are heard", (e for e in charges if e.time not in reports)
    )
    call.allow(added=call.left_of_ours, lost=call.left_of_stock)


RULES = [*promises.ALL, what_is_overdue_changes_no_work]
