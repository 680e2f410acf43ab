"""The application's side of a call: starting it offline, ending it, and clearing up."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from livekit.agents import Agent, AgentServer, AgentSession, WorkerOptions, llm, stt, tts

from ..llm import DEFAULT_REPLY
from ..script import Faults
from ..session import session_options
from . import aftermath, network
from .api import Api, Phone
from .breakage import Breakage
from .clock import PATIENCE, Clock
from .ear import Ear
from .job import Entrypoint, Job, server_of
from .line import Line
from .model import Model
from .moments import Cue, Moments
from .patches import Patches
from .problems import Problem, Problems
from .server import CALLER, ROOM, Server
from .stand_ins import StandIns
from .tasks import cancel_all
from .work import Watch, Work, raised_at

App = Agent | Callable[[], Agent] | Entrypoint | AgentServer | WorkerOptions

# The agent has finished once it has done nothing for this long.
_QUIET_SECONDS = 0.5
_POLL_SECONDS = 0.05
_CLEAN_UP_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    """See `Call`."""

    grace: float
    virtual_time: bool
    network: bool
    timeout: float = 120.0
    metadata: str = ""
    caller_attributes: Mapping[str, str] = field(default_factory=dict)
    room_metadata: str = ""
    phone: Phone | None = None
    """The caller's, on an outbound call."""
    max_dead_air: float | None = None
    session_options: Mapping[str, Any] = field(default_factory=dict)
    keep: Sequence[type] = ()
    allow: Sequence[str] = ()


