"""Whether a close is waiting for the application's work, or for something else.

Work has the `finish` budget, and everything else only `drain`. What is in doubt counts as work.
"""

from __future__ import annotations

import itertools

from livekit.agents import AgentTask, RunContext, llm, tts
from livekit.agents.voice import SpeechHandle, io
from livekit.agents.voice.agent_activity import AgentActivity
from livekit.agents.voice.audio_recognition import _STTPipeline

from ...aio import stacks, waits
from ...aio.stacks import Frame
from ...call.call import Call
from ...call.playout import Playout, playout_of
from ...call.tasks import Role, Task, claim_of
from ...patching import Patch
from ...providers import repeatable
from . import tool_results

_DEVICES = (io.AudioInput, io.VideoInput, io.AudioOutput, io.TextOutput)
_TURN = "_user_turn_completed_task"
_AWAITING_A_TASK = "__await_impl"
_REQUESTS = (llm.LLMStream, tts.SynthesizeStream, tts.ChunkedStream)


class Work:
    def __init__(self, call: Call, *, drains: bool) -> None:
        self._call, self._drains = call, drains
        self._flow: list[object] = []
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
        self._flow = [waits.awaited_by(task) for task in self._call.tasks.alive(Role.NODE)]
        if not self._speaking():
            return False
        self.played += played
        return played > 0 or self._flow != before

    def speech_is_due(self) -> bool:
        """Whether a draining close's speech is silent for some other reason than a fault."""
        if not self._drains or not (speaking := self._speaking()):
            return False
        return (
            any(map(_holds_speech_back, speaking))
            or self._awaits_listener()
            or self._awaits_unknown_model()
        )

    def _speaking(self) -> list[AgentActivity]:
        activities = self._call.open_activities()
        return [a for a in activities if a.current_speech and not a.current_speech.interrupted]

    def _find_playout(self) -> Playout | None:
        output = self._call.session.output.audio
        return playout_of(output) if output else None

    def _awaits_listener(self) -> bool:
        playout = self._find_playout()
        frames = (f for t in self._call.tasks.alive(Role.SPEECH) for f in stacks.of_task(t))
        is_given = any(isinstance(frame.owner, io.AudioOutput) for frame in frames)
        return is_given and playout is not None and playout.is_waiting

    def _awaits_unknown_model(self) -> bool:
        """A model that we do not know may be running tools, or be a slow local one."""
        for step in self._call.resources.owned():
            if not step.attempts and isinstance(stream := step.target, _REQUESTS):
                model = stream._llm if isinstance(stream, llm.LLMStream) else stream._tts
                if not all(map(repeatable.may_ask_twice, _providers_of(model))):
                    return True
        return False

    def _is_at_work(self, task: Task) -> bool:
        if (claim := claim_of(task)) is None or claim.role in (Role.RELAY, Role.PROBE):
            return False
        if claim.role is Role.TOOLSET:
            return True
        if claim.role is not Role.WORK and (claim.name or self._call.tasks.is_releasing(task)):
            return False  # a provider's request, or its stream's close
        frames = [frame for frame in stacks.of_task(task) if not frame.is_runtime]
        if claim.role is Role.WORK:
            in_upstream = bool(frames) and frames[-1].function == _TURN
            return not in_upstream and not any(map(self._awaits_the_session, frames))
        if claim.role is Role.BACKGROUND:  # of these, only the clean-up of `stt_node`
            is_stt = any(isinstance(frame.owner, _STTPipeline) for frame in frames)
            if not (is_stt and claim.cancelled):
                return False
        if any(isinstance(frame.owner, _DEVICES) for frame in frames):
            return False
        if not claim.cancelled:  # it may only be reading from upstream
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


def _providers_of(model: object) -> list[object]:
    if isinstance(model, llm.FallbackAdapter):
        return list(model._llm_instances)
    return list(model._tts_instances) if isinstance(model, tts.FallbackAdapter) else [model]


def _holds_speech_back(activity: AgentActivity) -> bool:
    """While the caller talks, or until it is known whether a machine has answered."""
    return not (activity._user_silence_event.is_set() and activity._authorization_allowed.is_set())


def plan(patch: Patch) -> None:
    patch.require(AgentActivity, _TURN, "_user_silence_event", "_authorization_allowed")
    patch.require(AgentTask, "_old_agent", f"_AgentTask{_AWAITING_A_TASK}")
    patch.require(SpeechHandle, "_tasks", "wait_for_playout")
    patch.require(RunContext, "speech_handle", "wait_for_playout")
    patch.require(llm.FallbackAdapter, "_llm_instances")
    patch.require(tts.FallbackAdapter, "_tts_instances")
