"""The caller hangs up while something is stuck. `Call.hang_up` checks the bound and for leaks."""

import pytest

from livekit_hardened import close_report
from plugins.call import Call, exchange, given, struck

pytestmark = pytest.mark.real_time


@pytest.mark.regression
async def test_during_an_mcp_call(tmp_path):
    async with Call(tmp_path) as call:
        await call.start()
        await call.ask()
        call.microphone.say("wait please")
        await given(lambda: "wait" in call.mcp_calls(), "the MCP server gets the call")
        await call.hang_up()

        cut_short = ["user: wait please, heard by primary", "wait: nothing"]
        assert call.transcript() == exchange() + cut_short
        report = close_report(call.session)
        assert report.forced and report.complete
        assert {step.name: step.outcome for step in report.steps}["tool 'wait'"] == "cancelled"


async def test_while_the_stt_ignores_the_close_frame(tmp_path):
    async with Call(tmp_path) as call:
        primary = call.stt.primary
        primary.ignores_close = True
        await call.start()
        await call.ask()
        try:
            await call.hang_up()
        finally:
            await given(lambda: primary.hits["ignores_close"], "the close frame is sent")
        assert call.transcript() == exchange()


@pytest.mark.regression
async def test_while_the_stt_owes_a_transcript(tmp_path):
    async with Call(tmp_path) as call:
        await call.start(last_transcript_wait=60)
        await call.ask()
        call.stt.primary.fault = "silent"
        call.microphone.say("balance please")
        await struck(call.stt.primary)
        # Upstream waits only if its latest transcript is more than half a second old.
        await call.stay_quiet(0.6, every=0.1)
        await call.hang_up()
        assert close_report(call.session).forced
        assert call.transcript() == exchange()


async def test_while_the_llm_is_silent(tmp_path):
    async with Call(tmp_path) as call:
        call.llm.primary.fault = "silent"
        await call.start()
        call.microphone.say("balance please")
        await struck(call.llm.primary)
        await call.hang_up()
        assert call.transcript() == exchange()[:1]
        assert call.llm.changes == [], "a hang-up is no failure of the provider"


async def test_while_the_tts_stalls_in_mid_utterance_and_ignores_the_close_frame(tmp_path):
    async with Call(tmp_path) as call:
        primary = call.tts.primary
        primary.fault, primary.ignores_close = "stall", True
        await call.start()
        call.microphone.say("balance please")
        await struck(primary)
        await given(call.speaker.voices, "the reply begins")
        await call.hang_up()
        assert call.transcript() == exchange()
        assert call.tts.changes == [], "a hang-up is no failure of the provider"
    # The socket is the pool's, which closes it with the plugin.
    assert primary.hits["ignores_close"] == 1


@pytest.mark.regression
@pytest.mark.parametrize("kind", ["stt", "llm", "tts"])
async def test_with_a_probe_in_flight(tmp_path, kind):
    async with Call(tmp_path) as call:
        pair = getattr(call, kind)
        pair.primary.fault = "500"

        @pair.adapter.on(f"{kind}_availability_changed")
        def before_the_probe(_):
            pair.primary.fault = "no_answer"

        await call.start()
        await given(lambda: call.stt.backup.streams or kind != "stt", "the backup connects")
        await call.ask()
        await given(lambda: pair.primary.hits["no_answer"], "a probe is left waiting")
        await call.hang_up()
        assert pair.primary.streams == []
        assert pair.changes == ["primary down"]
