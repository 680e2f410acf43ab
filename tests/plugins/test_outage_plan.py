"""An outage plan's phrases, made by the official voices and heard once those are down."""

import pytest

from livekit_hardened import OutagePlan, call_report, set_outage_plan
from plugins.call import comes_true, given, struck
from plugins.default_call import TTSS, DefaultCall

pytestmark = [pytest.mark.real_time, pytest.mark.regression]


@pytest.mark.parametrize(
    ("voice", "adapters"), [*((voice, False) for voice in TTSS), ("cartesia", True)]
)
async def test_the_apology_is_heard_in_a_voice_that_has_gone_silent(voice, adapters):
    async with DefaultCall(voice, adapters=adapters) as call:
        set_outage_plan(call.session, OutagePlan(apology="Sorry about that.", give_up_after=1))
        await call.session.say("Good evening.")
        await given(call.speaker.voices, "a greeting")
        for server in call.tts.servers:
            server.fault = "silent"
        call.speaker.forget()
        call.session.say("This is never heard.")
        await struck(call.tts.primary)
        assert await comes_true(lambda: call.closes)
        assert call_report(call.session).plan_steps == ("apology",)
        assert (list(call.speaker.voices()), call.errors) == (["primary"], [])
