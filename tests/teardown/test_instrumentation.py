"""Task factories and tracers change neither what a close does nor what its report says."""

import asyncio
import collections.abc
import contextlib

import pytest
import sentry_sdk
from livekit.plugins import faults as fakes
from opentelemetry.instrumentation.asyncio import AsyncioInstrumentor
from sentry_sdk.integrations.asyncio import AsyncioIntegration

from livekit_hardened import TeardownBudget, close_report, set_teardown_budget
from support import ends_within, events, python, reached, settle
from teardown.contract import BOUND, closes_in_time
from teardown.sites import Caller, CustomNodes, Phone, calls

needs_eager = pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="Python 3.12")


@contextlib.contextmanager
def nothing():
    yield


@contextlib.contextmanager
def sentry():
    """With no DSN, so that it sends nothing."""
    integrations = [AsyncioIntegration()]
    sentry_sdk.init(dsn="", integrations=integrations, default_integrations=False)
    integrations[0].setup_once()  # Sentry does this for the first loop of a process only
    assert asyncio.get_running_loop().get_task_factory() is not None
    yield
    sentry_sdk.get_global_scope().set_client(None)


@contextlib.contextmanager
def opentelemetry():
    with pytest.MonkeyPatch.context() as patch:
        names = "_execute_tool,_llm_inference_task,_main_task,_context_aware_coro,run"
        patch.setenv("OTEL_PYTHON_ASYNCIO_COROUTINE_NAMES_TO_TRACE", names)
        AsyncioInstrumentor().instrument()
    try:
        yield
    finally:
        AsyncioInstrumentor().uninstrument()


def factory(wrap):
    @contextlib.contextmanager
    def installed():
        def create(loop, coro, **options):
            return asyncio.Task(wrap(coro), loop=loop, **options)

        asyncio.get_running_loop().set_task_factory(create)
        yield
        assert asyncio.get_running_loop().get_task_factory() is create

    return installed


async def timed(coro):
    return await coro


class Driver(collections.abc.Coroutine):
    def __init__(self, coro):
        self.coro = coro

    def send(self, value):
        return self.coro.send(value)

    def throw(self, *error):
        return self.coro.throw(*error)

    def __await__(self):
        return self.coro.__await__()


SET_UPS = {
    "sentry": sentry,
    "opentelemetry": opentelemetry,
    "wrapping function": factory(timed),
    "wrapping object": factory(Driver),
}
SCENES = {
    "reply": ("tts.disconnect", "hang", Phone.reply, {}),
    "tool": ("agent.tool", "hang", calls("look_up"), {}),
    "node": ("agent.llm_node", "swallow_cancellation", Phone.reply, {"agent": CustomNodes}),
    "hook": ("agent.on_user_turn_completed", "hang", Phone.speak, {}),
    "release": ("agent_tools.close", "fail", Phone.reply, {}),
}


async def outcome(set_up, point, fault, move, options, budget=(20, 5)):
    with set_up():
        phone = Phone(faults := fakes.Faults(), **options)
        set_teardown_budget(phone.session, TeardownBudget(*budget))
        getattr(faults, fault)(point)
        await phone.start()
        await move(phone)
        await settle(budget[0] / 20)
        phone.session.shutdown()
        await reached(faults, point)
        await ends_within(BOUND + 3, phone.session.aclose())
        steps = close_report(phone.session).steps
        faults.recover()
    return {
        "closes": len(phone.closes),
        "open": faults.still_open,
        "history": [(i.type, getattr(i, "text_content", "")) for i in phone.session.history.items],
        "steps": sorted((step.name, step.outcome, str(step.location)) for step in steps),
    }


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_degraded_close_is_the_same_as_without(set_up, scene):
    plain = fakes.run(outcome(nothing, *SCENES[scene]))
    assert any(result != "ok" for _, result, _ in plain["steps"])
    assert scene != "reply" or plain["history"][-1][1].startswith("word word")
    assert fakes.run(outcome(SET_UPS[set_up], *SCENES[scene])) == plain


def test_uvloop_gives_the_same_close():
    uvloop = pytest.importorskip("uvloop")
    scene = (*SCENES["tool"], (0.5, 5))
    ours, plain = uvloop.run(outcome(nothing, *scene)), fakes.run(outcome(nothing, *scene))
    assert [step for step in ours["steps"] if step[1] != "ok"] == [
        step for step in plain["steps"] if step[1] != "ok"
    ]
    assert (ours["closes"], ours["open"]) == (1, [])


@needs_eager
@pytest.mark.parametrize("hook", ["on_enter", "on_exit"])
async def test_eager_tasks_are_owned_from_their_first_step(faults, hook):
    """Without STT or VAD, since upstream's own streams fail under an eager factory."""
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    own = []

    async def start_own_task_and_hang():
        own.append(asyncio.create_task(asyncio.sleep(100, "saved")))
        await asyncio.Event().wait()

    faults.call(f"agent.{hook}", start_own_task_and_hang)
    session = fakes.offline_session(faults, stt=None, vad=None)
    set_teardown_budget(session, TeardownBudget(20, 5))
    closes = events(session, "close")
    await session.start(Caller(faults))
    await closes_in_time(session)
    report = close_report(session)
    assert (len(closes), faults.still_open, report.complete) == (1, [], True)
    [step] = [step for step in report.steps if step.name == f"Caller.{hook}"]
    assert (step.outcome, step.location.function) == ("cancelled", hook)
    assert await own[0] == "saved"


@needs_eager
def test_an_idle_session_closes_under_eager_tasks():
    """In a process of its own, since the fault was a crash of Python 3.12.1."""
    program = """if True:
        import asyncio
        from livekit.agents import Agent, AgentSession
        from livekit_hardened import close_report

        async def main():
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            session = AgentSession(vad=None, turn_handling={"turn_detection": "manual"})
            await session.start(Agent(instructions=""))
            await session.aclose()
            print(close_report(session))

        asyncio.run(main())
    """
    result = python("-c", program)
    assert (result.returncode, result.stdout[:11]) == (0, "clean close"), result.stderr
