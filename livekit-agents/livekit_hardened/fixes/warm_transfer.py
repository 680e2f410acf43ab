"""Defect: a `WarmTransferTask` cleans up only when it ends itself. If the caller hangs up, the
supervisor's phone rings on; after a failed move, the supervisor's hang-up goes unnoticed.

Guarantee: however it fails, the supervisor's call is ended and the caller is taken off hold.
Affects: every supported release.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from livekit import rtc
from livekit.agents import AgentSession, AgentTask, ToolError, get_job_context
from livekit.agents.voice.agent_activity import AgentActivity

from ..aio.waiting import now, wait_until
from ..patching import Patch, Slot
from ..patching.objects import intercept
from ..runtime.logs import guard

if TYPE_CHECKING:
    from livekit.agents.beta.workflows import WarmTransferTask

# Few applications import it, and it is slow to import. So each task is changed, and not the class.
_MODULE = "livekit.agents.beta.workflows.warm_transfer"
_DELETE_WAIT = 5.0

_transfer = Slot["_Transfer"]("transfer")
_dialling = ContextVar["_Transfer | None"]("dialling", default=None)


class _Transfer:
    def __init__(self, task: WarmTransferTask) -> None:
        self._task = task
        self.supervisor: AgentSession[Any] | None = None
        self.has_failed = False
        intercept(task, "_dial_human_agent", self._dial)
        intercept(task, "_merge_calls", self._merge)

    @property
    def is_answered(self) -> bool:
        return self._task._human_agent_sess is not None

    async def _dial(self, dial: Callable[[], Awaitable[object]], _: object) -> object:
        _dialling.set(self)
        try:
            return await dial()
        except BaseException:
            with guard("ending a supervisor's call"):
                # The application may try another supervisor next, in a room of the same name.
                await wait_until(self._hang_up(self.supervisor), now() + _DELETE_WAIT)
            raise

    async def _merge(self, merge: Callable[[], Awaitable[object]], _: object) -> object:
        """Upstream stops listening for a hang-up before it moves the supervisor."""
        supervisor = self._task._human_agent_sess
        if not (isinstance(supervisor, AgentSession) and supervisor._room_io):  # as in unit tests
            return await merge()
        room, on_hang_up = supervisor.room_io.room, self._task._on_human_agent_room_close
        missed: list[rtc.DisconnectReason.ValueType] = []

        def note(reason: rtc.DisconnectReason.ValueType) -> None:
            missed.append(reason)

        room.on("disconnected", note)
        try:
            return await merge()
        except BaseException:
            with guard("watching a supervisor's call"):
                room.on("disconnected", on_hang_up)
                if missed:
                    on_hang_up(missed[0])
            raise
        finally:
            room.off("disconnected", note)

    def _hang_up(self, supervisor: AgentSession[Any] | None) -> list[asyncio.Future[Any]]:
        """Deletes the room now. The session's close would, but only some seconds later."""
        if supervisor is None:
            return []
        supervisor.shutdown(drain=False)
        room_io = supervisor._room_io
        if not (room_io and room_io._options.delete_room_on_close and room_io.room.name):
            return []
        room_io._options.delete_room_on_close = False
        room_io.room.off("disconnected", self._task._on_human_agent_room_close)
        return [get_job_context().delete_room(room_name=room_io.room.name)]

    def release(self) -> None:
        task, self.has_failed = self._task, True
        if not task._human_agent_failed_fut.done():
            task._human_agent_failed_fut.set_result(None)  # `on_enter` then stops dialling
        self._hang_up(task._human_agent_sess)
        if task._hold_audio_handle:
            task._hold_audio_handle.stop()
        task._human_agent_sess = task._hold_audio_handle = None
        if task._original_io_state and task._activity:
            task._set_io_enabled(True)


def _adopt(self: AgentActivity, *_: Any, **__: Any) -> None:
    agent: Any = self.agent
    kind = getattr(sys.modules.get(_MODULE), "WarmTransferTask", ())
    if isinstance(agent, kind) and _transfer.get(agent) is None:
        _transfer.set(agent, _Transfer(agent))


def _note_supervisor(self: AgentSession[Any], *_: Any, **__: Any) -> None:
    if (transfer := _dialling.get()) and transfer.supervisor is None:
        transfer.supervisor = self


def _note_result(self: AgentTask[Any], result: object, *_: Any, **__: Any) -> None:
    if isinstance(result, Exception) and (transfer := _transfer.get(self)):
        transfer.release()


def _note_leaving(self: AgentActivity, *_: Any, **__: Any) -> None:
    if isinstance(task := self.agent, AgentTask) and (transfer := _transfer.get(task)):
        # A close cancels the task next, but only once it has stopped dialling.
        will_be_cancelled = self.session._closing and transfer.is_answered
        if not (task.done() or will_be_cancelled):
            task.complete(ToolError("the transfer was abandoned"))
        elif transfer.has_failed:
            transfer.release()  # `on_enter` may have put the caller on hold since


def plan(patch: Patch) -> None:
    patch.before(AgentActivity, "start", _adopt)
    patch.before(AgentSession, "start", _note_supervisor)
    patch.after(AgentTask, "complete", _note_result)
    patch.before(AgentActivity, "drain", _note_leaving)
