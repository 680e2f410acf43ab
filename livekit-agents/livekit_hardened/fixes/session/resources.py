"""Where upstream keeps the resources of a session and of an activity."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from livekit.agents import llm

from ...cleanup.ledger import Step
from .call import Call
from .releases import hold, own

SESSION_PARTS = ("_amd", "_recorder_io", "_ivr_activity", "_session_host", "_room_io")
_IO = (("input", "audio"), ("input", "video"), ("output", "audio"), ("output", "transcription"))
_ROOM_PARTS = (
    *("_pre_connect_audio_handler", "_audio_input", "_video_input", "_tr_synchronizer"),
    *("_user_tr_output", "_agent_tr_output", "_audio_output"),
)


def enrol_session(call: Call) -> list[Step]:
    """Watch what the session holds now. Returns what upstream's close releases directly."""
    session = call.session
    devices = [getattr(getattr(session, side), kind) for side, kind in _IO]
    _hold(call, session, devices, "on_detached")
    _hold(call, session, [getattr(session._room_io, part, None) for part in _ROOM_PARTS])
    _hold(call, session, [getattr(session._session_host, "_transport", None)], "close")
    _hold(call, session, _nested(session.tools))
    parts = [getattr(session, part) for part in SESSION_PARTS]
    return _hold(call, session, [*parts, *_toolsets(session.tools)])


def enrol_activity(call: Call, activity: Any) -> list[Step]:
    """Watch what the activity holds now. Returns its toolsets."""
    # A handoff passes these two on to the next activity, so they are the call's.
    if (realtime := activity._rt_session) is not None:
        own(call, realtime, f"{activity.llm.label} session", inline=False)
    if detector := getattr(activity._audio_recognition, "_turn_detector_stream", None):
        own(call, detector, "turn detector stream", inline=False)
    tools = [*activity._mcp_tools, *activity.agent.tools]
    _hold(call, activity, _nested(tools))
    return _hold(call, activity, _toolsets(tools))


def detach_io(session: Any) -> None:
    for side, kind in _IO:
        setattr(getattr(session, side), kind, None)


def _hold(call: Call, holder: object, targets: Iterable[Any], method: str = "aclose") -> list[Step]:
    steps = []
    for target in targets:
        if target is not None:
            is_toolset = isinstance(target, llm.Toolset)
            name = f"toolset {target.id!r}" if is_toolset else f"{type(target).__name__}.{method}"
            steps.append(hold(call, holder, target, name, method))
    return [step for step in steps if step]


def _toolsets(tools: Iterable[object]) -> list[llm.Toolset]:
    return [tool for tool in tools if isinstance(tool, llm.Toolset)]


def _nested(tools: Iterable[object]) -> Iterator[llm.Toolset]:
    """Watched, but only ever closed by the toolset around them, which may want them left open."""
    for toolset in _toolsets(tools):
        inner = _toolsets(getattr(toolset, "_tools", ()))
        yield from inner
        yield from _nested(inner)
