"""Which turn a provider's metrics belong to."""

import pytest
from livekit.agents import Agent, llm, tts
from livekit.plugins.faults import LLM, TTS, offline_session

from livekit_hardened.confirm.support import settle


def ids_seen_by_handlers(provider):
    """Many handlers, so that some come before the session's own even in hash order."""
    seen = []

    class FirstInASet:
        def __hash__(self):
            return 0

        def __call__(self, metrics):
            seen.append(metrics.speech_id)

    provider.on("metrics_collected", FirstInASet())
    for _ in range(300):
        provider.on("metrics_collected", lambda metrics: seen.append(metrics.speech_id))
    return seen


@pytest.mark.regression
@pytest.mark.parametrize("kind", ["llm", "tts"])
@pytest.mark.parametrize("subscribed", ["before start", "before a handoff", "behind an adapter"])
async def test_every_metrics_handler_sees_the_speech_id(faults, kind, subscribed):
    provider = {"llm": LLM, "tts": TTS}[kind](faults)
    adapter = {"llm": llm, "tts": tts}[kind].FallbackAdapter
    given = adapter([provider]) if subscribed == "behind an adapter" else provider
    async with offline_session(faults, **{kind: given}) as session:
        if subscribed == "before a handoff":
            await session.start(Agent(instructions=""))
            seen = ids_seen_by_handlers(provider)
            session.update_agent(Agent(instructions=""))
            await settle()
        else:
            seen = ids_seen_by_handlers(given)
            await session.start(Agent(instructions=""))

        for _ in range(2):
            seen.clear()
            speech = await session.generate_reply(user_input="hello")
            assert set(seen) == {speech.id}


async def test_a_request_outside_any_turn_has_no_speech_id(faults):
    provider = TTS(faults)
    seen = ids_seen_by_handlers(provider)
    async with provider.synthesize("hello") as stream:
        await stream.collect()
    assert set(seen) == {None}
