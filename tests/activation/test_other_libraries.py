"""Other libraries' wrappers stay on upstream's classes, and ours stay off the application's."""

import pytest
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes

from activation.test_activation import NO_HOOK, ORDERED, run
from livekit_hardened import close_report
from support import settle

TRACE_EMIT = """
import functools
from livekit import rtc

def trace(original):
    {decorator}
    def traced(self, *args):
        seen.append(args[0])
        return original(self, *args)
    return traced

seen = []
rtc.EventEmitter.emit = trace(rtc.EventEmitter.emit)
"""
EVERY_HANDLER_RUNS = """
emitter, calls = rtc.EventEmitter(), []
emitter.on("y", lambda: None + 1)
emitter.on("y", lambda: calls.append("second"))
try:
    emitter.emit("y")
except TypeError:
    print(calls, fixed(), seen[-2:])
"""


@pytest.mark.parametrize("decorator", ["", "@functools.wraps(original)"])
@pytest.mark.parametrize("hook", ["", NO_HOOK], ids=["after the fix", "before the fix"])
def test_a_tracer_on_emit_is_kept(hook, decorator):
    install = "import livekit.agents, livekit_hardened; livekit_hardened.install()"
    tracer = TRACE_EMIT.format(decorator=decorator)
    result = run(hook, tracer, install, ORDERED, EVERY_HANDLER_RUNS)
    assert result.stdout.strip() == "['second'] True ['y', 'x']", result.stderr


async def test_a_call_leaves_nothing_on_the_applications_classes_or_objects(faults):
    class Tools(llm.Toolset):
        async def aclose(self):
            await faults.at("closed")

    class Speaker(fakes.AudioOutput):
        pass

    session, tools, speaker = fakes.offline_session(faults), Tools(id="tools"), Speaker(faults)
    stream = session.llm.chat(chat_ctx=llm.ChatContext())
    await stream.aclose()
    classes = (Tools, Speaker, type(stream))
    before = [dict(vars(cls)) for cls in classes]
    session.output.audio = speaker
    await session.start(Agent(instructions="", tools=[tools]))
    session.input.audio.say("hello")
    await settle(5)
    await session.aclose()

    assert faults.visits("closed") == 1
    assert "toolset 'tools'" in [step.name for step in close_report(session).steps]
    assert [dict(vars(cls)) for cls in classes] == before
    assert {"aclose", "on_detached"} & {*vars(tools), *vars(speaker)} == set()
