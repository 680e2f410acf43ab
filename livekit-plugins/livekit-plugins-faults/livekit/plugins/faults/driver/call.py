"""The test's side of a call."""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from livekit import rtc
from livekit.agents import Agent, AgentServer, AgentSession, ChatContext, JobContext, WorkerOptions

from livekit_hardened import CloseReport, close_report

from ..script import Faults
from .api import Phone
from .breakage import HOWS, Breakage, Fault, How, check_how
from .ear import now
from .fault_sweep import Choice, FaultSweep, sweep_faults
from .line import UTTERANCE_SECONDS, Line
from .model import Reply
from .moments import Cue
from .problems import CallIsOver, Problem
from .server import ROOM, Ending
from .stage import App, Options, Stage
from .sweep import Script, Step, sweep
from .turn import Turn

_TURN = "on_user_turn_completed"
_KEYS = "0123456789*#ABCD"  # in the order of their codes
_KEY_SECONDS = 0.2


class Call:
    """One offline call to an agent or an entrypoint. Use it with `async with`, or `sweep` it.

    Leaving the block hangs up. It raises `AssertionError` if the script did not happen as written,
    a turn got no reply, work was lost, something leaked, the application raised, or the close
    outlasted `drain`.
    """

    def __init__(
        self,
        app: App,
        *,
        greeting: Reply | None = None,
        metadata: str = "",
        caller_attributes: Mapping[str, str] | None = None,
        room_metadata: str = "",
        outbound: bool = False,
        ring: float = 0.0,
        answers: bool = True,
        max_dead_air: float | None = None,
        session_options: Mapping[str, Any] | None = None,
        keep: Sequence[type] = (),
        allow: Sequence[str] = (),
        grace: float = 5.0,
        timeout: float = 120.0,
        virtual_time: bool = True,
        network: bool = False,
    ) -> None:
        """
        Args:
            app: An `AgentServer` or an entrypoint; or an `Agent`, or a function that makes one.
            greeting: The model's first reply, for an agent that generates its greeting.
            metadata: The job's metadata.
            caller_attributes: The caller's attributes. Any `sip.*` makes a SIP participant.
            room_metadata: The room's metadata.
            outbound: The room starts empty, and the first number dialled is the caller.
            ring: Seconds for which that number rings. Past the dial's own limit, it fails.
            answers: Whether the caller then answers, or declines.
            max_dead_air: A longer silence than this, in seconds, is a problem.
            session_options: For an agent, arguments for its `AgentSession`, such as `userdata`.
            keep: Provider classes that are to run for real.
            allow: A problem whose text contains one of these does not fail the test.
            grace: Seconds from the hang-up until the room closes. For an agent, seconds after
                the close within which the application's tasks must end.
            timeout: Seconds that the caller waits for the agent, and the test for a job's end.
                A session with no job has twice that to close.
            virtual_time: Skip ahead whenever only a timer can end a wait.
            network: Let the application reach other machines.
        """
        if not (callable(app) or isinstance(app, (Agent, AgentServer, WorkerOptions))):
            raise TypeError(f"app must be an AgentServer, an entrypoint or an Agent, not {app!r}")
        if not outbound and (ring or not answers):
            raise ValueError("ring and answers need outbound=True")
        if not ring >= 0 or (max_dead_air is not None and not max_dead_air > 0):
            raise ValueError("ring is 0 or more seconds, and max_dead_air more than 0")
        options = Options(
            metadata=metadata,
            caller_attributes=caller_attributes or {},
            room_metadata=room_metadata,
            phone=Phone(ring, answers) if outbound else None,
            max_dead_air=max_dead_air,
            session_options=session_options or {},
            keep=keep,
            allow=[allow] if isinstance(allow, str) else allow,
            grace=grace,
            timeout=timeout,
            virtual_time=virtual_time,
            network=network,
        )
        self._use(Stage(app, options, Faults()), greeting)
        if self._stage.job is None and (metadata or room_metadata or caller_attributes or outbound):
            raise ValueError(
                "metadata, room_metadata, caller_attributes and outbound need an entrypoint"
            )
        if self._stage.job is not None and session_options:
            raise ValueError("session_options is for an agent: an entrypoint builds its session")

    def _use(self, stage: Stage, greeting: Reply | None = None) -> None:
        self._stage, self._greeting = stage, greeting
        self.faults = stage.faults
        """Breaks the call's providers, its room and the server's API, and your own points."""
        self.dead_air: list[float] = []
        """For each `say` or `press`, the longest silence before the agent had finished. `inf` if
        it gave no reply."""
        self.greeting_dead_air: float | None = None
        """The same for the greeting. None if the agent had none to give."""
        self._turn: tuple[Turn, Callable[[float], None] | None] | None = None
        stage.on_hang_up.append(lambda: self._end_turn(cut_short=True))
        if greeting is not None:
            self.script(greeting)

    @classmethod
    def _on(cls, stage: Stage, greeting: Reply | None = None) -> Call:
        call = cls.__new__(cls)
        call._use(stage, greeting)
        return call

    async def __aenter__(self) -> Call:
        """Starts the application, and returns when it has finished its greeting."""
        __tracebackhide__ = True
        self._stage.launch()
        try:
            await self._hear_greeting()
        except BaseException as error:
            await self._stage.stop(gently=isinstance(error, Exception))
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        __tracebackhide__ = True
        stage = self._stage
        await stage.stop(gently=error is None or isinstance(error, Exception))
        if error is None:
            stage.note_unused_script()
            self._raise_if_any()
        elif sys.version_info >= (3, 11):  # they may be why the test's own assertion failed
            for problem in stage.problems.unallowed():
                if str(problem) not in str(error):
                    error.add_note(str(problem))

    async def say(
        self,
        words: str,
        *replies: Reply,
        until: str | None = None,
        by: str | None = None,
        expect_reply: bool = True,
    ) -> str:
        """The caller says `words`, and the model gives `replies`, one for each request.

        Returns what the caller heard, once the agent has finished or the moment `until` has come.
        `by` is the identity of another participant who speaks, such as one who was dialled.
        Unless `expect_reply` is false, it is a problem if the caller gets no reply.
        """
        __tracebackhide__ = True
        if not words.strip():
            raise ValueError("say() needs words; for silence, use wait()")
        stage = self._running_stage()
        who = by or stage.caller
        line = self._line_to(who)
        self.script(*replies)
        cue = None if until is None else stage.moments.cue(until, lambda: None)
        already, turns = len(self.heard_by(who)), stage.moments.count(_TURN)
        if listening := line.session.input.audio_enabled:
            line.microphone.begin()
        stage.moments.reach("caller speaks" if who == stage.caller else f"{who} speaks")
        await asyncio.sleep(UTTERANCE_SECONDS)
        if listening and not stage.hanging_up:
            line.microphone.say(words)

        def is_untaken() -> bool:
            return listening and stage.moments.count(_TURN) == turns and not line.close_event

        if who == stage.caller:
            expects = expect_reply and listening
            turn = Turn(stage, repr(words), expects_reply=expects, is_untaken=is_untaken)
            await self._listen(turn, self.dead_air.append, cue)
        else:
            await self._finish_step(await stage.settle(is_untaken, cue), is_untaken, cue)
        return " ".join(self.heard_by(who)[already:])

    async def press(
        self, keys: str, *replies: Reply, until: str | None = None, expect_reply: bool = True
    ) -> str:
        """The caller presses `keys`, such as "1234#". The rest is as for `say`."""
        __tracebackhide__ = True
        if not keys or set(keys) - set(_KEYS):
            raise ValueError(f"a phone has only the keys {_KEYS}, not {keys!r}")
        stage = self._running_stage()
        if (server := stage.server) is None:
            raise ValueError("keys go to a room, and an agent has none: pass an entrypoint")
        self._line_to(stage.caller, needs_audio=False)
        self.script(*replies)
        cue = None if until is None else stage.moments.cue(until, lambda: None)
        already = len(self.heard)
        stage.moments.reach("caller presses")
        for key in keys:
            await asyncio.sleep(_KEY_SECONDS)
            if caller := server.find(ROOM, stage.caller):
                server.emit(ROOM, "sip_dtmf_received", rtc.SipDTMF(_KEYS.index(key), key, caller))
        turn = Turn(stage, f"pressing {keys!r}", expects_reply=expect_reply)
        await self._listen(turn, self.dead_air.append, cue)
        return " ".join(self.heard[already:])

    def script(self, *replies: Reply) -> None:
        """Queue replies for requests that no `say` causes, such as those of `session.run()`."""
        self._stage.model.script(replies)

    async def wait(self, seconds: float = 0.0, *replies: Reply) -> None:
        """The caller is silent for `seconds`, and then until the agent has finished."""
        __tracebackhide__ = True
        stage = self._running_stage()
        self.script(*replies)
        began = now()
        await asyncio.sleep(seconds)
        await self._listen(
            Turn(stage, "the caller's silence", expects_reply=False, began=began), None
        )

    def set_room_metadata(self, metadata: str) -> None:
        """As your backend would, through the server's API."""
        if (server := self._running_stage().server) is None:
            raise ValueError("an agent has no room: pass an entrypoint")
        server.set_metadata(ROOM, metadata)

    def hang_up_at(self, moment: str) -> None:
        """Hang up when `moment` next comes. The test fails if it never does."""
        self._stage.hang_up_at(moment)

    def break_at(self, moment: str, provider: str, how: How, *, for_good: bool = False) -> None:
        """When `moment` next comes, `provider` "fails", "stalls" or "drops", once or for good.

        `provider` is such as "llm", "tts2" or "every stt". The moment "start" precedes all others.
        """
        self._stage.breakages.append(Breakage(self._stage, Fault(moment, provider, how, for_good)))

    async def hang_up(self) -> None:
        """Hang up now, and wait until the session has closed and the job has ended."""
        await self._running_stage().hang_up()

    async def sweep(
        self, script: Script, *, before: Step | None = None, check: Step | None = None
    ) -> dict[str, Call]:
        """Run `script(call)` to its end, and then again for each moment, hanging up there.

        Each run is a new call with this one's arguments. `before(call)` precedes it, to reset your
        own state or script faults, and `check(call)` follows it. Raises one `AssertionError` that
        lists every problem with its moments, or returns the calls by moment.
        """
        __tracebackhide__ = True
        return await sweep(self._replicator(), script, before, check)

    async def sweep_faults(
        self,
        script: Script,
        *,
        before: Step | None = None,
        check: Step | None = None,
        providers: str | Sequence[str] | None = None,
        how: How | Sequence[How] = HOWS,
        for_good: bool | None = None,
        moments: str | Sequence[str] | None = None,
    ) -> FaultSweep:
        """Run `script(call)` to its end, and then again for each fault that `break_at` can give.

        `before` and `check` are as for `sweep`, and the other arguments narrow it. Raises one
        `AssertionError` that lists the faults that gave a problem, or returns the calls by fault.
        """
        __tracebackhide__ = True
        hows: Sequence[How] = [how] if isinstance(how, str) else how
        for each in hows:
            check_how(each)
        choice = Choice(
            providers=[providers] if isinstance(providers, str) else providers,
            hows=hows,
            for_good=(False, True) if for_good is None else (for_good,),
            moments=[moments] if isinstance(moments, str) else moments,
        )
        return await sweep_faults(self._replicator(), script, before, check, choice)

    def _replicator(self) -> Callable[[type[Stage]], Call]:
        stage = self._stage
        if isinstance(stage.app, Agent):
            raise TypeError("a sweep needs a new agent for each call: pass its class or a function")
        scripted = len(stage.model.unasked) > (self._greeting is not None) or self.faults.unvisited
        if stage.has_begun or stage.hang_up_cues or stage.breakages or scripted:
            raise ValueError("a sweep makes new calls: script each in before=, or in the script")
        return lambda kind: self._on(kind(stage.app, stage.options, Faults()), self._greeting)

    @property
    def heard(self) -> list[str]:
        """Each reply, as far as it played to the caller."""
        return self.heard_by(self._stage.caller)

    def heard_by(self, identity: str) -> list[str]:
        return list(self._stage.ears[identity].heard)

    @property
    def longest_dead_air(self) -> float:
        """Of the greeting and every turn. `inf` if the caller was left waiting."""
        if any(problem.kind == "unanswered" for problem in self._stage.problems.found):
            return math.inf
        return max(
            filter(math.isfinite, [self.greeting_dead_air or 0.0, *self.dead_air]), default=0.0
        )

    @property
    def session(self) -> AgentSession[Any]:
        """The latest session in the caller's room."""
        __tracebackhide__ = True
        if self._stage.callers_line is None:
            raise AssertionError("the application has started no session in the caller's room")
        return self._stage.callers_line.session

    @property
    def history(self) -> ChatContext:
        """Empty if the caller hung up before a session began."""
        return self.session.history if self._stage.callers_line else ChatContext.empty()

    @property
    def job(self) -> JobContext:
        __tracebackhide__ = True
        if self._stage.job is None or self._stage.job.context is None:
            raise AssertionError("there is no job: start the call, with an entrypoint as its app")
        return self._stage.job.context

    @property
    def outcome(self) -> str | None:
        """The tagger's: "success", "fail" or None."""
        return self.job.tagger.outcome

    @property
    def callbacks(self) -> list[str]:
        """`on_session_end` and the shutdown callbacks, by name, in the order that they returned."""
        return list(self._stage.watch.callbacks)

    @property
    def api_requests(self) -> list[Any]:
        """What the application has asked of LiveKit's server API."""
        return list(self._stage.api.requests) if self._stage.api else []

    @property
    def ending(self) -> Ending | None:
        """What first ended the caller's call. None while it is up, whatever the session does."""
        stage = self._stage
        if stage.server is not None:
            return stage.server.ending
        return "caller hung up" if stage.hanging_up else None

    @property
    def transferred_to(self) -> str | None:
        """Where the caller was transferred. Attempts that failed are in `api_requests`."""
        return self._stage.api.transferred_to if self._stage.api else None

    @property
    def close_reason(self) -> str | None:
        """Why the session closed. None while it is open."""
        event = self._stage.callers_line and self._stage.callers_line.close_event
        return event.reason.value if event else None

    @property
    def close_report(self) -> CloseReport | None:
        return close_report(self.session) if self._stage.callers_line else None

    @property
    def moments(self) -> list[str]:
        """The moments that have come, in order, up to the hang-up."""
        return list(self._stage.moments.passed)

    @property
    def problems(self) -> list[str]:
        """All that were found, including those that `allow` accepts."""
        return [str(problem) for problem in self._stage.problems.found]

    def _running_stage(self) -> Stage:
        if not self._stage.has_begun:
            raise RuntimeError("the call has not begun: use `async with Call(...) as call`")
        self._stage.add_own_task()
        return self._stage

    def _line_to(self, identity: str, *, needs_audio: bool = True) -> Line:
        __tracebackhide__ = True
        self._raise_early()
        for line in reversed(self._stage.lines):
            if identity in line.listeners() and line.close_event is None:
                if needs_audio and line.session.input.audio is None:
                    raise AssertionError("this session takes no audio: use call.session.run()")
                return line
        if self._stage.hanging_up:
            why = "the caller has hung up"
        elif self.close_reason:
            why = f"the session has closed ({self.close_reason})"
        elif self.ending and identity == self._stage.caller:
            why = f"their call has ended ({self.ending})"
        else:
            why = "they are in no room with an open session"
        raise CallIsOver(f"{identity!r} cannot speak: {why}")

    async def _hear_greeting(self) -> None:
        __tracebackhide__ = True
        stage = self._stage
        turn = Turn(stage, "the start of the call", expects_reply=False)
        if stage.server is not None and (picked_up := stage.server.picked_up) is not None:
            picked_up.add_done_callback(lambda _: setattr(turn, "began", now()))

        def note(seconds: float) -> None:
            if stage.callers_ear.has_heard_since(0) or not turn.is_answered():
                self.greeting_dead_air = seconds

        self._turn = (turn, note)
        await stage.wait_for_greeting(turn.is_awaited)
        self._end_turn(cut_short=False)
        await self._finish_step(finished=not stage.hanging_up)

    async def _listen(
        self, turn: Turn, note: Callable[[float], None] | None, cue: Cue | None = None
    ) -> None:
        """Wait for the agent's reply. `note` is given the dead air, if that is to count."""
        __tracebackhide__ = True
        if not self._stage.hanging_up:
            self._turn = (turn, note)
        finished = await self._stage.settle(turn.is_awaited, cue)
        self._end_turn(cut_short=not finished)
        await self._finish_step(finished, turn.is_untaken, cue)

    async def _finish_step(
        self, finished: bool, is_owed: Callable[[], bool] = lambda: False, cue: Cue | None = None
    ) -> None:
        """Once the agent has `finished`, all that the step scripted must have happened."""
        __tracebackhide__ = True
        stage = self._stage
        if finished:
            held_by = [w for w in stage.watch.works if w.holds_the_turn]
            why = "".join(f"; {work.name} was still waiting{work.at}" for work in held_by)
            if not why and self.close_reason:
                why = f"; the session had closed ({self.close_reason})"
            elif not why and is_owed():
                why = "; the agent never took the caller's turn"
            if cue is not None:
                stage.note_mistake(Problem("script", stage.moments.missed(cue.moment) + why))
            stage.model.note_unasked(why)
        elif stage.hanging_up:
            await stage.hang_up()
        self._raise_early()

    def _end_turn(self, *, cut_short: bool) -> None:
        if self._turn is None:
            return
        (turn, note), self._turn = self._turn, None
        stage, limit = self._stage, self._stage.options.max_dead_air
        if note is not None:
            note(turn.dead_air(cut_short=cut_short))
        stage.problems.add(*turn.problems(cut_short=cut_short, limit=limit if note else None))

    def _raise_early(self) -> None:
        """Once the script has gone wrong, its later steps would fail for misleading reasons."""
        __tracebackhide__ = True
        stage = self._stage
        failure = list(stage.start_failure())
        if stage.fails_early and (failure or stage.problems.unallowed("script")):
            stage.problems.add(*failure, *stage.watch.problems(so_far=True))
            self._raise_if_any()

    def _raise_if_any(self) -> None:
        __tracebackhide__ = True
        stage = self._stage
        if problems := stage.problems.unallowed():
            lines = "\n  ".join([*map(str, problems), *stage.notes()])
            raise AssertionError(f"the call went wrong:\n  {lines}") from stage.problems.cause
