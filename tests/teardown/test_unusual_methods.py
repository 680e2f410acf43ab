"""The application's hooks and releases work as on stock when they are not plain methods."""

from types import MethodType
from unittest import mock

import pytest
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes

from support import settle

HOOK = "on_user_turn_completed"


@pytest.fixture
def classes():
    class Desk(Agent):
        pass

    class Tools(llm.Toolset):
        pass

    return {HOOK: Desk, "aclose": Tools}


async def one_turn(session, classes):
    await session.start(classes[HOOK](instructions="", tools=[classes["aclose"](id="tools")]))
    session.input.audio.say("hello")
    await settle(5)
    await session.aclose()


async def test_a_release_may_be_a_static_method(faults, classes):
    class Speaker(fakes.AudioOutput):
        on_detached = staticmethod(lambda: faults.passes("detached"))

    classes["aclose"].aclose = staticmethod(lambda: faults.at("closed"))
    session = fakes.offline_session(faults)
    session.output.audio = Speaker(faults)
    await one_turn(session, classes)
    assert (faults.visits("closed"), faults.visits("detached")) == (1, 1)


@pytest.mark.parametrize("name", [HOOK, "aclose"])
async def test_a_mock_counts_its_calls(faults, classes, name):
    with mock.patch.object(classes[name], name, autospec=True):
        await one_turn(fakes.offline_session(faults), classes)
        assert getattr(classes[name], name).call_count == 1


@pytest.mark.parametrize("name", [HOOK, "aclose"])
async def test_a_decorator_that_is_an_object_keeps_its_state(faults, classes, name):
    class Counter:
        calls = 0

        def __get__(self, instance, owner):
            return self if instance is None else MethodType(self, instance)

        async def __call__(self, *args, **kwargs):
            self.calls += 1

    setattr(classes[name], name, Counter())
    await one_turn(fakes.offline_session(faults), classes)
    assert getattr(classes[name], name).calls == 1


async def test_the_default_hook_can_be_mocked_after_a_call(faults, classes):
    await one_turn(fakes.offline_session(faults), classes)
    with mock.patch.object(Agent, HOOK):
        await one_turn(fakes.offline_session(faults), classes)
        getattr(classes[HOOK], HOOK).assert_awaited_once()