class Stage:
    stock_reply: ClassVar[str] = DEFAULT_REPLY
    fails_early: ClassVar[bool] = True
    """A mistake in the script raises at the step where it shows, not only at the end."""
    _under_way: ClassVar[list[Stage]] = []

    def __init__(self, app: App, options: Options, faults: Faults) -> None:
        self.app, self.options, self.faults = app, options, faults
        self.problems = Problems(options.allow)
        self.moments = Moments()
        self.model = Model(self.stock_reply, self.note_mistake)
        self.stand_ins = StandIns(faults, self.model, options.keep, self._note_failure)
        self.watch = Watch(self.moments, self.problems.add, self._is_ending)
        self.lines: list[Line] = []
        self.callers_line: Line | None = None
        self.ears: dict[str, Ear] = defaultdict(Ear)
        self.hang_up_cues: list[Cue] = []
        self.breakages: list[Breakage] = []
        self.on_hang_up: list[Callable[[], object]] = []
        self.hanging_up = False
        self.server: Server | None = None
        self.api: Api | None = None
        self.job: Job | None = None
        if (agent_server := server_of(app)) is not None:
            self.server = Server(faults, self._new_line, self._note_leaving)
            self.server.metadata[ROOM] = options.room_metadata
            self.api = Api(self.server, faults, self.moments, options.phone)
            self.job = Job(agent_server, self.watch)
        self._patches = Patches()
        self._clock: Clock | None = None
        self._main: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._tasks_before: set[asyncio.Task[Any]] | None = None
        self._given_up_on: list[Work] = []

    @property
    def has_begun(self) -> bool:
        return self._tasks_before is not None

    @property
    def caller(self) -> str:
        return (self.server and self.server.caller) or CALLER

    @property
    def callers_ear(self) -> Ear:
        return self.ears[self.caller]

    @property
    def released_at(self) -> float | None:
        """When the call ended, if it was not the caller who ended it."""
        return self.server.released_at if self.server else None

    def note_mistake(self, problem: Problem) -> None:
        """The conversation has not gone as scripted."""
        self.problems.add(problem)

    def notes(self) -> Iterator[str]:
        for wait in self._clock.skipped if self._clock else ():
            yield (
                f"note: the clock skipped ahead after {wait} had waited for {PATIENCE:g} s. "
                "If that was for a thread or a socket, turn virtual_time off."
            )

    def launch(self) -> None:
        """Start the application. `stop()` must follow, unless this raises."""
        if self.has_begun:
            raise RuntimeError("a Call is held only once: make a new one")
        if self._under_way:
            raise RuntimeError("another Call is under way, and a process holds one at a time")
        self._tasks_before = asyncio.all_tasks()
        with contextlib.ExitStack() as on_error:
            patches = on_error.enter_context(self._patches)
            self._under_way.append(self)
            patches.callback(self._under_way.clear)
            patches.assign(self.faults, "_on_visit", self.moments.reach)
            if self.options.virtual_time:
                self._clock = Clock(self.watch.is_work)
                self._clock.install(patches)
            if not self.options.network:
                network.refuse_others(patches, self.problems.add)
            self.watch.install(patches)
            self._main = self._start_application(patches)
            on_error.pop_all()

    def _start_application(self, patches: Patches) -> asyncio.Task[None]:
        stand_ins = self.stand_ins
        if self.server is None or self.api is None or self.job is None:
            session, agent = self._build_session(stand_ins, patches)
            self._new_line(session, lambda: [CALLER] if self._ending is None else []).attach()
            return asyncio.create_task(session.start(agent))
        stand_ins.install(patches)
        self.server.install(patches)
        self.api.install(patches)
        options = self.options
        if options.phone is None:
            self.server.admit_caller(options.caller_attributes)
        else:
            self.server.expect_to_dial(patches)
        return self.job.start(patches, self.server.token(), options.metadata, options.room_metadata)

    def _build_session(
        self, stand_ins: StandIns, patches: Patches
    ) -> tuple[AgentSession[Any], Agent]:
        stand_ins.install(patches)
        agent, given = self._make_agent(), self.options.session_options
        stand_ins.adopt_models_of(agent)  # first, so that its own are "llm" and "tts", not "llm2"
        bases = {"stt": stt.STT, "llm": llm.LLM, "tts": tts.TTS}
        models = {name: stand_ins.make(base) for name, base in bases.items() if name not in given}
        handling = {"preemptive_generation": {}, **given.get("turn_handling", {})}  # upstream's
        options = session_options(self.faults, (), {**models, **given, "turn_handling": handling})
        return AgentSession(**options), agent

    def _make_agent(self) -> Agent:
        source: Any = self.app
        agent = source if isinstance(source, Agent) else source()
        if not isinstance(agent, Agent):
            raise TypeError(f"{source!r} must return an Agent, or be an async entrypoint")
        return agent

    def _new_line(self, session: AgentSession[Any], listeners: Callable[[], list[str]]) -> Line:
        suffix = str(len(self.lines) + 1) if self.lines else ""
        self.lines.append(line := Line(session, self.faults, suffix, listeners, self.ears))
        context, room_io = self.job.context if self.job else None, session._room_io
        if context is None or room_io is None or room_io.room is context.room:
            self.callers_line = line

        def on_item(event: Any) -> None:
            if event.item.type == "agent_handoff" and event.item.old_agent_id is not None:
                self.moments.reach("handoff")

        session.on("agent_state_changed", lambda event: self.moments.reach(event.new_state))
        session.on("conversation_item_added", on_item)
        return line

    def _note_failure(self) -> None:
        if self.callers_line is not None:
            self.callers_line.note_failure()

    def _note_leaving(self, identity: str) -> None:
        for line in self.lines:
            line.note_leaving(identity)

    async def wait_for_greeting(self, is_awaited: Callable[[], bool]) -> None:
        main, ringing = self._main, self.server.picked_up if self.server else None
        assert main is not None

        def is_starting() -> bool:
            if main.done():
                return False
            if ringing is not None and not ringing.done() and self._may_yet_be_answered():
                return True
            return not (self.job and self.callers_line) and self.released_at is None

        await self.settle(lambda: is_starting() or is_awaited())
        is_over = self.hanging_up or (self.server and self.server.ending == "not answered")
        if self.callers_line is None and not is_over and not any(self.start_failure()):
            stuck = [f"; {w.name} was waiting{w.at}" for w in self.watch.works if w.is_running]
            why = "".join(stuck) or "; does the entrypoint pass room=ctx.room to session.start()?"
            self.problems.add(Problem("script", f"no session began in the caller's room{why}"))
        if self.job is not None:
            self.job.lend_context(self._patches)

    def _may_yet_be_answered(self) -> bool:
        assert self.api is not None
        return self.api.is_dialling or any(
            work.kind == "entrypoint" and work.is_running for work in self.watch.works
        )

    def start_failure(self) -> Iterator[Problem]:
        main = self._main
        if main is None or not main.done() or main.cancelled():
            return
        if error := main.exception():
            what = "session.start()" if self.job is None else "the job"
            yield Problem("error", f"{what} raised {error!r} at {raised_at(error)}", error)
        elif self.job is not None and self.callers_line is None:
            yield from self.watch.problems(so_far=True)

    def add_own_task(self, task: asyncio.Task[Any] | None = None) -> None:
        """A task of the test's is no leak. A fixture's call began before the test's task did."""
        if self._tasks_before is not None and (task := task or asyncio.current_task()):
            self._tasks_before.add(task)

    async def settle(
        self, is_owed: Callable[[], bool] = lambda: False, cue: Cue | None = None
    ) -> bool:
        """Wait until the agent has finished, or the caller has lost patience.

        Returns False if something else ends the wait: `cue`, a hang-up or a mistake in the script.
        """
        loop = asyncio.get_running_loop()
        began = busy_at = loop.time()
        while not (self.hanging_up or (cue and cue.came) or self.problems.unallowed("script")):
            if is_owed() or self.busy_work() or any(line.busy for line in self.lines):
                busy_at = loop.time()
            if loop.time() - busy_at >= _QUIET_SECONDS:
                return True
            if loop.time() - began >= self.options.timeout:
                self._given_up_on += self.busy_work()
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    def busy_work(self) -> list[Work]:
        works = self.watch.works
        return [work for work in works if work.holds_the_turn and work not in self._given_up_on]

    def hang_up_at(self, moment: str) -> None:
        self.add_own_task()
        self.hang_up_cues.append(self.moments.cue(moment, lambda: self._hang_up_soon(moment)))

    def _hang_up_soon(self, moment: str) -> None:
        """After the current step, so that the code that reached the moment is at its next wait."""
        self.hanging_up = True
        asyncio.get_running_loop().call_soon(self._cut_short, moment)

    def _cut_short(self, moment: str) -> None:
        name = moment.partition(" #")[0]
        work = next((work for work in self.watch.works[::-1] if name in work.moments), None)
        if work is not None and (error := work.failure) is not None:
            self._note_early_error(work, error)
        self.model.drop_unasked()  # or a request in `on_session_end` would get the next one
        self._begin_ending()

    def _note_early_error(self, work: Work, error: BaseException) -> None:
        text = f"{work.name} raised {error!r} before its first wait, at {raised_at(error)}"
        self.problems.add(Problem("script", text, error))

    async def hang_up(self) -> None:
        self.add_own_task()
        await asyncio.shield(self._begin_ending())

    def _is_ending(self) -> bool:
        line = self.callers_line
        closing = line is not None and (line.session._closing or line.close_event is not None)
        return self._ending is not None or closing or bool(self.job and self.job.has_left_the_room)

    def _begin_ending(self) -> asyncio.Task[None]:
        if self._ending is None:
            self.hanging_up = True
            self.moments.end()
            for action in self.on_hang_up:
                action()
            if self.server is None:
                self._note_leaving(CALLER)
            else:
                self.server.drop_caller()
            self._ending = asyncio.create_task(self._end())
            self.add_own_task(self._ending)
        return self._ending

    def _new_tasks(self) -> set[asyncio.Task[Any]]:
        assert self._tasks_before is not None
        return asyncio.all_tasks() - self._tasks_before - {asyncio.current_task()}

    async def _end(self) -> None:
        assert self._main is not None
        if self.server is not None and self.job is not None:
            await self._end_job(self.server, self.job, self._main)
        else:
            await self._close_session(self.lines[0].session, self._main)
        self.problems.add(*self._findings())

    async def _close_session(self, session: AgentSession[Any], start: asyncio.Task[None]) -> None:
        await asyncio.wait([start], timeout=_QUIET_SECONDS)
        seconds = 2 * self.options.timeout  # by default, long enough to cancel a stuck tool
        if not await self._ends(session.aclose(), seconds):
            self.problems.add(Problem("slow", f"aclose() did not return within {seconds:g} s"))
        if left := self._new_tasks():
            await asyncio.wait(left, timeout=self.options.grace)

    async def _end_job(self, server: Server, job: Job, process: asyncio.Task[None]) -> None:
        await asyncio.wait([process], timeout=self.options.grace)
        if ROOM in server.open_rooms:
            server.close_room(ROOM)
        elif not process.done() and not job.has_left_the_room:
            job.terminate()
        await asyncio.wait([process], timeout=self.options.timeout)
        if not process.done():
            text = f"the job did not end within {self.options.timeout:g} s"
            self.problems.add(Problem("slow", text))
        await asyncio.sleep(0.001)  # the tasks that were cancelled last have yet to unwind

    async def _ends(self, work: Awaitable[object], seconds: float) -> bool:
        task = asyncio.ensure_future(work)
        await asyncio.wait([task], timeout=seconds)
        if task.cancel():
            await asyncio.wait([task], timeout=0.01)
            return False
        task.result()
        return True

    def _findings(self) -> Iterator[Problem]:
        yield from self.start_failure()
        yield from self.watch.problems()
        for line in self.lines:
            yield from aftermath.of_close(line.session, {work.name for work in self.watch.works})
        unfinished = {work.task for work in self.watch.works if work.is_running}
        yield from aftermath.leaked_tasks(self._new_tasks() - unfinished)
        rooms = [f"room {name}" for name in self.server.open_rooms] if self.server else []
        for name in [*self.faults.still_open, *rooms]:
            places = "".join(f", opened at {place}" for place in self.model.openers_of(name))
            yield Problem("leaked", f"left open: {name}{places}")

    def note_unused_script(self) -> None:
        self.model.note_unasked()
        self.problems.add(
            *self._missed(self.hang_up_cues), *aftermath.unvisited_points(self.faults)
        )
        self.note_unused_breakages()

    def note_unused_breakages(self) -> None:
        self.problems.add(*filter(None, (breakage.problem() for breakage in self.breakages)))

    def _missed(self, cues: Sequence[Cue]) -> list[Problem]:
        return [Problem("script", self.moments.missed(cue.moment)) for cue in cues if not cue.came]

    async def stop(self, *, gently: bool = True) -> None:
        """Hang up if the call is still up, and leave nothing of it on the loop."""
        try:
            if gently:
                await self.hang_up()
        finally:
            with self._patches:
                self.faults.recover()
                if self._ending is not None:
                    self._ending.cancel()
                await cancel_all(self._new_tasks, _CLEAN_UP_SECONDS)
