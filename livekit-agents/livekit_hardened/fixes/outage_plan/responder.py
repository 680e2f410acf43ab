"""Follows the plan in one call. Its task runs only while the caller waits or the call ends."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence

from livekit import rtc
from livekit.agents import CloseReason

from ...aio.waiting import Task, now, wait_until
from ...runtime.logs import guard, logger
from ...session import silence
from ...session.api import teardown_budget
from ...session.call import Call
from ...session.outage_plan import OutagePlan, Planned
from ...session.ownership import spawn_for
from ...session.playout import playout_of
from ...session.record import Record
from ...session.silence import causes, owed
from ...session.silence.clock import BREATH
from ...session.silence.due import Lost
from ...session.state import state_of
from ...session.tasks import Role
from . import aside, line
from .phrases import Name, Phrases, is_heard_by
from .second_try import SecondTry, has_repeatable_model

LOOK_EVERY = 0.25
TEST_EVERY = 60.0
"""An STT that has passed is not tried again this soon, for a mere cough."""
BEAT = 0.5
"""Before the apology, so that it does not tread on the last words of either side."""
CALLER_TAKES = 10.0
"""To join, answer or reconnect, when the call has failed before they could hear of it."""
LAST_TRY = 3.0
"""For either side to go on or stop, and for an apology that is not ready."""


class Responder:
    def __init__(self, call: Call) -> None:
        self.second_try = SecondTry(call)
        self._call, self._session, self._record = call, call.session, call.part(Record)
        self._clock = silence.start(call)
        self._clock.on_owed = self.watch
        self._clock.deafness.can_be_tested = self._can_test_stt
        self._context = contextvars.copy_context()  # the job's, and not a reply's
        self._phrases: Phrases | None = None
        self._task: Task | None = None
        self._is_ending = False
        self._held_at = -math.inf
        self._excused = 0.0
        """How much of the present silence was spent on the application's work."""
        self.provider_failed_at = self._stt_passed_at = -math.inf
        self._tested: Lost | None = None

    @property
    def plan(self) -> OutagePlan | None:
        return state_of(self._session).part(Planned).plan

    def prepare(self, *, again: bool = False, is_needed: bool = False) -> None:
        output = self._session.output
        if (plan := self.plan) and output.audio and not self._call.closing:
            if self._phrases is None or self._phrases.plan != plan:
                self._cancel_phrases()
                self._phrases = Phrases(self._call, plan)
            self._context.copy().run(self._phrases.prepare, again=again, is_needed=is_needed)

    def watch(self) -> None:
        is_idle = self._task is None or self._task.done()
        if (
            is_idle
            and self.plan
            and (self._is_ending or self._clock.is_timing_a_wait or self._clock.lost)
        ):
            adoption = self._call, Role.PROBE, "the outage plan"
            self._task = self._context.copy().run(spawn_for, adoption, self._run())

    async def end(self, *, has_failed: bool) -> None:
        """Before each request for the close. Any but the one for an error cuts the plan short."""
        if has_failed and self.plan:
            self._is_ending = True
            self.watch()
        elif self._task is not None:
            self._task.cancel()
        if self._is_ending and self._task is not None:  # so the error's request stays the first
            await wait_until([self._task])
        self._cancel_phrases()

    def _cancel_phrases(self) -> None:
        if self._phrases is not None:
            self._phrases.cancel()

    async def _run(self) -> None:
        with guard("following the outage plan"):
            await self._keep_company()
        if self._is_ending and (plan := self.plan):
            await asyncio.sleep(BEAT)
            with guard("waiting for a call's work"):
                await self._let_work_end(plan)
            with self._agent_silenced():
                with guard("apologising"):
                    await self._apologise()
                with guard("hanging up"):
                    await line.release(
                        self._session, plan.transfer_to, self._record.plan_steps.append
                    )

    # While the caller waits

    async def _keep_company(self) -> None:
        quiet_since = now()
        while not self._is_ending:
            await asyncio.sleep(LOOK_EVERY)
            if (lost := self._clock.lost) and self.plan and not self._is_ending:
                await self._look_into(lost)
            if self._is_ending or not (plan := self.plan) or not self._clock.is_timing_a_wait:
                return
            if waited := self._clock.waited():
                await self._respond(plan, waited, quiet=min(waited, now() - quiet_since))
            else:
                quiet_since = now()

    async def _look_into(self, lost: Lost) -> None:
        if self._clock.is_running and self.second_try.make(lost):
            self._record.plan_steps.append("retry")
        if lost.culprit.cause != "stt" or self._clock.deafness.is_proven or lost is self._tested:
            return
        self._tested = lost
        is_deaf = await self._stt_is_deaf(lost)
        if self._clock.lost and self._clock.lost.culprit.cause == "stt":
            self._clock.note_stt_test(is_deaf=is_deaf)
            self._tested = self._clock.lost

    async def _respond(self, plan: OutagePlan, waited: float, *, quiet: float) -> None:
        """`quiet` is the part of the wait since either side last made a sound."""
        self._excused = waited if self._may_be_at_work(waited) else min(self._excused, waited)
        left = plan.give_up_after - (waited - self._excused)
        # A caller who has waited, and has just spoken again, may yet be answered at once.
        has_waited_before = waited - quiet >= plan.hold_after
        is_hold_due = quiet >= plan.hold_after or (has_waited_before and quiet >= BREATH)
        lost = None if self._clock.turn_is_unanswered() else self._clock.lost
        if left <= 0 and lost and self.second_try.is_lone_failure(lost):
            lost.is_certain = False  # the provider may be well, and the caller only quiet
        elif left <= 0 and quiet >= min(BREATH, plan.give_up_after):
            logger.error("the caller has had no answer for %.0f s; ending the call", waited)
            self._record.in_outage = self._is_ending = True
            self._session._closing_task = None  # upstream keeps that of an earlier call
            self._session._close_soon(reason=CloseReason.ERROR)
        elif is_hold_due and left > BREATH:
            await self._hold(plan)

    def _may_be_at_work(self, waited: float) -> bool:
        """A payment can be in a tool, a hook, a node, or a model that runs tools of its own."""
        if causes.running_tools(self._call):
            return True
        if not BREATH <= waited < teardown_budget(self._session).finish:
            return False
        culprit, activity = self._clock.culprit(), self._session._activity
        if culprit.error:
            return False
        if culprit.cause == "llm" and activity and not has_repeatable_model(activity):
            return self.provider_failed_at < now() - waited
        return culprit.cause in ("hook", "node")

    def _test_phrase(self) -> Sequence[rtc.AudioFrame] | None:
        return self._phrases.with_words() if self._phrases else None

    def _can_test_stt(self) -> bool:
        is_rested = now() >= self._stt_passed_at + TEST_EVERY
        return is_rested and self.plan is not None and self._test_phrase() is not None

    async def _stt_is_deaf(self, lost: Lost) -> bool:
        """Sounds that got no words may be noise, so the STT is tried on one of our phrases."""
        activity, phrase = self._session._activity, self._test_phrase()
        if phrase and activity and activity.stt:
            with contextlib.suppress(Exception):  # a refusal may be a limit on connections
                if is_heard := await is_heard_by(activity.stt, phrase):
                    self._stt_passed_at = now()
                return not is_heard
        return self._clock.deafness.error is not None or lost.culprit.error is not None

    async def _hold(self, plan: OutagePlan) -> None:
        if plan.hold is not None and now() >= self._held_at + plan.hold_every:
            self._held_at = now()
            await self._say("hold")

    async def _say(self, name: Name) -> None:
        output = self._session.output
        if not (output.audio and output.audio_enabled and self._phrases):
            return
        if name not in self._phrases.audio:
            self.prepare(is_needed=True)
        elif await aside.play(output.audio, self._phrases.audio[name]):
            self._record.plan_steps.append(name)

    # When the call cannot go on

    async def _let_work_end(self, plan: OutagePlan) -> None:
        """A hang-up ends the job, and would cut a tool. The caller may yet hear its result."""
        session, began, tool_ran_at = self._session, now(), -math.inf
        while now() < began + teardown_budget(session).finish:
            activity, output = session._activity, session.output.audio
            heard_at = playout_of(output).audible_until() if output else -math.inf
            if causes.running_tools(self._call):
                tool_ran_at = now()
                if now() >= max(heard_at, began) + plan.hold_after:
                    await self._hold(plan)
            elif owed.caller_is_absent(session):
                if now() >= began + CALLER_TAKES:
                    return
            else:
                is_replying = activity is not None and owed.has_speech(activity)
                agent_goes_on = is_replying and now() < max(heard_at, tool_ran_at) + LAST_TRY
                caller_goes_on = session.user_state == "speaking" and now() < began + LAST_TRY
                if not (agent_goes_on or caller_goes_on):
                    return
            await asyncio.sleep(LOOK_EVERY)

    @contextlib.contextmanager
    def _agent_silenced(self) -> Iterator[None]:
        """No reply is played, and so no tool begins."""

        def interrupt() -> None:
            with contextlib.suppress(Exception):  # a realtime model that is down may raise
                self._session.interrupt(force=True)

        if activity := self._session._activity:
            activity._pause_authorization()
        interrupt()
        try:
            yield
        finally:
            interrupt()
            if activity:
                activity._resume_authorization()  # `on_exit` may speak

    async def _apologise(self) -> None:
        if owed.caller_is_absent(self._session):
            return
        self.prepare(is_needed=True)
        phrases, latest = self._phrases, now() + LAST_TRY
        while now() < latest and phrases and phrases.task:
            is_coming = "apology" not in phrases.audio and not phrases.task.done()
            if not is_coming and self._session.current_speech is None:
                break
            await asyncio.sleep(0.05)
        if output := self._session.output.audio:
            output.resume()  # upstream pauses it when the caller speaks
        await self._say("apology")
