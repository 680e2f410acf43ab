"""A stand-in for Gemini 3, on loopback."""

import asyncio
import base64
import json

from aiohttp import web

from plugins.servers import Server, amount_in


class Gemini(Server):
    """Calls the first tool, and then reads out its result. Faults: `silent`.

    As Gemini 3 does, it refuses a request whose current turn has a tool call without its own
    thought signature.
    """

    path = "/{version}/models/{model_and_method}"
    refusals = 0

    @property
    def _signature(self):
        return base64.urlsafe_b64encode(f"thought of the {self.name}".encode()).decode()

    async def serve(self, request):
        body = await request.json()
        self.asked += 1
        turn = _current_turn(body["contents"])
        if any(p.get("thoughtSignature") != self._signature for p in turn if "functionCall" in p):
            self.refusals += 1
            error = {"code": 400, "status": "INVALID_ARGUMENT", "message": "no thought signature"}
            return web.json_response({"error": error}, status=400)
        if self.strikes("silent"):
            await asyncio.Future()
        await asyncio.sleep(self.thinking_seconds)

        if turn:
            part = {"text": f"The {self.name} says {amount_in(json.dumps(turn[-1]))}."}
        else:
            call = {"name": body["tools"][0]["functionDeclarations"][0]["name"], "args": {}}
            part = {"functionCall": call, "thoughtSignature": self._signature}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        event = f"data: {json.dumps({'candidates': [candidate]})}\n\n"
        return web.Response(text=event, content_type="text/event-stream")


def _current_turn(contents):
    """The parts since the caller's last words."""
    parts = []
    for content in contents:
        for part in content["parts"]:
            parts = [] if content["role"] == "user" and "text" in part else [*parts, part]
    return parts
