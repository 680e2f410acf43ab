"""The clock runs while a reply is owed and neither side is speaking.

Audio sets it back to zero. The caller's "hello?" only stops it, so that what is said into a silence
does not hide that silence.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from livekit.agents.voice.agent_activity import AgentActivity

from ...aio.waiting import Task
from ...runtime import metrics, settings
from ...runtime.logs import guard
from ..call import Call
from ..playout import Playout, playout_of
from ..record import Record
from ..stall import Cause, Stall
from . import causes, owed
from .causes import Culprit
from .deafness import Deafness, Tries
from .due import Due, Lost

BREATH = 2.0
"""A caller who goes on sooner than this had not finished."""
TRANSCRIPT_WAIT = 5.0
"""Speech that has not become a turn in this time was noise."""
UNANSWERED = 4.0
"""A caller who speaks again or hangs up after this long has had no answer."""
LOOK_AGAIN = 1.0
"""While a reply is owed and the time of the next stall cannot be known."""
SHORTEST_TIMER = 0.01


@dataclass
class _Wait:
    """One silence, which lasts until the caller hears something or nothing more is owed."""

    earlier: float = 0.0
    """The stretches before the caller last spoke."""
    reported: Cause | None = None
    work: set[Task] = field(default_factory=set)
    """What was running when the caller last spoke."""


class Clock(Due):
    """One for each `start()` of a session."""

    def __init__(self, call: Call) -> None:
        super().__init__(call.session)
        self._call, self._record = call, call.part(Record)
        self.on_owed: Callable[[], object] = lambda: None
        """Called whenever `is_timing_a_wait` may have become true."""
        self.on_stall: Callable[[Stall], object] = lambda _: None
        self.deafness = Deafness(self.session, self._suspect_the_stt)
        self._turn_ended_at = -math.inf
        """Of the latest turn, while anything is owed."""

        self._wait = _Wait()
        self._since: float | None = None
        """When the present stretch of silence began, or will. None while the clock is stopped."""
        self._measured = False
        """This turn's dead air has been recorded."""
        self._nobody_there = self._closed = False
        self._caller_stopped_at = -math.inf
        """`inf` while they speak, and `-inf` once that has become a turn."""
        self._playout: Playout | None = None
        """That of the output last heard, which plays on if the session is given another."""
        self._heard_until = -math.inf

        self._loop = asyncio.get_running_loop()
        # Callbacks get the job's context, and not that of whichever reply set the timer.
        self._context = contextvars.copy_context()
        self._timer: asyncio.TimerHandle | None = None
        self._timeout = settings.stall_timeout()

    @property
    def is_running(self) -> bool:
        return self._since is not None

    @property
    def is_timing_a_wait(self) -> bool:
        return self.is_running and self._is_certain()

    def waited(self) -> float:
        """The silence so far, if the caller is surely waiting in it at this moment."""
        self._note_audio()
        if self._since is None or self._since >= (now := self._loop.time()):
            return 0.0
        is_waiting = self._is_owed() and self._is_certain() and not self._is_deliberate()
        return self._silence(now) if is_waiting else 0.0

    def turn_is_unanswered(self) -> bool:
        output = self.session.output.audio
        return output is not None and playout_of(output).started_at < self._turn_ended_at

    # What happens in the session

    def review(self) -> None:
        """Something has begun or ended."""
        if self._closed or self._caller_stopped_at == math.inf:
            return
        if not self._is_owed():
            if self._since is not None:
                self._settle()
            return
        if self._since is None:
            self._start()
        elif self._wait.reported:
            self._note_audio()
        if self._timer is None and not self._wait.reported:
            self._set_timer()
        self.on_owed()

    def review_safely(self, _: object = None) -> None:
        with guard("watching for stalls"):
            self.review()

    def _review_unless_timed(self) -> None:
        """Something has begun. That cannot stop the clock, and its end is reviewed in turn."""
        if self._timer is None or self._wait.reported:
            self.review()

    def agent_began(self) -> None:
        if activity := self.session._activity:
            owed.end_greeting(activity)
        if self._since is not None:
            self._note_audio()
            self._review_unless_timed()

    def caller_began(self) -> None:
        self.deafness.sound_began()
        self._note_audio()
        if self._since is not None and (activity := self.session._activity):
            work = {*activity._speech_tasks, *self.handoffs} - {activity._on_enter_task}
            still_stuck = not work.isdisjoint(self._wait.work)
            stretch = self._loop.time() - self._since
            is_doubtful = self.lost is not None and not self.lost.is_certain
            if (stretch >= BREATH or still_stuck) and not (is_doubtful or self._is_deliberate()):
                self._wait.earlier += max(0.0, stretch)
            self._wait.work = work
        self._stop()
        self._caller_stopped_at, self.server_owes = math.inf, None

    def caller_stopped(self) -> None:
        if self._caller_stopped_at == math.inf:
            self._caller_stopped_at = self._loop.time()
            self.deafness.sound_ended()
            self.review()

    def turn_ended(self, activity: AgentActivity) -> None:
        """The caller has finished, and the session has taken the turn."""
        owed.end_greeting(activity)
        self._note_audio()
        self._count_if_unanswered(self._wait.earlier)
        self.lost, self._measured = None, False
        self._turn_ended_at = self._loop.time()
        self._review_unless_timed()
        if self._caller_stopped_at < math.inf:
            self._caller_stopped_at = -math.inf
        self.on_owed()

    def lose(self, lost: Lost) -> None:
        """Unless another speech, such as an error handler's, takes its place."""
        activity = self.session._activity
        others = (s for s in owed.speeches(activity) if s is not lost.speech) if activity else ()
        if (
            not self._closed
            and owed.may_speak(self.session)
            and all(speech.interrupted for speech in others)
        ):
            self._note_audio()
            self.lost = lost
            self._note_outage()

    def stt_answered(self) -> None:
        self.deafness.forget()
        self.forget_noise()
        if self.lost and self.lost.culprit.cause == "stt":
            self.lost = None
            self.review()

    def note_stt_test(self, *, is_deaf: bool) -> None:
        """One that passes may still be deaf on the session's connection, so a stall stays due."""
        if (tries := self.deafness.tries) and is_deaf:
            tries.is_proven = True
            self._suspect_the_stt(tries)
        elif self.lost:
            self.lost.is_certain = False
            self._note_outage()
            if not (tries and tries.are_suspect):
                self.forget_noise()

    def forget_noise(self) -> None:
        """The call has moved on from a sound that got no words."""
        if self.lost and self.lost.may_be_noise:
            self._stop()
            self.lost, self._wait, self._record.in_outage = None, _Wait(), False
            self.review()

    def close(self) -> None:
        """A caller who hangs up in the silence has sat through it."""
        self._closed = True
        self._note_audio()
        now = self._loop.time()
        if self._silence(now) and self.session.output.audio_enabled and not self._nobody_there:
            self._measure(now)
        self._count_if_unanswered(self._silence(now))
        self.deafness.forget()
        self._stop()

    # Turns that get nothing

    def _suspect_the_stt(self, tries: Tries) -> None:
        activity = self.session._activity
        if self._closed or activity is None or activity.stt is None:
            return
        if tries.are_telling:
            self._count_unanswered(tries.count - tries.reported)
            tries.reported = tries.count
        now = self._loop.time()
        self._wait.earlier += max(0.0, now - tries.quiet_since - self._silence(now))
        self._cancel_timer()
        self.lose(
            Lost(Culprit("stt", activity.stt.label, None, tries.error), None, tries.are_telling)
        )
        self.review()

    def _count_if_unanswered(self, waited: float) -> None:
        was_kept_waiting = self.lost is not None or waited >= UNANSWERED
        if was_kept_waiting and self.turn_is_unanswered() and not causes.running_tools(self._call):
            self._count_unanswered(1)

    def _count_unanswered(self, turns: int) -> None:
        self._record.unanswered_turns += turns
        metrics.UNANSWERED_TURNS.record(turns)

    def _note_outage(self) -> None:
        self._record.in_outage = self._wait.reported not in (None, "tool") and self._is_certain()

    # The clock

    def _expects_a_turn(self) -> bool:
        return self._loop.time() <= self._caller_stopped_at + TRANSCRIPT_WAIT

    def _start(self) -> None:
        if not self._expects_a_turn():
            self._end_wait()
        self._since = self._loop.time()
        self._nobody_there = owed.caller_is_absent(self.session)
        self._note_audio()

    def _stop(self) -> None:
        self._since = None
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _settle(self) -> None:
        """Nothing is owed. If the caller has cut a reply off, the next turn takes its silence."""
        self._note_audio()
        if not (self._wait.earlier and self._expects_a_turn()):
            self._end_wait()
        self._stop()
        self.lost = self.server_owes = None
        self._turn_ended_at = -math.inf

    def _end_wait(self) -> None:
        """With no audio, and of no interest unless the caller was kept waiting."""
        if self._wait.reported or self._wait.earlier:
            self._measure(self._loop.time())
        self._wait, self._measured = _Wait(work=self._wait.work), False
        self._record.in_outage = False

    def _silence(self, until: float) -> float:
        return self._wait.earlier + (0.0 if self._since is None else max(0.0, until - self._since))

    def _measure(self, until: float) -> None:
        if not (self._measured or (self.lost and self.lost.may_be_noise)):
            self._measured = True
            self._record.dead_air.append(silence := self._silence(until))
            metrics.DEAD_AIR.record(silence)

    def _note_audio(self) -> None:
        """Catch up with what the output has played. Nothing is done as each frame passes."""
        if self._since is None:
            return
        output = self.session.output.audio
        present = playout_of(output) if output else None
        for playout in (present,) if present is self._playout else (self._playout, present):
            if playout is None:
                continue
            if (until := playout.audible_until()) > self._heard_until:
                if self._wait.earlier or playout.started_at >= min(self._since, self._loop.time()):
                    self._measure(playout.started_at)
                if self.lost and playout.started_at >= self.lost.at:  # not just that reply's start
                    self.lost = None
                self._wait, self._playout = _Wait(), playout
                self._record.in_outage = False
            if playout is self._playout:  # an interruption brings the end forward
                if until > self._since or self._since == self._heard_until:
                    self._since = until
                self._heard_until = until

    def _set_timer(self, latest: float = math.inf) -> None:
        assert self._since is not None
        now = self._loop.time()
        # Not at the end of queued audio, which an interruption may bring forward.
        due = min(self._since, now) + self._timeout - self._wait.earlier
        if self._wait.reported or (self._since >= now and self._heard_until >= now):
            due = now + max(self._timeout, LOOK_AGAIN)
        due = min(due, latest, now + LOOK_AGAIN if self._nobody_there else math.inf)
        if due < math.inf:
            due = max(due, now + SHORTEST_TIMER)
            self._timer = self._loop.call_at(due, self._on_timer, due, context=self._context)

    def _on_timer(self, due: float) -> None:
        self._timer = None
        with guard("looking for a stall"):
            self._check(due)

    def _check(self, due: float) -> None:
        if not self._is_owed():
            self._settle()
            return
        now = self._loop.time()
        self._note_audio()
        if self._nobody_there or self._is_deliberate():
            self._since = max(now, self._heard_until)
            self._nobody_there = owed.caller_is_absent(self.session)
            self._set_timer(now + LOOK_AGAIN)
            return
        silence = self._silence(now)
        # A timer may fire a rounding error early.
        stall = None
        if not self._wait.reported and silence > 0 and silence + 1e-3 >= self._timeout:
            # A late timer: whatever held the loop has ended, and others would get the blame.
            culprit = causes.BLOCKED_LOOP if now - due > LOOK_AGAIN else self.culprit()
            stall = Stall(culprit.cause, culprit.name, silence, culprit.location, culprit.error)
            self._wait.reported = stall.cause
            self._record.stalls.append(stall)
            self._note_outage()
        activity = self.session._activity
        # Once reported, only a reply that is still under way can be heard again unannounced.
        if not self._wait.reported or (activity and activity._current_speech):
            self._set_timer()
        if stall:
            self.on_stall(stall)
