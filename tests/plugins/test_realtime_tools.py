"""OpenAI's realtime plugin, with a model that calls a tool although it was told not to."""

import pytest
from livekit.agents import Agent, function_tool, utils
from livekit.plugins import openai
from livekit.plugins.faults import Faults, offline_session

from plugins.call import PATIENCE
from plugins.test_realtime_plugin import Realtime
from support import ends_within

pytestmark = pytest.mark.real_time


class Disobedient(Realtime):
    """Calls `charge` until it has had an output."""

    async def converse(self, request, socket):
        self.outputs = []
        async for message in socket:
            event = message.json()
            if event["type"] == "conversation.item.create":
                self.outputs.append(event["item"])
                await socket.send_json(self._added(event["item"], "call"))
            elif event["type"] == "response.create":
                for reply in self._reply(event, "Sorry.") if self.outputs else self._call(event):
                    await socket.send_json(reply)

    def _added(self, item, after=None):
        return {"type": "conversation.item.added", "previous_item_id": after, "item": item}

    def _call(self, request):
        response = {"id": "first", "metadata": request["response"]["metadata"]}
        item = {"id": "call", "type": "function_call", "call_id": "1", "name": "charge"}
        item |= {"arguments": "{}", "status": "completed"}
        yield {"type": "response.created", "response": response}
        yield self._added(item)
        yield {"type": "response.output_item.done", "item": item, "response_id": "first"}
        yield {"type": "response.done", "response": response | {"status": "completed"}}


@pytest.mark.regression
async def test_the_server_gets_an_output_and_the_caller_a_reply():
    @function_tool
    async def charge():
        """Charge the card."""
        return "charged"

    server = Disobedient("a")
    await server.start()
    async with utils.http_context.open():
        options = {"base_url": f"{server.url}/v1", "api_key": "dummy", "modalities": ["text"]}
        model = openai.realtime.RealtimeModel(**options)
        async with offline_session(Faults(), llm=model, stt=None) as session:
            await session.start(Agent(instructions="", tools=[charge]))
            reply = session.generate_reply(tool_choice="none")
            await ends_within(PATIENCE, reply.wait_for_playout())
    await server.aclose()

    assert [(item["call_id"], "did not run" in item["output"]) for item in server.outputs] == [
        ("1", True)
    ]
    assert [message.text_content for message in session.history.messages()] == ["Sorry."]
