"""Toolsets in a session that is started a second time."""

from livekit.plugins import faults as fakes

from call_rig import CallRig
from midcall.turns import Clerk
from support import settle


class Cold(fakes.TTS):
    def prewarm(self):
        raise OSError


async def test_one_that_the_last_call_closed_is_closed_again_after_a_failed_handoff(faults):
    toolset = fakes.Toolset(faults)
    call = await CallRig(faults).start(Clerk(faults, "a", tools=[toolset]))
    await call.end()

    await toolset.setup()  # as an application does that connects ahead of the call
    await call.start(Clerk(faults, "b"))
    call.session.update_agent(Clerk(faults, "c", tts=Cold(faults), tools=[toolset]))
    await settle()
    await call.end()
    assert (faults.visits("toolset.close"), "toolset" in faults.still_open) == (2, False)
