"""One job and its room, as a test drives and checks them."""

import asyncio
import json
import re

import psutil

from worker.cloud import Job, until

# For anything that takes a few seconds on an idle machine. Below upstream's 60 s limit on a close,
# so that a close which hangs on stock is seen to hang.
PATIENCE = 40

SHORT_BUDGET = (3, 3)  # `drain` and `close`
SHORT_CLOSE = sum(SHORT_BUDGET) + 10  # how long to allow such a close, on a busy machine


class Call(Job):
    def __init__(self, cloud, name, room):
        super().__init__(cloud, name, room.info.sid)
        self.room = room

    @property
    def log(self):
        """Without the fields that would bury the messages in a failure."""
        records = map(json.loads, re.findall(r"^{\"message.*}$", super().log, re.MULTILINE))
        return "\n".join(f"{r['name']}: {r['message']}" for r in records)

    @property
    def report_parts(self):
        return self.cloud.report_parts[self.room_sid]

    @property
    def deliveries(self):
        counts = {what: len(self.noted(what)) for what in ("close", "on_session_end", "billing")}
        return counts | {"report": self.reports, "outcome": self.outcomes}

    def history(self, kind):
        """The items of this type in the session report that was uploaded."""
        items = json.loads(self.report_parts["chat_history"])["items"]
        return [item for item in items if item["type"] == kind]

    @property
    def messages(self):
        return [(item["role"], item["content"][0]) for item in self.history("message")]

    async def reach(self, what, condition=None, seconds=PATIENCE):
        """Wait for the condition, or else for the job to note `what`.

        Raises no AssertionError, so `--confirm` cannot take a missed fault for the defect.
        """
        if not await until(condition or (lambda: self.noted(what)), seconds):
            raise RuntimeError(f"never reached: {what}\n{self.log}")

    async def hear(self, words):
        """Wait until the agent has said `words`, and is listening again."""
        await self.reach(f"the transcript of {words!r}", lambda: words in self.room.transcript)
        await self.reach("the end of a reply", lambda: self.noted("agent")[-1] == "listening")

    async def start_speaking(self):
        before = self.noted("caller").count("speaking")
        self.room.others["caller"].speaking = True
        await self.reach("speech", lambda: self.noted("caller").count("speaking") > before)

    async def speak(self):
        await self.start_speaking()
        await asyncio.sleep(0.5)  # the length of the utterance
        self.room.others["caller"].speaking = False

    async def hear_audio_since(self, heard):
        await self.reach("the agent's audio", lambda: self.room.heard > heard + 0.2)

    async def cue(self, name):
        await self.room.set_metadata(name)

    async def hang_up(self):
        before = len(self.noted("caller left at"))  # it seems to leave in a full reconnect too
        await self.room.leave("caller")
        await self.reach("the hang-up", lambda: len(self.noted("caller left at")) > before)

    def assert_paid(self):
        results = [(r["output"], r["is_error"]) for r in self.history("function_call_output")]
        assert len(self.noted("paid")) == 1, self.log
        assert results[-1:] == [("Paid, receipt 42.", False)], self.log

    async def assert_left_the_room(self):
        await until(lambda: self.room.seen["leave"], PATIENCE)  # a webhook may still be on its way
        assert self.room.seen["leave"] == 1

    async def assert_closes(self, reason, within=PATIENCE):
        await until(lambda: self.noted("close"), within)
        assert self.noted("close") == [reason], self.log

    async def assert_ends_and_delivers(self, *, sessions=1, within=PATIENCE):
        await self.ends_within(within)
        assert self.status == "JS_SUCCESS", self.log
        await self.assert_delivered(sessions=sessions)

    async def assert_delivered(self, *, sessions=1):
        expected = {"close": sessions, "on_session_end": 1, "billing": 1}
        expected |= dict.fromkeys(("report", "outcome"), min(sessions, 1))
        assert self.deliveries == expected, self.log
        [pid] = self.noted("pid")
        assert await until(lambda: not psutil.pid_exists(pid), PATIENCE), self.log
        assert "killing process" not in self.log
