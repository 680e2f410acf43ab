"""Whether a close is waiting for the application's work, or for something else.

Work has the `finish` budget, and everything else only `drain`. What is in doubt counts as work.
"""

from __future__ import annotations

import itertools

from livekit.agents import AgentTask, RunContext, llm, tts
from livekit.agents.voice import SpeechHandle, io
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import _STTPipeline

from ...aio import internals, stacks
from ...aio.stacks import Frame
from ...aio.waiting import Task
from ...providers import repeatable
from ...session.call import Call, claim_of
from ...session.playout import Playout, playout_of
from ...session.tasks import Role
from . import tool_results

_DEVICES = (io.AudioInput, io.VideoInput, io.AudioOutput, io.TextOutput)
_TURN = "_user_turn_completed_task"
_AWAITING_A_TASK = "__await_impl"
_LLM_NODE = "_llm_inference_task"


class Work:
    def __init__(self, call: Call, *, drains: bool) -> None:
        self._call, self._drains = call, drains
        self._flow: dict[Task, object] = {}
        self._playout = self._find_playout()
        self._position = self._playout.played() if self._playout else 0.0
        self.played = 0.0
        """Seconds of speech that have played since the close began."""

    def running(self) -> list[Task]:
        """The tools, hooks, toolsets and nodes that are not just waiting for the session."""
        call = self._call
        idle = tool_results.to_be_cancelled(call)
        closing = [s.task for s in call.ledger.running() if isinstance(s.target, llm.Toolset)]
        alive = (task for task in call.tasks.alive() if task not in idle)
        return [task for task in alive if task in closing or self._is_at_work(task)]

    def speech_has_moved(self) -> bool:
        """Whether audio has played or a node has had input, since this was last asked."""
        playout, played = self._find_playout(), 0.0
        position = playout.played() if playout else 0.0
        if playout is self._playout:
            played = max(0.0, position - self._position)
        before, self._playout, self._position = self._flow, playout, position
        self._flow = {
            task: internals.awaited_by(task) for task in self._call.tasks.alive(Role.NODE)
        }
        if not self.speaking():
            return False
        self.played += played
        return played > 0 or any(before.get(t, now) is not now for t, now in self._flow.items())

    def speech_is_due(self) -> bool:
        """Whether there is speech to wait for, which no provider or device is known to hold up."""
        if not (speaking := self.speaking()):
            return False
        if any(map(_holds_speech_back, speaking)):
            return True
        tasks = self._call.tasks
        is_realtime = any(activity._rt_session is not None for activity in speaking)
        producing = tasks.alive(Role.NODE, Role.SPEECH)
        owners = [frame.owner for task in producing for frame in stacks.of_task(task)]
        playout = self._find_playout()
        if self._drains and playout and playout.is_waiting and _has(owners, io.AudioOutput):
            return True  # for a listener
        is_held_up = _has(owners, _DEVICES) or any(map(_owes_output, owners))
        return not (is_held_up or is_realtime or any(map(tasks.is_releasing, producing)))

    def speaking(self) -> list[AgentActivity]:
        activities = self._call.open_activities()
        return [a for a in activities if a.current_speech and not a.current_speech.interrupted]

    def _find_playout(self) -> Playout | None:
        output = self._call.session.output.audio
        return playout_of(output) if output else None

    def _is_at_work(self, task: Task) -> bool:
        if (claim := claim_of(task)) is None or claim.role in (Role.RELAY, Role.PROBE):
            return False
        if claim.role is Role.TOOLSET:
            return True
        if claim.role is not Role.WORK and (claim.name or self._call.tasks.is_releasing(task)):
            return False  # a provider's request, or its stream's close
        if claim.role is Role.BACKGROUND and not claim.cancelled:
            return False
        frames = [frame for frame in stacks.of_task(task) if not frame.is_runtime]
        if claim.role is Role.WORK:
            in_upstream = bool(frames) and frames[-1].function == _TURN
            return not in_upstream and not any(map(self._awaits_the_session, frames))
        owners = [frame.owner for frame in frames]
        if claim.role is Role.BACKGROUND and not _has(owners, _STTPipeline):
            return False  # of these, only `stt_node` has a clean-up of the application's
        if _has(owners, _DEVICES):
            return False
        if not claim.cancelled:
            if any(frame.function == _LLM_NODE for frame in frames):  # it has no input to wait for
                return not any(map(_owes_output, owners))
            # Any other node may only be reading from upstream.
            frames = list(itertools.takewhile(lambda f: not f.is_framework, frames[::-1]))[::-1]
        own = next((frame for frame in frames if not frame.is_framework), None)
        return own is not None and not own.module.startswith("livekit.plugins.")

    def _awaits_the_session(self, frame: Frame) -> bool:
        """For its speech, or for an `AgentTask`, whose own work is counted by itself."""
        owner = frame.owner
        if isinstance(owner, AgentTask) and frame.function == _AWAITING_A_TASK:
            return any(owner._old_agent is activity.agent for activity in self._call.activities)
        speech = owner.speech_handle if isinstance(owner, RunContext) else owner
        if isinstance(speech, SpeechHandle) and frame.function == "wait_for_playout":
            return any((claim := claim_of(t)) and claim.call is self._call for t in speech._tasks)
        return False


def may_have_effects(stream: object) -> bool:
    """A model that we do not know may be running tools of its own."""
    return isinstance(stream, llm.LLMStream) and not _owes_output(stream)


def _owes_output(stream: object) -> bool:
    """Whether this is a request to known hosted models, which have all that they need."""
    if isinstance(stream, llm.LLMStream):
        models = getattr(stream._llm, "_llm_instances", [stream._llm])
        return all(repeatable.may_ask_twice(model, stream._tools) for model in models)
    if isinstance(stream, (tts.SynthesizeStream, tts.ChunkedStream)):
        has_text = isinstance(stream, tts.ChunkedStream) or stream._input_ch.closed
        voices = getattr(stream._tts, "_tts_instances", [stream._tts])
        return has_text and all(map(repeatable.may_ask_twice, voices))
    return False


def _has(owners: list[object], kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(owner, kinds) for owner in owners)


def _holds_speech_back(activity: AgentActivity) -> bool:
    """While the caller talks, or until it is known whether a machine has answered."""
    return not (activity._user_silence_event.is_set() and activity._authorization_allowed.is_set())
