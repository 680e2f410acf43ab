"""Times the silence in which a caller waits for a reply.

The clock runs while a reply is owed and neither side is speaking. Audio sets it back to zero. The
caller's "hello?" only stops it, so that what is said into a silence does not hide that silence.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
from typing import Any

from livekit.agents import AgentSession
from livekit.agents.voice.agent_activity import AgentActivity

from ...aio.waiting import Task
from ...runtime import metrics, settings
from ...runtime.logs import guard, log_own_error
from ...session.playout import Playout, playout_of
from ...session.stall import Stall
from . import causes, owed
from .causes import Culprit
from .report import report

BREATH = 2.0
"""A caller who goes on sooner than this had not finished."""
TRANSCRIPT_WAIT = 5.0
"""Speech that has not become a turn in this time was noise."""
LOOK_AGAIN = 1.0
"""While a reply is owed and the time of the next stall cannot be known."""
SHORTEST_TIMER = 0.01


class StallClock:
    """One for each `start()` of a session."""

    def __init__(self, session: AgentSession[Any]) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        # Callbacks get the job's context, and not that of whichever reply set the timer.
        self._context = contextvars.copy_context()
        self.closed = False
        self.handoffs: list[Task] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timeout, self._due = settings.stall_timeout(), math.inf
        self._playout: Playout | None = None
        """That of the output last heard, which plays on if the session is given another."""
        self._heard_until = -math.inf

        self._since: float | None = None
        """When the present stretch of silence began, or will. None while the clock is stopped."""
        self._earlier = 0.0
        """The stretches before the caller last spoke."""
        self._reported = False
        self._measured = False
        """This turn's dead air has been recorded."""
        self._nobody_there = False

        self._caller_speaks = False
        self._turn_expected_until = -math.inf
        self._work_when_caller_spoke: set[Task] = set()
        self._failure: Culprit | None = None
        """A reply has failed, so it is still owed though nothing is running."""
        self._failed_at = -math.inf
        self._server_owes: AgentActivity | None = None
        """Its realtime model should reply unasked, so nothing is running here either."""
        self.reply_has_begun = False
        """Since the realtime model last said that the caller had begun."""

    # What happens in the session

    def review(self) -> None:
        """Something has begun or ended."""
        if self.closed or self._caller_speaks:
            return
        if not self._is_owed():
            if self._since is not None:
                self._settle()
            return
        if self._since is None:
            self._start()
        elif self._reported:
            self._note_audio()
        if self._timer is None and not self._reported:
            self._set_timer()

    def review_after(self, _: Task) -> None:
        """A done callback."""
        with guard("watching for stalls"):
            self.review()

    def _review_unless_timed(self) -> None:
        """Something has begun. That cannot stop the clock, and its end is reviewed in turn."""
        if self._timer is None or self._reported:
            self.review()

    def agent_began(self) -> None:
        if activity := self._session._activity:
            owed.end_greeting(activity)
        if self._since is not None:
            self._note_audio()
            self._review_unless_timed()

    def caller_began(self) -> None:
        activity = self._session._activity
        if self._since is not None and activity is not None:
            self._note_audio()
            work = {*activity._speech_tasks, *self.handoffs} - {activity._on_enter_task}
            still_stuck = not work.isdisjoint(self._work_when_caller_spoke)
            stretch = self._loop.time() - self._since
            if (stretch >= BREATH or still_stuck) and not self._is_deliberate():
                self._earlier += max(0.0, stretch)
            self._work_when_caller_spoke = work
        self._stop()
        self._caller_speaks, self._server_owes = True, None

    def caller_stopped(self) -> None:
        if self._caller_speaks:
            self._caller_speaks = False
            self._turn_expected_until = self._loop.time() + TRANSCRIPT_WAIT
            self.review()

    def turn_ended(self, activity: AgentActivity) -> None:
        """The caller has finished, and the session has taken the turn."""
        owed.end_greeting(activity)
        if self._since is not None:
            self._note_audio()
        self._failure, self._measured = None, False
        self._review_unless_timed()
        self._turn_expected_until = -math.inf

    def reply_failed(self, culprit: Culprit) -> None:
        if self._since is not None:
            self._failure, self._failed_at = culprit, self._loop.time()

    def expect_from_server(self, activity: AgentActivity | None) -> None:
        self._server_owes = activity

    def close(self) -> None:
        """A caller who hangs up in the silence has sat through it."""
        if self.closed:
            return
        self.closed = True
        if self._since is not None:
            self._note_audio()
        now = self._loop.time()
        if self._silence(now) and self._session.output.audio_enabled and not self._nobody_there:
            self._measure(now)
        self._stop()
        self._forget()

    # The clock

    def _is_owed(self) -> bool:
        session, activity = self._session, self._session._activity
        is_due = self._failure or (self.handoffs and self._is_handing_off())
        if not is_due and activity is not None:
            is_due = (
                owed.is_replying(activity)
                or owed.turn_detection(activity) is not None
                or self._server_owes is activity
            )
        return bool(is_due) and owed.may_speak(session)

    def _is_handing_off(self) -> bool:
        # Without the lock, a handoff only waits for `on_enter`.
        return bool(self.handoffs) and self._session._activity_lock.locked()

    def _is_deliberate(self) -> bool:
        """Nobody is there yet, the caller is being given time to go on, or the reply is paused."""
        activity, output = self._session._activity, self._session.output.audio
        if owed.caller_is_absent(self._session):
            return True
        if activity is None or output is None or owed.turn_hook(activity):
            return False
        paused = playout_of(output).paused_at is not None and activity._current_speech is not None
        if not paused and (owed.is_replying(activity) or not owed.turn_detection(activity)):
            return False
        return not self._is_handing_off() and causes.in_turn_detector(activity) is None

    def _start(self) -> None:
        now = self._loop.time()
        if now > self._turn_expected_until:
            self._end_silence()
        self._since = now
        self._nobody_there = owed.caller_is_absent(self._session)
        self._note_audio()

    def _stop(self) -> None:
        self._since = None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _settle(self) -> None:
        """Nothing is owed. If the caller has cut a reply off, the next turn takes its silence."""
        if self._session._closing:
            self.close()
            return
        self._note_audio()
        if not self._earlier or self._loop.time() > self._turn_expected_until:
            self._end_silence()
        self._stop()
        self._forget()

    def _end_silence(self) -> None:
        """With no audio, and of no interest unless the caller was kept waiting."""
        if self._reported or self._earlier:
            self._measure(self._loop.time())
        self._earlier, self._reported, self._measured = 0.0, False, False

    def _forget(self) -> None:
        self._failure = self._server_owes = None
        self._work_when_caller_spoke = set()

    def _silence(self, until: float) -> float:
        return self._earlier + (0.0 if self._since is None else max(0.0, until - self._since))

    def _measure(self, until: float) -> None:
        if not self._measured:
            self._measured = True
            metrics.DEAD_AIR.record(self._silence(until))

    def _note_audio(self) -> None:
        """Catch up with what the output has played. Nothing is done as each frame passes."""
        assert self._since is not None
        output = self._session.output.audio
        present = playout_of(output) if output else None
        for playout in (present,) if present is self._playout else (self._playout, present):
            if playout is None:
                continue
            if (until := playout.audible_until()) > self._heard_until:
                if self._earlier or playout.started_at >= min(self._since, self._loop.time()):
                    self._measure(playout.started_at)
                if playout.started_at >= self._failed_at:  # not just the start of that reply
                    self._failure = None
                self._earlier, self._reported, self._playout = 0.0, False, playout
            if playout is self._playout:  # an interruption brings the end forward
                if until > self._since or self._since == self._heard_until:
                    self._since = until
                self._heard_until = until

    def _set_timer(self, latest: float = math.inf) -> None:
        assert self._since is not None
        now = self._loop.time()
        # Not at the end of queued audio, which an interruption may bring forward.
        due = min(self._since, now) + self._timeout - self._earlier
        if self._reported or (self._since >= now and self._heard_until >= now):
            due = now + max(self._timeout, LOOK_AGAIN)
        due = min(due, latest, now + LOOK_AGAIN if self._nobody_there else math.inf)
        if due < math.inf:
            self._due = max(due, now + SHORTEST_TIMER)
            self._timer = self._loop.call_at(self._due, self._on_timer, context=self._context)

    def _on_timer(self) -> None:
        self._timer = None
        with guard("looking for a stall"):
            self._check()

    def _check(self) -> None:
        if not self._is_owed():
            self._settle()
            return
        now = self._loop.time()
        self._note_audio()
        if self._nobody_there or self._is_deliberate():
            self._since = max(now, self._heard_until)
            self._nobody_there = owed.caller_is_absent(self._session)
            self._set_timer(now + LOOK_AGAIN)
            return
        silence = self._silence(now)
        # A timer may fire a rounding error early.
        is_new = not self._reported and silence > 0 and silence + 1e-3 >= self._timeout
        culprit = self._culprit(late_by=now - self._due) if is_new else None
        self._reported |= is_new
        activity = self._session._activity
        # Once reported, only a reply that is still under way can be heard again unannounced.
        if not self._reported or (activity and activity._current_speech):
            self._set_timer()
        if culprit:
            cause, name, location, error = culprit
            report(self._session, Stall(cause, name, silence, location, error))

    def _culprit(self, *, late_by: float) -> Culprit:
        if late_by > LOOK_AGAIN:  # whatever held the loop has ended, and others would get the blame
            return Culprit("event_loop", "a blocked event loop")
        try:
            handoffs = self.handoffs if self._is_handing_off() else []
            culprit = causes.find(self._session, handoffs) or self._failure
            if culprit is None and self._server_owes:
                culprit = causes.realtime_model(self._server_owes)
        except Exception:
            log_own_error("naming a stall")
            culprit = None
        return culprit or causes.UNKNOWN
