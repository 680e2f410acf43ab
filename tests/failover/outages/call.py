"""One whole call that follows a plan, and the record of what happened in it."""

import asyncio
import dataclasses
import logging
import random
import re

from livekit.agents import Agent, function_tool, llm, stt, tts
from livekit.plugins import faults as fakes

from call_rig import CallRig
from failover.outages.line import VAD, Microphone, Speaker, sound_of
from failover.outages.providers import Server, make_llm, make_stt, make_tts
from livekit_hardened import set_hedge_delay
from support import events, now, other_tasks

LONGEST_WAIT = 240.0
_MOST_WORDS = 16  # in a reply


@dataclasses.dataclass
class Reply:
    """What a model wrote for one request. Its words are `R<number>w<place>`."""

    turn: int
    """Which of the caller's messages it answers, from 1; or 0 for a greeting."""
    step: str
    """The agent, and the tool whose result it follows."""
    length: int
    is_answer: bool
    """Otherwise it is the "one moment" before a tool call."""
    written_at: float


@dataclasses.dataclass
class Record:
    said: list = dataclasses.field(default_factory=list)
    """The caller's words, each with the time when its utterance ended."""
    waits: list = dataclasses.field(default_factory=list)
    """From the end of each question, to its whole answer or the end of the call."""
    replies: list = dataclasses.field(default_factory=list)
    heard: list = dataclasses.field(default_factory=list)
    """The time, reply and place of each word that was played."""
    tool_runs: list = dataclasses.field(default_factory=list)
    handoffs: list = dataclasses.field(default_factory=list)
    history: list = dataclasses.field(default_factory=list)
    closes: list = dataclasses.field(default_factory=list)
    left: list = dataclasses.field(default_factory=list)
    internal_errors: list = dataclasses.field(default_factory=list)
    broken_outputs: list = dataclasses.field(default_factory=list)
    failed_recognitions: list = dataclasses.field(default_factory=list)
    broken_off_after: list = dataclasses.field(default_factory=list)
    """The last word of each final transcript without timestamps that a fault cut short."""
    faults_met: set = dataclasses.field(default_factory=set)
    log: list = dataclasses.field(default_factory=list)

    def note(self, who, what):
        self.log.append((now(), who, what))


class _InternalErrors(logging.Handler):
    """Our own bugs are logged and survived, so nothing else would show them."""

    def __init__(self, record):
        super().__init__()
        self._errors = record.internal_errors

    def emit(self, record):
        if record.getMessage().startswith("internal error"):
            self._errors.append(self.format(record))


def run(plan):
    call = _Call(plan)
    logging.basicConfig(handlers=[_InternalErrors(call.record)], level=logging.ERROR, force=True)
    return fakes.run(call.run())


