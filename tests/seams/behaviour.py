"""For each fix, a short program whose result shows that it works. Public API only."""

import asyncio
import contextlib
import functools
import io
import os

import pytest
from livekit import rtc
from livekit.agents import Agent, AgentServer, JobExecutorType, llm, stt, tts, utils
from livekit.agents.observability import Tagger
from livekit.plugins import faults as fakes
from prometheus_client import REGISTRY

from failover.rigs import Rig
from layout import PACKAGE
from livekit_hardened import (
    TeardownBudget,
    close_report,
    on_stall,
    set_hedge_delay,
    set_teardown_budget,
)
from midcall import turns
from support import events, now, other_tasks, reached, settle
from teardown.sites import CustomNodes, Phone, calls


async def tagger():
    tags = Tagger()
    tags.success("booked")
    tags.add("lk.fail")
    return sorted(tags.tags), tags.outcome_reason


async def event_emitter():
    emitter, seen = rtc.EventEmitter(), []
    emitter.once("x", lambda: seen.append("once"))
    emitter.on("x", seen.append)
    emitter.emit("x", 1)
    emitter.off("x", seen.append)
    emitter.emit("x", 2)
    return seen


async def speech_id():
    session = fakes.offline_session(fakes.Faults())
    stamped = []
    session.llm.on("metrics_collected", lambda metrics: stamped.append(bool(metrics.speech_id)))
    await session.start(Agent(instructions=""))
    await session.generate_reply(user_input="hello")
    await session.aclose()
    return stamped


async def loop_restart():
    results = []
    for point in ("nothing", "stt.open", "vad.frame", "audio_input.frame"):
        session = fakes.offline_session(faults := fakes.Faults())
        faults.fail(point, ValueError(), times=1)
        states = events(session, "user_state_changed")
        await session.start(Agent(instructions=""))
        for words in ("", "hello"):
            session.input.audio.say(words)
            await settle(5)
        results.append((faults.visits("llm.request"), len(states) > 1))
        await session.aclose()

    session = fakes.offline_session(faults := fakes.Faults())
    faults.fail("stt.open", ValueError())
    errors = events(session, "error")
    await session.start(Agent(instructions=""))
    session.input.audio.say("hello")
    await settle(60)
    await session.aclose()
    return results, [(event.error.label, event.source is session.stt) for event in errors]


async def handler_errors():
    session = fakes.offline_session(faults := fakes.Faults())
    await session.start(Agent(instructions=""))
    for _ in ("healthy", "faulty"):
        session.input.audio.say("hello")
        await settle(5)
        session.on("user_input_transcribed", len)
    await session.aclose()
    return faults.visits("llm.request")


async def stall_watch():
    faults, stalls = fakes.Faults(), []
    session = fakes.offline_session(faults, ["word " * 150])
    on_stall(session, lambda stall: stalls.append((stall.cause, stall.name, round(now()))))
    await session.start(Agent(instructions=""))
    for point in (None, "llm.request", "tts.frame", "audio_output.frame"):
        if point:
            faults.hang(point)
        session.input.audio.say("hello")
        await settle(30)
        faults.recover()
        await settle(30)
    await session.aclose()
    return stalls


async def turn_errors():
    session = fakes.offline_session(faults := fakes.Faults())
    errors = events(session, "error")
    await session.start(turns.Clerk(faults, "a", allow_interruptions=False))
    faults.delay("a.on_turn", 3, times=1)
    for words, wait in (("first", 1), ("overlapping", 10), ("later", 5)):
        await turns.say(session, words, wait)
    await session.aclose()
    return turns.said(session.history), [event.error.type for event in errors]


async def handoff():
    faults, seen = fakes.Faults(), []
    session = fakes.offline_session(faults, llm=fakes.RealtimeModel(faults))
    errors, closes = events(session, "error"), events(session, "close")
    await session.start(turns.Clerk(faults, "a"))

    async def errand():
        with contextlib.suppress(ValueError):
            await turns.Errand(faults, "task", tools=turns.clash())

    faults.call("catches.on_enter", errand)
    for name in ("healthy", "next", "catches"):
        if name == "next":
            session.update_agent(turns.Clerk(faults, "broken", tools=turns.clash()))
            await settle(0.5)
        session.update_agent(turns.Clerk(faults, name))
        await settle()
        await turns.say(session, name)
        seen.append(session.current_agent.name)

    faults.call("gate.on_enter", lambda: turns.Errand(faults, "pin", tools=turns.clash()))
    session.update_agent(turns.Clerk(faults, "gate"))
    await settle(5)
    await session.aclose()
    outcome = [event.error.recoverable for event in errors], [e.reason.value for e in closes]
    return seen, outcome, turns.said(session.history), faults.still_open


