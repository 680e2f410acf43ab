"""Defect: an `AgentTask` that finishes closes its toolsets and MCP servers, even those that the
agent which awaits it goes on using.

Guarantee: what is shared is set up once, and closed by the last agent that holds it.
Affects: every supported release.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from livekit.agents import Agent, AgentSession, AgentTask, llm
from livekit.agents.llm.async_toolset import AsyncToolset
from livekit.agents.voice.agent_activity import AgentActivity

from ..patching import Original, Patch
from ..patching.objects import intercepting
from ..session import lifecycle
from ..session.call import Call
from ..session.state import state_of

_Objects = dict[int, Any]
"""By `id`, since a toolset may be unhashable."""


@dataclass
class _Holding:
    """What is known of an open activity's toolsets, by `id`."""

    set_up: set[int] = field(default_factory=set)
    closed: set[int] = field(default_factory=set)
    """By another activity, which could not count on this one being closed after it."""


@dataclass
class _Toolsets:
    """Of a session."""

    open: dict[AgentActivity, _Holding] = field(default_factory=dict)
    """Its open activities, oldest first."""
    released: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    """What its agents have closed, and none has set up since."""


def _of(session: AgentSession[Any]) -> _Toolsets:
    return state_of(session).part(_Toolsets)


def _within(tools: Iterable[object]) -> _Objects:
    """The toolsets among `tools`, with those nested in them and their MCP servers."""
    found: _Objects = {}
    for toolset in tools:
        if isinstance(toolset, llm.Toolset):
            found[id(toolset)] = toolset
            found |= _within(getattr(toolset, "_tools", ()))  # a subclass may skip __init__
            if (server := getattr(toolset, "_mcp_server", None)) is not None:
                found[id(server)] = server
    return found


def _closed_by(activity: AgentActivity) -> _Objects:
    return _within([*activity._mcp_tools, *activity.agent.tools])


def _setting_up(self: AgentActivity, *_: Any, **__: Any) -> Iterator[None]:
    """A toolset that counts its users would never close if it had two set-ups and one close."""
    known, own = _of(self.session), _within(self.agent.tools)
    holding = known.open[self] = _Holding()
    lent: set[int] = set()
    for holder, held in known.open.items():
        lent |= (held.set_up - held.closed) & _closed_by(holder).keys()
    for key in own:
        known.released.pop(key, None)

    async def set_up_once(set_up: Original, toolset: object) -> object:
        result = toolset if id(toolset) in lent else await set_up()
        holding.set_up.add(id(toolset))
        return result

    toolsets = [each for each in own.values() if isinstance(each, llm.Toolset)]
    with intercepting(toolsets, "setup", set_up_once):
        yield


def _outlives(other: AgentActivity, activity: AgentActivity) -> bool:
    """A close may never reach a paused agent, unless that agent awaits this one."""
    agent: Agent | None = activity.agent
    while isinstance(agent, AgentTask) and agent is not other.agent:
        agent = agent._old_agent
    return agent is other.agent or not activity.session._closing


def _hand_over(activity: AgentActivity, afterwards: contextlib.ExitStack) -> list[object]:
    """Returns what the activity must leave open, which the newest other holder then gets."""
    session, closing = activity.session, _closed_by(activity)
    open_now, released = _of(session).open, _of(session).released
    if activity not in open_now:  # its start failed before any set-up, or its close was cut short
        return [v for k, v in closing.items() if not session._closing or k in released]
    kept = [closing.pop(key) for key in open_now.pop(activity, _Holding()).closed & closing.keys()]
    for holder in reversed(open_now):
        if not _outlives(holder, activity):
            continue
        own = _closed_by(holder)
        for key in closing.keys() & (own.keys() | _within(session.tools).keys()):
            kept.append(shared := closing.pop(key))
            if isinstance(shared, AsyncToolset):  # or late results would go to a closed agent
                owner = holder if key in own else None
                afterwards.callback(shared._attach_activity, activity=owner, session=session)
    for held in open_now.values():
        held.closed |= closing.keys() & held.set_up
    return kept


async def _leave_open(_aclose: Original, shared: object) -> None:
    """Its running tools still end with the task, as on stock: the parent may count on that."""
    for toolset in _within([shared]).values():
        if isinstance(toolset, AsyncToolset):
            await toolset._executor.drain()
            await toolset._executor.aclose()  # it can be used again


def _closing(self: AgentActivity, *_: Any, **__: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if kept := _hand_over(self, stack):
            stack.enter_context(intercepting(kept, "aclose", _leave_open))
        closing = {k: v for k, v in _within(self.agent.tools).items() if k not in map(id, kept)}
        yield
    if closing and self.agent._activity is not self:  # else an earlier attempt has failed half-way
        _of(self.session).released.update(closing)


def _forget_last_call(call: Call) -> None:
    if not call.session._started:
        _of(call.session).open.clear()
        _of(call.session).released.clear()


def plan(patch: Patch) -> None:
    patch.uses(AsyncToolset, "aclose", "_executor", "drain", "aclose")
    lifecycle.on_start(patch, _forget_last_call)
    patch.around(AgentActivity, "_setup_toolsets", _setting_up)
    patch.around(AgentActivity, "aclose", _closing)