class _Call(CallRig):
    def __init__(self, plan):
        self.plan, self.record, self.faults = plan, Record(), fakes.Faults()
        self.rng = random.Random(plan.seed)
        self.turns, self.transcribed_at = {}, []

    async def run(self):
        record, faults = self.record, self.faults
        self.build(
            faults,
            microphone=Microphone,
            speaker=Speaker,
            vad=VAD(faults),
            turn_handling={"preemptive_generation": {"enabled": self.plan.preemptive}},
            **self._adapters(),
        )
        session = self.session
        session.on("close", lambda event: record.closes.append((now(), event.reason.value)))
        session.on("error", lambda event: record.note("session", f"error {event.error.type}"))
        session.on("user_input_transcribed", lambda: self.transcribed_at.append(now()))
        items = events(session, "conversation_item_added")
        session.on("conversation_item_added", lambda: self._note_item(items[-1].item))
        await session.start(self._agent("first"))

        caller = asyncio.create_task(self._talk())
        extra = 0 if self.plan.hangs_up_abruptly else LONGEST_WAIT
        await asyncio.wait([caller], timeout=self.plan.seconds + extra)
        caller.cancel()
        await asyncio.wait([caller])
        if not caller.cancelled():
            caller.result()
        record.note("caller", "hangs up")
        await asyncio.wait([asyncio.create_task(session.aclose())], timeout=60)
        await self._look_for_leftovers()

        record.heard = self._heard()
        record.history = [(item.role, item.text_content) for item in session.history.messages()]
        return record

    async def _look_for_leftovers(self):
        record, entries = self.record, len(self.record.log)
        await asyncio.sleep(0.1)
        record.left += [f"task {task.get_coro().__qualname__}" for task in other_tasks()]
        record.left += [
            f"stream of {name}" for name in self.faults.still_open if self._was_left_open(name)
        ]
        await asyncio.sleep(300)
        record.left += [f"afterwards, {who} {what}" for _, who, what in record.log[entries:]]

    def _was_left_open(self, name):
        """Upstream's `StreamAdapter`s can be cancelled in their own clean-up, though no task stays.

        A TTS's is when a sentence is interrupted, and an STT's when it is closed just as it fails.
        """
        if name == "stt_vad":
            return self.faults.still_open.count(name) > self._failed_while_closed
        by_sentence = [p.name for p in self.plan.of_kind("tts") if not p.streaming]
        opened = self.faults.opened[name]
        return name not in by_sentence or self.faults.visits(f"{name}.close") < opened

    @property
    def _failed_while_closed(self):
        closings = self.transcribed_at  # a backup's transcript closes the stream that it replaces
        return sum(
            any(abs(at - t) < 1e-3 for t in closings) for at in self.record.failed_recognitions
        )

    def _note_item(self, item):
        if item.type == "message":
            self.record.note("history", f"{item.role}: {item.text_content}")

    def _adapters(self):
        def servers(kind):
            return [Server(provider, self.record) for provider in self.plan.of_kind(kind)]

        faults = self.faults
        adapters = {
            "stt": stt.FallbackAdapter(
                [make_stt(faults, server) for server in servers("stt")],
                vad=VAD(faults, name="stt_vad"),
            ),
            "llm": llm.FallbackAdapter([make_llm(faults, s, self._answer) for s in servers("llm")]),
            "tts": tts.FallbackAdapter([make_tts(faults, s, self._sound) for s in servers("tts")]),
        }
        for kind, adapter in adapters.items():
            if self.plan.hedge_delay is not None:
                set_hedge_delay(adapter, self.plan.hedge_delay)

            @adapter.on(f"{kind}_availability_changed")
            def note(change, kind=kind):
                state = "up" if change.available else "down"
                self.record.note(getattr(change, kind).label, f"is marked {state}")

        return adapters

    def _agent(self, name):
        call = self

        class Teller(Agent):
            async def on_enter(self):
                if name != "first":
                    self.session.generate_reply()

            @function_tool
            async def check(self, order: int):
                """Check an order."""
                return await call._work("check", order)

            @function_tool
            async def pay(self, order: int):
                """Pay for an order."""
                return await call._work("pay", order)

            @function_tool
            async def transfer(self, order: int):
                """Hand the call over."""
                call.record.handoffs.append(now())
                await call._work("transfer", order)
                return call._agent(f"agent{order}")

        return Teller(instructions=name)

    async def _work(self, tool, order):
        self.record.note("tool", f"{tool} {order}")
        self.record.tool_runs.append((tool, order))
        await asyncio.sleep([0, 0.5, 3][order % 3])
        return "done"

    async def _answer(self, chat_ctx, tools):
        """Every model acts on the caller's last message alone, and on the tools run since."""
        items = chat_ctx.items
        agent = next(item.text_content for item in items if getattr(item, "role", "") == "system")
        asked = [n for n, item in enumerate(items) if getattr(item, "role", "") == "user"]
        if not asked:
            return [self._write(0, agent, is_answer=True)]
        message = items[asked[-1]]
        turn = self.turns.setdefault(message.id, len(self.turns) + 1)
        done = [item.name for item in items[asked[-1] :] if item.type == "function_call"]
        step = " ".join([agent, *done])
        if order := re.search(r"(pay|transfer)(\d+)", message.text_content):
            chain = ["check", "pay"] if order[1] == "pay" else ["transfer"]
            for tool in chain[len(done) :]:
                preamble = [self._write(turn, step, is_answer=False)] if int(order[2]) % 2 else []
                return [*preamble, fakes.ToolCall(tool, {"order": int(order[2])})]
        return [self._write(turn, step, is_answer=True)]

    def _write(self, turn, step, *, is_answer):
        number, length = len(self.record.replies), 10 if is_answer else 5
        self.record.replies.append(Reply(turn, step, length, is_answer, now()))
        return " ".join(f"R{number}w{n}{'.' * (n % 5 == 4)}" for n in range(length))

    def _sound(self, word):
        number, place = map(int, re.findall(r"\d+", word))
        return sound_of(1 + number * _MOST_WORDS + place)

    def _heard(self):
        return [(at, *divmod(level - 1, _MOST_WORDS)) for at, level in self.speaker.heard]

    async def _talk(self):
        rng, record = self.rng, self.record
        await asyncio.sleep(rng.uniform(0, 3))
        while now() < self.plan.seconds and not record.closes:
            number = len(record.waits)
            words = [f"q{number}w{n}" for n in range(rng.choice([1, 3, 8]))]
            words += rng.choice([[], [], [f"pay{number}"], [f"pay{number}"], [f"transfer{number}"]])
            barges_in = rng.random() < 0.15
            await self._say(words)
            began = now()
            try:
                await self._wait_for_answer(began, barges_in)
            finally:
                record.waits.append((began, now()))
            await asyncio.sleep(0 if barges_in else rng.choice([0.5, 2, 12]))

    async def _say(self, words):
        self.record.note("caller", f"says {' '.join(words)}")
        said = [[word, None] for word in words]
        self.record.said += said
        await self.microphone.speak(words)
        for entry in said:
            entry[1] = now()

    async def _wait_for_answer(self, began, barges_in):
        quiet_since = began
        while not self.record.closes:
            await asyncio.sleep(0.5)
            heard = [word for word in self._heard() if word[0] > began]
            for number in {number for _, number, _ in heard}:
                reply = self.record.replies[number]
                places = {place for _, of, place in heard if of == number}
                if reply.is_answer and (barges_in or len(places) == reply.length):
                    self.record.note("caller", f"is answered by R{number}")
                    return
            quiet_since = max([quiet_since, *(at for at, _, _ in heard)])
            if now() - quiet_since >= self.plan.patience:
                await self._say(self.rng.choice(["hello", "hello are you there"]).split())
                quiet_since = now()