async def handoff_speech():
    session = fakes.offline_session(faults := fakes.Faults())
    await session.start(turns.Plain(faults, "0"))
    await turns.say(session, "healthy")
    for n, kind in enumerate((turns.Plain, turns.Clerk)):
        faults.delay(f"{n}.on_exit", 3)
        session.update_agent(kind(faults, str(n + 1)))
        await turns.say(session, f"a turn to {n}", 2)
        session.input.audio._frames.put_nowait(fakes.speech(f"half a turn to {n}"))
        await reached(faults, f"{n + 1}.on_enter")
    await session.aclose()
    return turns.said(session.history, "user")


async def tool_outputs():
    faults, results = fakes.Faults(), []
    a, b, plain = map(fakes.ToolCall, ("a", "b", "plain"))
    for kind in (turns.Pipeline, turns.Realtime):
        replies = [[plain], ["Healthy."], [a, b], ["Which?"], [plain], ["Refused."]]
        session = fakes.offline_session(faults, llm=kind(faults, replies))
        tools = [turns.returning(name, Agent(instructions="")) for name in "ab"]
        await session.start(Agent(instructions="", tools=[*tools, turns.tool("plain")]))
        for choice in ("auto", "auto", "none"):
            await session.generate_reply(tool_choice=choice)
        await session.aclose()
        results += [output.is_error for output in turns.outputs(session.history)]
        results += turns.said(session.history)
    return results


async def shared_toolsets():
    session = fakes.offline_session(faults := fakes.Faults())
    shared, own = fakes.Toolset(faults), fakes.Toolset(faults, name="own")
    task = turns.Errand(faults, "task", tools=[llm.Toolset(id="box", tools=[shared]), own])
    faults.call("a.on_enter", lambda: task)
    await session.start(turns.Clerk(faults, "a", tools=[shared]))
    await settle()
    task.complete(None)
    await settle()
    open_after_task = faults.still_open
    await session.aclose()
    return open_after_task, faults.visits("toolset.setup"), faults.visits("toolset.close")


async def requests(kind, *paths):
    results = []
    for path in paths:
        rig = Rig(faults := fakes.Faults(), kind, path)
        results.append(await rig.request())
        faults.go_silent(rig.primary, times=1)
        results.append((await asyncio.wait_for(rig.request(), 100), round(now())))
        await settle()
        set_hedge_delay(rig.adapter, 1)
        usage = events(rig.adapter, "metrics_collected")
        faults.go_silent(rig.primary, times=1)
        results.append((await asyncio.wait_for(rig.request(), 100), round(now())))
        await settle()
        results.append(sorted(metrics.label for metrics in usage))
        await rig.adapter.aclose()
        results.append((rig.changes, faults.still_open))
    return results


async def tts_audio():
    faults = fakes.Faults()
    rates = {"primary": 24000, "backup": 16000}
    voices = [fakes.TTS(faults, name=n, sample_rate=r, num_channels=2) for n, r in rates.items()]
    faults.fail("primary.stream")
    async with tts.FallbackAdapter(voices, max_retry_per_tts=0).stream() as stream:
        stream.push_text("one two")
        stream.flush()
        frame = (await asyncio.wait_for(anext(stream), 100)).frame
    return frame.sample_rate, frame.num_channels


async def stt_failover():
    rig = Rig(faults := fakes.Faults(), "stt", "connect")
    faults.hang(rig.primary, times=1)
    async with rig.adapter.stream() as stream:
        stream.push_frame(fakes.speech("hello"))
        heard = (await asyncio.wait_for(anext(stream), 100)).alternatives[0].text
    return heard, await requests("stt", "recognize")


async def realtime_failover():
    faults = fakes.Faults()
    models = [fakes.RealtimeModel(faults, name=name) for name in "abc"]
    session = llm.RealtimeModelFallbackAdapter(models).session()
    await session.update_instructions("Be brief.")
    faults.hang("b.update")
    models[0].disconnect()
    await settle(30)
    live = [[child.instructions for child in model.sessions] for model in models]
    await session.aclose()
    return live, faults.still_open


async def decision_failover():
    from livekit_hardened.confirm.decisions import Judges

    judges = Judges(faults := fakes.Faults())
    faults.swallow_cancellation("primary.evaluate", times=1)
    return await asyncio.wait_for(judges.decide(), 100)


async def stt_stream_adapter():
    faults = fakes.Faults()
    adapter = stt.StreamAdapter(stt=fakes.STT(faults, streaming=False), vad=fakes.VAD(faults))
    metrics = events(adapter, "metrics_collected")
    return (await adapter.recognize(fakes.speech("hi"))).alternatives[0].text, len(metrics)


