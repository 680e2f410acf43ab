"""Forces orders of room events that the SDK's native side produces only now and then."""

import asyncio

from livekit.rtc._proto.room_pb2 import RoomEvent

from room.harness import note


def delay_disconnected(room):
    """The state changes, and other tasks run before `disconnected` follows."""
    deliver = room._on_room_event

    def on_event(event):
        if event.HasField("disconnected"):
            note("race forced")
            asyncio.get_running_loop().call_later(1, deliver, event)
        else:
            deliver(event)

    room._on_room_event = on_event


def lose_disconnected(room):
    """The state changes, and the native side closes before it has sent `disconnected`."""
    deliver, listen = room._on_room_event, room._listen_task

    def on_event(event):
        if not event.HasField("disconnected"):
            deliver(event)

    async def listen_until_the_state_changes():
        await listen()
        if room.isconnected():  # this time, it closed before sending either event
            deliver(RoomEvent(connection_state_changed={"state": "CONN_DISCONNECTED"}))
        note("race forced")

    room._on_room_event, room._listen_task = on_event, listen_until_the_state_changes
