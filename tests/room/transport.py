"""Peer connections that stay on 127.0.0.1, and the faults in their packets' path.

All use of aiortc's and aioice's private names is here. They are why both are pinned.
"""

from dataclasses import dataclass
from socket import SO_RCVBUF, SOL_SOCKET

import aioice.ice
from aiortc import RTCConfiguration, RTCPeerConnection, RTCSessionDescription

# aioice would offer every address except this one.
aioice.ice.get_host_addresses = lambda use_ipv4, use_ipv6: ["127.0.0.1"]


@dataclass
class Network:
    drops_media: bool = False  # every UDP packet, both ways
    drops_data: bool = False  # SCTP only, so that the client's data channels fill up


def peer_connection():
    return RTCPeerConnection(RTCConfiguration(iceServers=[]))  # the default is a public STUN server


def without_candidates(description):
    """We then only answer an address that has reached us, and never try one of our own accord."""
    lines = description.sdp.splitlines(keepends=True)
    kept = [line for line in lines if not line.startswith(("a=candidate", "a=end-of-candidates"))]
    return RTCSessionDescription("".join(kept), description.type)


def name_stream(sender, participant_sid, track_sid):
    """The client learns whose track this is from the stream id."""
    sender._stream_id, sender._track_id = f"{participant_sid}|{track_sid}", track_sid


def route_through(network, connection):
    """Call after `setLocalDescription`, which opens the sockets. Later calls do nothing."""
    sctp = connection.sctp
    if "_handle_data" in vars(sctp):
        return
    handle_data = sctp._handle_data

    async def unless_stalled(data):
        if not network.drops_data:
            await handle_data(data)

    def unless_dropped(function):
        return lambda *args: None if network.drops_media else function(*args)

    sctp._handle_data = unless_stalled
    for protocol in sctp.transport.transport._connection._protocols:
        # A busy machine must not look like a lossy network.
        protocol.transport.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_RCVBUF, 2**21)
        protocol.datagram_received = unless_dropped(protocol.datagram_received)
        protocol.transport.sendto = unless_dropped(protocol.transport.sendto)