async def connection_pool():
    async def connect(timeout):
        return object()

    pool = utils.ConnectionPool(connect_cb=connect, close_cb=lambda _: settle(1000))
    pool.remove(await pool.get(timeout=1))
    await pool.get(timeout=1)
    await pool.aclose()
    return round(now())


async def teardown():
    results = []
    for point, move, options in [
        ("nothing", Phone.playing, {}),
        ("agent.tool", calls("look_up"), {"realtime": True}),
        ("agent.on_exit", Phone.goodbye, {}),
        ("agent.llm_node", Phone.reply, {"agent": CustomNodes}),
        ("agent.on_user_turn_completed", Phone.speak, {}),
        ("next_tools.setup", Phone.hand_off, {}),
        ("stt.close", Phone.delegated, {}),
        ("vad.close", Phone.playing, {}),
    ]:
        phone = Phone(faults := fakes.Faults(), **options)
        set_teardown_budget(phone.session, TeardownBudget(4, 2))
        faults.hang(point)
        await phone.start()
        await move(phone)
        await settle(1)
        phone.session.shutdown()
        await settle(7)
        if point != "nothing":
            await reached(faults, point)
        report = close_report(phone.session)
        steps = sorted((step.name, step.outcome) for step in report.steps if step.outcome != "ok")
        said = [item.type for item in phone.session.history.items]
        results.append((len(phone.closes), faults.still_open, len(other_tasks()), steps, said))
    return results


async def job(*, bad_callback=True):
    """In a thread of a worker that registers with no server."""
    delivered, loop, ended = [], asyncio.get_running_loop(), asyncio.Event()
    server = AgentServer(
        job_executor_type=JobExecutorType.THREAD,
        num_idle_processes=0,
        host="127.0.0.1",
        port=0,
        load_fnc=lambda: 0.0,
        ws_url="ws://127.0.0.1",
        api_key="key",
        api_secret="a secret of thirty-two characters",
    )

    async def on_session_end(context):
        delivered.append("on_session_end")

    @server.rtc_session(on_session_end=on_session_end)
    async def entrypoint(context):
        closes = asyncio.Queue()

        async def fail():
            raise ValueError

        async def bill():
            await asyncio.wait_for(asyncio.gather(closes.get(), closes.get()), 5)
            delivered.append("billing")
            loop.call_soon_threadsafe(ended.set)

        if bad_callback:
            context.add_shutdown_callback(fail)
        context.add_shutdown_callback(bill)
        for _ in range(2):
            session = fakes.offline_session(fakes.Faults(), session_close_transcript_timeout=0)
            session.on("close", lambda event: delivered.append(event.reason.value))
            session.on("close", lambda: closes.put_nowait(None))
            await session.start(Agent(instructions=""), record=False)
        context.shutdown()

    started = asyncio.Event()
    server.on("worker_started", started.set)
    running = asyncio.create_task(server.run(unregistered=True))
    first = asyncio.FIRST_COMPLETED
    await asyncio.wait([running, asyncio.create_task(started.wait())], return_when=first)
    if running.done():
        running.result()
    await server.simulate_job("room", fake_job=True)
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(ended.wait(), 15)
    running.cancel()
    return delivered


async def metrics_export():
    rig = Rig(faults := fakes.Faults(), "llm", "request")
    faults.fail(rig.primary)
    labels = {"kind": "llm", "provider": "primary", "position": "0"}
    count = functools.partial(REGISTRY.get_sample_value, "lk_hardened_failovers_total", labels)
    earlier = count() or 0
    return await rig.request(), (count() or 0) - earlier, await healthy_job()


async def healthy_job():
    return "billing" in await job(bad_callback=False)


PROGRAMS = {
    "llm_failover": functools.partial(requests, "llm", "request"),
    "tts_failover": functools.partial(requests, "tts", "stream", "synthesize"),
    "tts_recovery": functools.partial(requests, "tts", "stream", "synthesize"),
    "job_telemetry": healthy_job,
    "startup_log": healthy_job,
}
REAL_TIME = (job, healthy_job, metrics_export)


def confirming_tests(fix):
    """For a fix with no program here. They print, and a trial's output is its answer."""
    file = PACKAGE / f"confirm/test_{fix}.py"
    with contextlib.redirect_stdout(io.StringIO()):
        return int(pytest.main(["-q", "-c", os.devnull, "-p", "no:cacheprovider", str(file)]))


def result_of(fix):
    if (program := PROGRAMS.get(fix) or globals().get(fix)) is None:
        return "Error in its tests" if confirming_tests(fix) else "passed"
    try:
        return fakes.run(program(), virtual_time=program not in REAL_TIME)
    except Exception as error:
        return repr(error)
