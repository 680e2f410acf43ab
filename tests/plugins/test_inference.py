"""Spoken calls on `inference.*`, which most applications run."""

import asyncio

import pytest
from livekit.agents import APIStatusError, inference, llm

from plugins.call import given
from plugins.inference_call import MODELS, InferenceCall
from plugins.inference_servers import CREDENTIALS

pytestmark = pytest.mark.real_time
regression = pytest.mark.regression

DELAY = 2  # a healthy server needs far less, even on a busy machine


def outcome(call):
    """Who heard, wrote and spoke the last turn, and how often the tool has run."""
    served = [
        [text.split()[-1] for text in call.said_by("user")],
        [text.split()[1] for text in call.said_by("assistant")],
    ]
    return [*served, list(call.speaker.voices()), call.tool_runs]


def served_by_backups(*kinds):
    names = {kind: "backup" if kind in kinds else "primary" for kind in MODELS}
    return [[names["stt"]], [names["llm"]], [names["tts"]], 1]


async def test_model_strings_reach_the_gateway():
    async with InferenceCall(adapters=False) as call:
        await call.start()
        for _ in range(2):
            await call.ask()
        assert call.said_by("user") == ["balance please, heard by primary"] * 2
        assert call.said_by("assistant") == ["The primary says 42 euros."] * 2
        assert (call.tool_runs, call.errors) == (2, [])


@pytest.mark.parametrize(
    ("model", "secret", "status"),
    [(MODELS["llm"][0], "another secret, just as long as it", 401), ("openai/none", None, 404)],
)
async def test_the_gateway_refuses_a_bad_token_or_model(model, secret, status):
    async with InferenceCall() as call:
        credentials = CREDENTIALS | ({"api_secret": secret} if secret else {})
        async with inference.LLM(model, base_url=f"{call.gateway.url}/v1", **credentials) as model:
            with pytest.raises(APIStatusError) as refusal:
                await model.chat(chat_ctx=llm.ChatContext.empty()).collect()
        assert refusal.value.status_code == status


async def test_slow_but_healthy_primaries_cause_no_request_to_a_backup():
    async with InferenceCall() as call:
        call.stt.primary.latency = 1
        call.llm.primary.thinking_seconds = call.tts.primary.thinking_seconds = 1
        await call.start()
        await call.ask()
        assert outcome(call) == served_by_backups()
        assert [(pair.backup.requests, pair.changes) for pair in call.pairs.values()] == [
            (0, [])
        ] * 3


@regression
@pytest.mark.parametrize(
    ("kind", "ailments"),
    [
        ("stt", ["500", "no_answer", "silent", "frozen"]),
        ("llm", ["500", "429", "no_answer", "silent", "only_keepalives", "drop_in_tool_call"]),
        ("tts", ["500", "no_answer", "silent"]),
    ],
)
async def test_the_backup_serves_the_turn_whatever_ails_the_primary(kind, ailments, monkeypatch):
    """With the variable alone, which vouches for no provider."""
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", str(DELAY))

    async def scene(fault):
        async with InferenceCall() as call:
            primary = call.pairs[kind].primary
            primary.fault = fault
            await call.start()
            await call.ask()
            await given(lambda: primary.hits[fault], fault)
            return outcome(call), call.errors

    outcomes = dict(zip(ailments, await asyncio.gather(*map(scene, ailments)), strict=True))
    assert outcomes == dict.fromkeys(ailments, (served_by_backups(kind), []))


@regression
async def test_all_three_primaries_go_silent_at_once():
    async with InferenceCall(hedge_delay=0.5) as call:
        for pair in call.pairs.values():
            pair.primary.fault = "silent"
        await call.start()
        await call.ask()
        assert (outcome(call), call.errors) == (served_by_backups(*MODELS), [])


@regression
async def test_one_stuck_request_does_not_cost_the_primaries_their_place():
    async with InferenceCall(hedge_delay=DELAY, tool=False) as call:
        for server in (call.llm.primary, call.tts.primary):
            server.fault, server.strikes_left = "silent", 1
        await call.start()
        await call.ask()
        assert list(call.speaker.voices()) == ["backup"]
        await call.ask()
        assert outcome(call)[1:3] == [["backup", "primary"], ["primary"]]
        assert (call.llm.changes, call.tts.changes, call.errors) == ([], [], [])


@regression
async def test_an_stt_that_drops_in_mid_utterance_loses_no_words():
    async with InferenceCall() as call:
        call.stt.primary.fault = "drop"
        await call.start()
        await call.ask()
        await given(lambda: call.stt.primary.hits["drop"], "the socket drops")
        assert call.said_by("user") == ["balance please, heard by primary"]
        assert (call.tool_runs, call.stt.backup.requests) == (1, 0)


@regression
async def test_a_tts_that_drops_in_mid_reply_is_replaced_at_once():
    async with InferenceCall(tool=False) as call:
        call.tts.primary.fault = "drop_in_reply"
        await call.start()
        await call.ask()
        await given(lambda: call.tts.primary.hits["drop_in_reply"], "the socket drops")
        assert list(call.speaker.voices()) == ["primary", "backup"]
        assert not call.session.history.items[-1].interrupted
        await call.ask()
        assert list(call.speaker.voices()) == ["backup"]
