"""Where upstream keeps the resources of a session and of an activity."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from livekit.agents import AgentSession, llm
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.remote_session import SessionHost

from ...aio.waiting import Task
from ...patching import upstream_is_at_least
from ...session.call import Call
from .releases import Resource, Watched, users_of, watch_owned, watch_shared

_IO = (("input", "audio"), ("input", "video"), ("output", "audio"), ("output", "transcription"))
_ROOM_PARTS = (
    *("_pre_connect_audio_handler", "_audio_input", "_video_input", "_tr_synchronizer"),
    *("_user_tr_output", "_agent_tr_output", "_audio_output"),
)


def watch_session(call: Call) -> list[Resource]:
    """Watch what the session holds now. Returns what upstream's close releases directly."""
    session = call.session
    with call.guard("listing the session's resources"):
        watch_devices(call)
        if room := session._room_io:
            _watch(call, session, [getattr(room, part) for part in _ROOM_PARTS])
        if host := _own_host(session):
            _watch(call, session, [host._transport], "close")
        parts = [session._amd, session._recorder_io, session._ivr_activity, host, room]
        return _watch(call, session, parts) + _watch_toolsets(call, session, session.tools)
    return []


def watch_devices(call: Call) -> None:
    _watch(call, call.session, _devices(call.session), "on_detached")


def watch_activity(call: Call, activity: AgentActivity) -> list[Resource]:
    """Watch what the activity holds now. Returns its toolsets."""
    with call.guard("listing an agent's resources"):
        # A handoff passes these two on to the next activity, so they are the call's.
        if activity._rt_session is not None and activity.llm is not None:
            watch_owned(call, activity._rt_session, f"{activity.llm.label} session", inline=False)
        if (recognition := activity._audio_recognition) and recognition._turn_detector_stream:
            stream = recognition._turn_detector_stream
            watch_owned(call, stream, "turn detector stream", inline=False)
        return _watch_toolsets(call, activity, [*activity._mcp_tools, *activity.agent.tools])
    return []


def parts_not_reached(call: Call) -> list[Resource]:
    """The host's transport, if the host's close did not get that far. A second one does nothing."""
    steps = call.part(Watched).held_by(call.session)
    hosts = [
        s.target for s in steps if isinstance(s.target, SessionHost) and s.attempts and s.pending
    ]
    return [s for s in steps if not s.attempts and any(s.target is h._transport for h in hosts)]


def toolsets_closing(call: Call) -> list[Task]:
    """Their tasks. Not those that only wait for a toolset inside them."""
    closing = {id(s.target): s for s in call.ledger.running() if isinstance(s.target, llm.Toolset)}
    steps = (s for s in closing.values() if not closing.keys() & map(id, _nested([s.target])))
    return [step.task for step in steps if step.task]


def note_toolsets_in_use(call: Call, activity: AgentActivity) -> None:
    """The activity is about to set them up."""
    tools = [*call.session.tools, *activity.agent.tools]
    for shared in (*_toolsets(tools), *_nested(tools), *(activity.mcp_servers or ())):
        users_of(shared).add(call)


class _OwnIO(list[object]):
    """The devices that the application had given the session before it started."""


def note_own_io(call: Call) -> None:
    """Call this before `start()`, which may put the room's or the recorder's in their place."""
    if not (own := call.part(_OwnIO)):
        own.extend(_devices(call.session))


def detach_io(call: Call) -> None:
    """A session that never started gets back what the application had given it."""
    own = None if call.started else call.part(_OwnIO)
    for (side, kind), device in zip(_IO, own or [None] * len(_IO), strict=True):
        setattr(getattr(call.session, side), kind, device)


def _devices(session: AgentSession[Any]) -> list[object]:
    return [getattr(getattr(session, side), kind) for side, kind in _IO]


def _own_host(session: AgentSession[Any]) -> SessionHost | None:
    """From 1.9.0 the host in a job's room is the job's, and outlives the session."""
    if upstream_is_at_least("1.9.0") and not session._owns_session_host:  # type: ignore[attr-defined, unused-ignore]
        return None
    return session._session_host


def _watch(
    call: Call, holder: object, targets: Iterable[object], method: str = "aclose"
) -> list[Resource]:
    return [r for t in targets if t is not None and (r := watch_shared(call, holder, t, method))]


def _watch_toolsets(call: Call, holder: object, tools: Iterable[object]) -> list[Resource]:
    """Those inside them are only ever closed by the one around them, which may want them open."""
    if not (toolsets := _toolsets(tools)):
        return []
    _watch(call, holder, _nested(toolsets))
    return _watch(call, holder, toolsets)


def _toolsets(tools: Iterable[object]) -> list[llm.Toolset]:
    return [tool for tool in tools if isinstance(tool, llm.Toolset)]


def _nested(tools: Iterable[object]) -> Iterator[llm.Toolset]:
    for toolset in _toolsets(tools):
        inner = _toolsets(getattr(toolset, "_tools", ()))  # a subclass may skip __init__
        yield from inner
        yield from _nested(inner)
