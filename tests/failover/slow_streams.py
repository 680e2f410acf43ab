"""Prints what comes of calls on slow but healthy providers. Run with the fixes off and on."""

import json
import logging
import random
import sys
from pathlib import Path

from livekit.agents import llm
from livekit.plugins import faults as fakes

sys.path.insert(0, str(Path(__file__).parent.parent))

from failover.talk import Phone, Wire
from support import before, events, settle

SEEDS = range(30)


async def streaming_stt(rng):
    """Each provider may be slow to connect, to answer and to close. Nobody fails."""
    faults = fakes.Faults()
    habits = [
        {
            "latency": rng.choice([0.2, 3, 9, 14, 25]),
            "timestamps": rng.random() < 0.5,
            "interims": rng.random() < 0.5,
        }
        for _ in range(rng.randint(1, 3))
    ]
    caller = rng.choice([Phone, Wire])(faults, *habits)
    for ear in caller.ears:
        faults.delay(f"{ear.label}.connect", rng.choice([0, 0, 4, 15, 35]))
        faults.delay(f"{ear.label}.close", rng.choice([0, 3]))
    async with caller:
        for _ in range(rng.randint(1, 6)):
            await (caller.cough() if rng.random() < 0.2 else caller.speak(rng.randint(1, 40)))
            await caller.keep_quiet(rng.choice([0.3, 2, 12]))
        if isinstance(caller, Wire):
            caller.stream.end_input()
            await caller.reading
        else:
            await caller.keep_quiet(100)
        return {"said": caller.said, "heard": caller.heard}


async def realtime(rng):
    """The first model fails or is restarted, and those that are left may be slow."""
    faults = fakes.Faults()
    models = [fakes.RealtimeModel(faults, name=name) for name in "abc"[: rng.randint(2, 3)]]
    adapter = llm.RealtimeModelFallbackAdapter(models)
    session = adapter.session()
    errors, chat_ctx = events(session, "error"), llm.ChatContext.empty()
    chat_ctx.add_message(role="user", content="hello")
    await session.update_chat_ctx(chat_ctx)
    for model in models:
        for point in ("update", "reply", "close"):
            faults.delay(f"{model.label}.{point}", rng.choice([0, 3, 12, 40]))
    if rng.random() < 0.7:
        models[0].disconnect()
    else:
        await adapter.restart_session(switch_model=rng.random() < 0.5)
    await settle(300)
    await session.generate_reply()
    said = ["hello", "All right then."]
    heard = [item.text_content for item in session.chat_ctx.items]
    return {"said": said, "heard": heard if all(error.recoverable for error in errors) else []}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    scenes = [streaming_stt] if before("1.6.5") else [streaming_stt, realtime]
    outcomes = {
        f"{scene.__name__} {seed}": fakes.run(scene(random.Random(seed)))
        for scene in scenes
        for seed in SEEDS
    }
    print(json.dumps(outcomes))
