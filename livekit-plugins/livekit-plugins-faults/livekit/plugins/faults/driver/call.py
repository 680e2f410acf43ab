"""The test's side of a call."""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from livekit.agents import (
    Agent,
    AgentServer,
    AgentSession,
    ChatContext,
    JobContext,
    WorkerOptions,
    llm,
    stt,
    tts,
)

from livekit_hardened import CloseReport, close_report
from livekit_hardened.aio import reaping

from ..llm import DEFAULT_REPLY
from ..script import Faults
from ..session import session_options
from . import aftermath, network
from .clock import PATIENCE, Clock
from .job import Entrypoint, Job, server_of
from .line import UTTERANCE_SECONDS, Line
from .model import Model, Reply
from .moments import Cue, Moments
from .patches import Patches
from .problems import Kind, Problem
from .server import CALLER, ROOM, Server
from .stand_ins import StandIns
from .sweep import Script, Step, sweep
from .work import Watch, Work, raised_at

App = Agent | Callable[[], Agent] | Entrypoint | AgentServer | WorkerOptions

# The agent has finished once it has done nothing for this long.
_QUIET_SECONDS = 0.5
_POLL_SECONDS = 0.05


class Call:
    """One offline call to an agent or an entrypoint. Use it with `async with`, or `sweep` it.

    Leaving the block hangs up. It raises `AssertionError` if the script did not happen as written,
    work was lost, something leaked, the application raised, or the close ran out of `drain`.
    """

    _stock_reply: ClassVar[str] = DEFAULT_REPLY
    _under_way: ClassVar[list[Call]] = []

    def __init__(
        self,
        app: App,
        *,
        greeting: Reply | None = None,
        metadata: str = "",
        caller_attributes: Mapping[str, str] | None = None,
        outbound: bool = False,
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
            outbound: The room starts empty, and the first number dialled is the caller.
            session_options: For an agent, arguments for its `AgentSession`, such as `userdata`.
            keep: Provider classes that are to run for real.
            allow: A problem whose text contains one of these does not fail the test.
            grace: Seconds from the hang-up until the room closes. For an agent, seconds after
                the close within which the application's tasks must end.
            timeout: Seconds that the caller waits for the agent, and the test for the call's end.
            virtual_time: Skip ahead whenever only a timer can end a wait.
            network: Let the application reach other machines.
        """
        arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        self._again = functools.partial(type(self), **arguments)
        self._app, self._agent_server = app, server_of(app)
        if self._agent_server is None and not (isinstance(app, Agent) or callable(app)):
            raise TypeError(f"app must be an AgentServer, an entrypoint or an Agent, not {app!r}")
        if self._agent_server is None and (metadata or caller_attributes or outbound):
            raise ValueError("metadata, caller_attributes and outbound need an entrypoint")
        if self._agent_server is not None and session_options:
            raise ValueError("session_options is for an agent: an entrypoint builds its session")
        self._metadata, self._outbound = metadata, outbound
        self._attributes, self._options = caller_attributes or {}, dict(session_options or {})
        self._keep, self._allow = keep, [allow] if isinstance(allow, str) else list(allow)
        self._grace, self._timeout = grace, timeout
        self._virtual_time, self._network = virtual_time, network

        self.faults = Faults()
        """Breaks the call's providers, its room and the server's API, and your own points."""
        self.dead_air: list[float] = []
        """For each `say`, the longest silence before the agent had finished. `inf` if it gave no
        answer at all."""
        self._problems: dict[Problem, None] = {}
        self._moments = Moments()
        self._model = Model(self._stock_reply, self._report)
        self._watch = Watch(self._moments, self._report, self._is_ending)
        self._lines: list[Line] = []
        self._callers_line: Line | None = None
        self._heard: dict[str, list[str]] = {}
        self._transcribed: list[str] = []
        self._hang_up_cues: list[Cue] = []
        self._given_up_on: list[Work] = []
        self._patches = Patches()
        self._server: Server | None = None
        self._job: Job | None = None
        self._clock: Clock | None = None
        self._main: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._script_task: asyncio.Future[object] | None = None
        self._hanging_up = self._rehearsed = False
        if greeting is not None:
            self.script(greeting)

    async def __aenter__(self) -> Call:
        """Starts the application, and returns when it has finished its greeting."""
        __tracebackhide__ = True
        await self._start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        __tracebackhide__ = True
        await self._stop(gently=error is None or isinstance(error, Exception))
        if error is None:
            self._raise_if_any()

    async def say(
        self, words: str, *replies: Reply, until: str | None = None, by: str | None = None
    ) -> str:
        """The caller says `words`, and the model gives `replies`, one for each request.

        Returns what the caller heard, once the agent has finished or the moment `until` has come.
        `by` is the identity of another participant who speaks, such as one who was dialled.
        """
        __tracebackhide__ = True
        if not words.strip():
            raise ValueError("say() needs words; for silence, use wait()")
        who = by or self._caller
        line = self._line_to(who)
        self.script(*replies)
        cue = None if until is None else self._moments.cue(until, lambda: None)
        already = len(self.heard_by(who))
        turns = self._moments.count("on_user_turn_completed")
        if listening := line.session.input.audio_enabled:
            line.microphone.begin()
        self._moments.reach("caller speaks" if who == self._caller else f"{who} speaks")
        await asyncio.sleep(UTTERANCE_SECONDS)
        if self._hanging_up:
            await self._settle()
            return ""
        if listening:
            line.microphone.say(words)
        line.speaker.time_silence()
        if who == self._caller:
            self.dead_air.append(math.nan)

        def is_owed() -> bool:
            taken = self._moments.count("on_user_turn_completed") > turns
            return listening and not taken and line.close_event is None

        await self._settle(is_owed, cue)
        self._note_dead_air(cut_short=cue is not None)
        return " ".join(self.heard_by(who)[already:])

    def script(self, *replies: Reply) -> None:
        """Queue replies for requests that no `say` causes, such as those of `session.run()`."""
        self._model.script(replies)

    async def wait(self, seconds: float = 0.0, *replies: Reply) -> None:
        """The caller is silent for `seconds`, and then until the agent has finished."""
        __tracebackhide__ = True
        self._require_started()
        self.script(*replies)
        await asyncio.sleep(seconds)
        await self._settle()

    def hang_up_at(self, moment: str) -> None:
        """Hang up when `moment` next comes. The test fails if it never does."""
        self._hang_up_cues.append(self._moments.cue(moment, lambda: self._hang_up_soon(moment)))

    async def hang_up(self) -> None:
        """Hang up now, and wait until the session has closed and the job has ended."""
        self._require_started()
        await asyncio.shield(self._begin_ending())

    async def sweep(
        self, script: Script, *, before: Step | None = None, check: Step | None = None
    ) -> dict[str, Call]:
        """Run `script(call)` to its end, and then again for each moment, hanging up there.

        Each run is a new call with this one's arguments. `before(call)` precedes it, to reset your
        own state or script faults, and `check(call)` follows it. Raises one `AssertionError` that
        lists every problem with its moments, or returns the calls by moment.
        """
        __tracebackhide__ = True
        if isinstance(self._app, Agent):
            raise TypeError("a sweep needs a new agent for each call: pass its class or a function")
        if self._main is not None or self._hang_up_cues or self.faults.unvisited:
            raise ValueError("a sweep makes new calls: script each in before=, or in the script")
        return await sweep(self._again, script, before, check)

    @property
    def heard(self) -> list[str]:
        """Each reply, as far as it played to the caller."""
        return self.heard_by(self._caller)

    def heard_by(self, identity: str) -> list[str]:
        return list(self._heard.get(identity, ()))

    @property
    def session(self) -> AgentSession[Any]:
        """The latest session in the caller's room."""
        __tracebackhide__ = True
        if self._callers_line is None:
            raise AssertionError("the application has started no session in the caller's room")
        return self._callers_line.session

    @property
    def history(self) -> ChatContext:
        """Empty if the caller hung up before a session began."""
        return self.session.history if self._callers_line else ChatContext.empty()

    @property
    def job(self) -> JobContext:
        __tracebackhide__ = True
        if self._job is None or self._job.context is None:
            raise AssertionError("there is no job: start the call, with an entrypoint as its app")
        return self._job.context

    @property
    def outcome(self) -> str | None:
        """The tagger's: "success", "fail" or None."""
        return self.job.tagger.outcome

    @property
    def callbacks(self) -> list[str]:
        """`on_session_end` and the shutdown callbacks, by name, in the order that they returned."""
        return list(self._watch.callbacks)

    @property
    def api_requests(self) -> list[Any]:
        """What the application has asked of LiveKit's server API."""
        return list(self._server.requests) if self._server else []

    @property
    def close_reason(self) -> str | None:
        """Why the session closed. None while it is open."""
        event = self._callers_line and self._callers_line.close_event
        return event.reason.value if event else None

    @property
    def close_report(self) -> CloseReport | None:
        return close_report(self.session) if self._callers_line else None

    @property
    def moments(self) -> list[str]:
        """The moments that have come, in order, up to the hang-up."""
        return list(self._moments.passed)

    @property
    def problems(self) -> list[str]:
        """All that were found, including those that `allow` accepts."""
        return [str(problem) for problem in self._problems]

    # Starting

    async def _start(self) -> None:
        __tracebackhide__ = True
        if self._main is not None:
            raise RuntimeError("a Call is held only once: make a new one")
        if self._under_way:
            raise RuntimeError("another Call is under way, and a process holds one at a time")
        self._tasks_before = asyncio.all_tasks()
        try:
            self._launch()
            await self._settle(self._is_starting)
            if self._callers_line is None and not self._hanging_up and not self._has_exited():
                advice = "pass room=ctx.room to session.start()"
                self._report(Problem("script", f"no session began in the caller's room: {advice}"))
            self._raise_early()
        except BaseException as error:
            await self._stop(gently=isinstance(error, Exception))
            raise
        if self._job is not None:
            self._job.lend_context(self._patches)

    def _launch(self) -> None:
        patches = self._patches
        self._under_way.append(self)
        patches.callback(self._under_way.clear)
        patches.assign(self.faults, "_on_visit", self._moments.reach)
        if self._virtual_time:
            self._clock = Clock(self._watch.is_work)
            self._clock.install(patches)
        if not self._network:
            network.refuse_others(patches, self._report)
        self._watch.install(patches)
        stand_ins = StandIns(self.faults, self._model, self._keep)
        if self._agent_server is None:
            session, agent = self._build(stand_ins)
            self._new_line(session, self._callers_on_the_line).attach()
            self._main = asyncio.create_task(session.start(agent))
            return
        stand_ins.install(patches)
        self._server = Server(self.faults, self._new_line, self._note_leaving)
        self._server.install(patches)
        if not self._outbound:
            self._server.admit_caller(self._attributes)
        self._job = Job(self._agent_server, self._watch)
        self._main = self._job.start(patches, self._server.token(), self._metadata)

    def _build(self, stand_ins: StandIns) -> tuple[AgentSession[Any], Agent]:
        stand_ins.install(self._patches)
        agent = self._make_agent()
        stand_ins.adopt_models_of(agent)  # first, so that its own are "llm" and "tts", not "llm2"
        bases = {"stt": stt.STT, "llm": llm.LLM, "tts": tts.TTS}
        models = {k: stand_ins.make(v) for k, v in bases.items() if k not in self._options}
        options = session_options(self.faults, (), models | self._options)
        return AgentSession(**options), agent

    def _make_agent(self) -> Agent:
        source: Any = self._app
        agent = source if isinstance(source, Agent) else source()
        if not isinstance(agent, Agent):
            raise TypeError(f"{source!r} must return an Agent, or be an async entrypoint")
        return agent

    def _new_line(self, session: AgentSession[Any], listeners: Callable[[], list[str]]) -> Line:
        suffix = str(len(self._lines) + 1) if self._lines else ""
        self._lines.append(line := Line(session, self.faults, suffix, listeners, self._heard))
        if self._job is None or session._room_io is None or session.room_io.room is self.job.room:
            self._callers_line = line

        def on_state(event: Any) -> None:
            self._moments.reach(event.new_state)

        def on_item(event: Any) -> None:
            if event.item.type == "agent_handoff" and event.item.old_agent_id is not None:
                self._moments.reach("handoff")

        def on_transcript(event: Any) -> None:
            if event.is_final and line is self._callers_line:
                self._transcribed.append(event.transcript)

        session.on("agent_state_changed", on_state)
        session.on("conversation_item_added", on_item)
        session.on("user_input_transcribed", on_transcript)
        return line

    def _is_starting(self) -> bool:
        assert self._main is not None
        return not self._main.done() and (self._job is None or self._callers_line is None)

    # Talking

    @property
    def _caller(self) -> str:
        return (self._server and self._server.caller) or CALLER

    def _callers_on_the_line(self) -> list[str]:
        return [CALLER] if self._ending is None else []

    def _note_leaving(self, identity: str) -> None:
        for line in self._lines:
            line.note_leaving(identity)

    def _require_started(self) -> None:
        if self._main is None:
            raise RuntimeError("the call has not begun: use `async with Call(...) as call`")

    def _line_to(self, identity: str) -> Line:
        __tracebackhide__ = True
        self._require_started()
        self._raise_early()
        for line in reversed(self._lines):
            if identity in line.listeners() and line.close_event is None:
                if line.session.input.audio is None:
                    raise AssertionError("this session takes no audio: use call.session.run()")
                return line
        if self._hanging_up:
            why = "the caller has hung up"
        elif self.close_reason:
            why = f"the session has closed ({self.close_reason})"
        else:
            why = "they are in no room with an open session"
        raise AssertionError(f"{identity!r} cannot speak: {why}")

    def _busy_work(self) -> list[Work]:
        works = self._watch.works
        return [work for work in works if work.holds_the_turn and work not in self._given_up_on]

    async def _settle(
        self, is_owed: Callable[[], bool] = lambda: False, cue: Cue | None = None
    ) -> None:
        """Wait until the agent has finished, `cue` has come, or the caller has lost patience."""
        __tracebackhide__ = True
        loop = asyncio.get_running_loop()
        began = busy_at = loop.time()
        while not (self._hanging_up or (cue and cue.came) or self._unallowed("script")):
            if is_owed() or self._busy_work() or any(line.busy for line in self._lines):
                busy_at = loop.time()
            if loop.time() - busy_at >= _QUIET_SECONDS or loop.time() - began >= self._timeout:
                self._note_what_never_came(cue, is_owed())
                self._given_up_on += self._busy_work()
                break
            await asyncio.sleep(_POLL_SECONDS)
        if self._hanging_up:
            await self.hang_up()
        self._raise_early()

    def _note_what_never_came(self, cue: Cue | None, owed: bool) -> None:
        held_by = [f"{work.name} was still waiting{work.at}" for work in self._busy_work()]
        if not held_by and self.close_reason:
            held_by = [f"the session had closed ({self.close_reason})"]
        elif not held_by and owed:
            held_by = ["the agent never took the caller's turn"]
        why = "".join(f"; {reason}" for reason in held_by)
        if cue is not None:
            self._report(Problem("script", self._moments.missed(cue.moment) + why))
        self._note_unasked(why)

    def _note_unasked(self, why: str = "") -> None:
        if unasked := self._model.unasked:
            replies = ", ".join(map(repr, unasked))
            unasked.clear()
            self._report(Problem("script", f"the model was never asked for {replies}{why}"))

    def _note_dead_air(self, *, cut_short: bool) -> None:
        if self.dead_air and math.isnan(self.dead_air[-1]) and self._callers_line:
            speaker = self._callers_line.speaker
            longest = speaker.longest_silence
            if cut_short or self._callers_line.busy:
                longest = max(longest or 0.0, speaker.silent_for)
            self.dead_air[-1] = math.inf if longest is None else round(longest, 2)

    async def _hold(self, script: Script, *, rehearsed: bool) -> None:
        """One call of a sweep. A `rehearsed` script has been seen to work, and is cut short."""
        __tracebackhide__ = True
        self._rehearsed = rehearsed
        await self._start()
        try:
            if not self._hanging_up:
                task = asyncio.ensure_future(script(self))
                self._tasks_before.add(task)
                self._script_task = task
                await asyncio.wait([task])
                if not task.cancelled() and (error := task.exception()) is not None:
                    if not rehearsed:
                        raise error
                    self._report(Problem("script", f"this time the script raised {error!r}"))
        finally:
            await self._stop(gently=True)

    # Ending

    def _has_exited(self) -> bool:
        return self._job is not None and self._main is not None and self._main.done()

    def _is_ending(self) -> bool:
        line = self._callers_line
        closing = line is not None and (line.session._closing or line.close_event is not None)
        return self._ending is not None or closing or self._has_left_the_room()

    def _has_left_the_room(self) -> bool:
        joined = self._job is not None and self._job.context and self._job.context._connected
        return bool(joined) and not self.job.room.isconnected()

    def _hang_up_soon(self, moment: str) -> None:
        """After the current step, so that the code that reached the moment is at its next wait."""
        self._hanging_up = True
        asyncio.get_running_loop().call_soon(self._hang_up_at, moment)

    def _hang_up_at(self, moment: str) -> None:
        for work in self._watch.works[::-1]:
            if work.moment and moment.partition(" #")[0] in (work.moment, *work.aliases):
                if (error := work.failure) is not None and not self._rehearsed:
                    text = f"{work.name} raised {error!r} before its first wait"
                    self._report(Problem("script", f"{text}, at {raised_at(error)}", error))
                break
        self._begin_ending()

    def _begin_ending(self) -> asyncio.Task[None]:
        if self._ending is None:
            self._hanging_up = True
            self._moments.end()
            self._note_dead_air(cut_short=True)
            if self._server is None:
                self._note_leaving(CALLER)
            self._ending = asyncio.create_task(self._end())
            if self._server is not None:
                self._server.drop_caller()
            if self._script_task is not None and self._rehearsed:
                self._script_task.cancel()
        return self._ending

    async def _end(self) -> None:
        assert self._main is not None and self._ending is not None
        self._tasks_before.add(self._ending)
        if self._server is None:
            await self._close_session(self._main)
        else:
            await self._end_job(self._server, self._main)
        for problem in self._findings():
            self._report(problem)

    async def _close_session(self, starting: asyncio.Task[None]) -> None:
        await asyncio.wait([starting], timeout=_QUIET_SECONDS)
        if not await self._ends(self.session.aclose()):
            self._report(Problem("slow", f"aclose() did not return within {self._timeout:g} s"))
        await self._ends(aftermath.late_work(self.session))
        if left := asyncio.all_tasks() - self._tasks_before:
            await asyncio.wait(left, timeout=self._grace)

    async def _end_job(self, server: Server, job: asyncio.Task[None]) -> None:
        assert self._job is not None
        await asyncio.wait([job], timeout=self._grace)
        if ROOM in server.open_rooms:
            server.close_room(ROOM)
        elif not job.done() and not self._has_left_the_room():
            self._job.terminate()
        await asyncio.wait([job], timeout=self._timeout)
        if not job.done():
            self._report(Problem("slow", f"the job did not end within {self._timeout:g} s"))
        await asyncio.sleep(0.001)  # tasks that were cancelled last have yet to unwind

    async def _ends(self, work: Awaitable[object]) -> bool:
        task = asyncio.ensure_future(work)
        await asyncio.wait([task], timeout=self._timeout)
        if task.cancel():
            await asyncio.wait([task], timeout=0.01)
            return False
        task.result()
        return True

    def _findings(self) -> Iterator[Problem]:
        yield from self._start_failure()
        yield from self._watch.problems()
        followed = {work.name for work in self._watch.works}
        for line in self._lines:
            yield from aftermath.of_close(line.session, followed)
        known = {work.task for work in self._watch.works if work.state == "running"}
        yield from aftermath.leaked_tasks(asyncio.all_tasks() - self._tasks_before - known)
        rooms = [f"room {name}" for name in self._server.open_rooms] if self._server else []
        for name in [*self.faults.still_open, *rooms]:
            yield Problem("leaked", f"left open: {name}")

    def _start_failure(self) -> Iterator[Problem]:
        main = self._main
        if main is not None and main.done() and not main.cancelled() and (e := main.exception()):
            what = "session.start()" if self._job is None else "the job"
            yield Problem("error", f"{what} raised {e!r} at {raised_at(e)}", e)

    async def _stop(self, *, gently: bool) -> None:
        """End the call if it is still up, and leave nothing of it on the loop."""
        try:
            if self._main is not None and gently:
                cut_short = self._hanging_up and any(cue.came for cue in self._hang_up_cues)
                await self.hang_up()
                self._note_unused_script(cut_short)
        finally:
            with self._patches:
                self.faults.recover()
                ours = self._tasks_before - {self._ending, self._script_task}
                ours.add(asyncio.current_task())  # type: ignore[arg-type]
                until = asyncio.get_running_loop().time() + 1.0
                await reaping.reap(lambda: asyncio.all_tasks() - ours, until)

    def _note_unused_script(self, cut_short: bool) -> None:
        if self._hang_up_cues and not any(cue.came for cue in self._hang_up_cues):
            for cue in self._hang_up_cues:
                self._report(Problem("script", self._moments.missed(cue.moment)))
        if not cut_short:
            self._note_unasked()
        if not self._rehearsed:
            for problem in aftermath.unvisited_points(self.faults):
                self._report(problem)

    def _expect_in_history(self, kept_in_a_whole_call: str) -> None:
        kept = aftermath.callers_words(self.history)
        for words in self._transcribed:
            if words in kept_in_a_whole_call and words not in kept:
                text = f"the caller's {words!r} was transcribed, but the history lacks it"
                self._report(Problem("lost", text))

    # The verdict

    def _report(self, problem: Problem) -> None:
        self._problems[problem] = None

    def _unallowed(self, kind: Kind | None = None) -> list[Problem]:
        problems = [problem for problem in self._problems if kind in (None, problem.kind)]
        return [p for p in problems if not any(text in str(p) for text in self._allow)]

    def _raise_early(self) -> None:
        """Once the script has gone wrong, its later steps would fail for misleading reasons."""
        __tracebackhide__ = True
        if self._rehearsed:
            return
        failed_to_start = any(self._start_failure()) or (
            self._has_exited() and self._callers_line is None and not self._hanging_up
        )
        if failed_to_start or self._unallowed("script"):
            for problem in (*self._start_failure(), *self._watch.problems(so_far=True)):
                self._report(problem)
            self._raise_if_any()

    def _raise_if_any(self, kind: Kind | None = None) -> None:
        __tracebackhide__ = True
        if not self._unallowed(kind):
            return
        problems = sorted(self._unallowed(), key=lambda problem: problem.kind != "script")
        lines = ["the call went wrong:", *(f"  {problem}" for problem in problems), *self._notes()]
        cause = next((problem.cause for problem in problems if problem.cause), None)
        raise AssertionError("\n".join(lines)) from cause

    def _notes(self) -> Iterator[str]:
        for wait in self._clock.skipped if self._clock else ():
            yield (
                f"note: the clock skipped ahead after {wait} had waited for {PATIENCE:g} s. "
                "If that was for a thread or a socket, turn virtual_time off."
            )
