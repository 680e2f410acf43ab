"""Prints what seeded calls leave behind when every provider is slow but healthy."""

import asyncio
import json
import logging
import random
import sys
from pathlib import Path

from livekit.agents import Agent, APIError, function_tool, llm, stt, tts
from livekit.plugins import faults as fakes

sys.path.insert(0, str(Path(__file__).parent.parent))

from call_rig import CallRig

CALLS, TURNS = 25, 5
REPLY = "The card has been charged in full. There is nothing more to pay."


class Model(fakes.LLM):
    async def _answer(self, chat_ctx, tools):
        paid = chat_ctx.items[-1].type == "function_call_output"
        return [REPLY if paid else fakes.ToolCall("pay")]


async def call(seed):
    """The primaries always answer in the end. A backup may be anything."""
    rng, faults, charges = random.Random(seed), fakes.Faults(), []
    names, streaming = ("primary", "backup"), rng.random() < 0.5
    ears = stt.FallbackAdapter([fakes.STT(faults, name=f"{name}_stt") for name in names])
    brain = llm.FallbackAdapter([Model(faults, name=f"{name}_llm") for name in names])
    voices = [fakes.TTS(faults, name=f"{name}_tts", streaming=streaming) for name in names]
    points = {"stt.recognize": 10, "llm.request": 5, "tts.stream": 10, "tts.synthesize": 10}

    @function_tool
    async def pay():
        """Charge the card."""
        charges.append(1)
        return "paid"

    def script():
        for point, timeout in points.items():
            faults.delay(f"primary_{point}", timeout * rng.choice([0, 0.5, 1, 1.2, 3, 11]))
            faults.delay(f"backup_{point}", timeout * rng.choice([0, 0.5, 1.2, 3, 1000]))
            if rng.random() < 0.25:
                faults.fail(f"backup_{point}")
        faults.delay("primary_llm.chunk", rng.choice([0, 0.3, 4.5]))

    heard = []
    rig = CallRig(faults, stt=None, llm=brain, tts=tts.FallbackAdapter(voices))
    async with rig.session as session:
        await session.start(Agent(instructions="", tools=[pay]))
        for turn in range(TURNS):
            script()
            try:
                heard.append(
                    (await ears.recognize(fakes.speech(f"pay {turn}"))).alternatives[0].text
                )
            except APIError as error:
                heard.append(type(error).__name__)
            await session.generate_reply(user_input=heard[-1])
            await asyncio.sleep(rng.choice([0, 60]))
    history = [getattr(item, "text_content", item.type) for item in session.history.items]
    errors = [type(event.error).__name__ for event in rig.errors]
    return [heard, history, len(charges), round(rig.speaker.played / TURNS, 1), errors]


if __name__ == "__main__":
    logging.disable()
    json.dump([fakes.run(call(seed), timeout=1e6) for seed in range(CALLS)], sys.stdout)
