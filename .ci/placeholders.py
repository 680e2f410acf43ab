"""Adds the names that livekit-agents 1.9.0 needs to older copies of two of its dependencies.

For test environments only: the field numbers and the threshold are made up, so a real server would
not understand these messages. It edits the files installed for the Python that runs it.
"""

import re
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from livekit import local_inference
from livekit.protocol import agent
from livekit.protocol.agent_pb import agent_inference, agent_session

SCALARS = {str: Field.TYPE_STRING, int: Field.TYPE_INT64, bool: Field.TYPE_BOOL}
SESSION_EVENT = ".livekit.agent.AgentSessionEvent"
CATEGORY = ".livekit.agent.AmdCategory"


def named(items, name):
    return next((item for item in items if item.name == name), None) or items.add(name=name)


def add_fields(message, **kinds):
    """A kind is a Python type, or the full name of a message or an enum."""
    for name, kind in kinds.items():
        if not (field := named(message.field, name)).number:
            field.number, field.label = 900 + len(message.field), Field.LABEL_OPTIONAL
            if kind in SCALARS:
                field.type = SCALARS[kind]
            else:
                field.type_name = kind


def add_values(enum, *names):
    for name in names:
        if name not in [value.name for value in enum.value]:
            enum.value.add(name=name, number=len(enum.value))


def jobs(file):
    instants = "offer_received accepted assignment_received launched entrypoint_started"
    times = {f"{name}_us": int for name in [*instants.split(), "connect_called", "connected"]}
    add_fields(named(file.message_type, "JobJoinTiming"), launch_warm=bool, **times)
    add_fields(named(file.message_type, "UpdateJobStatus"), join_timing=".livekit.JobJoinTiming")


def inference(file):
    add_fields(named(file.message_type, "InferenceStart"), turn_samples=int)


def sessions(file):
    reasons = "UNKNOWN ERROR JOB_SHUTDOWN PARTICIPANT_DISCONNECTED USER_INITIATED COMPLETED"
    add_values(named(file.enum_type, "CloseReason"), *(f"CR_{name}" for name in reasons.split()))
    add_values(named(file.enum_type, "AmdCategory"), "AMD_MACHINE_SCREENING", "AMD_WAIT")
    event = named(file.message_type, "AgentSessionEvent")
    add_fields(
        named(event.nested_type, "AmdPrediction"),
        turn_id=int,
        stage=CATEGORY,
        inference_duration=".google.protobuf.Duration",
    )
    add_fields(
        named(event.nested_type, "AmdCompleted"),
        category=CATEGORY,
        reason=str,
        voicemail_message_played=bool,
        prediction=f"{SESSION_EVENT}.AmdPrediction",
    )
    closed = named(event.nested_type, "SessionClosed")
    add_fields(closed, reason=".livekit.agent.CloseReason", error=str)
    add_fields(
        event,
        amd_completed=f"{SESSION_EVENT}.AmdCompleted",
        session_closed=f"{SESSION_EVENT}.SessionClosed",
    )


def rewrite(module, change):
    path = Path(module.__file__)
    text = change(path.read_text())
    path.unlink()  # it may be a hard link into the installer's cache
    path.write_text(text)


def extend(module, add):
    add(file := FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
    call = f"AddSerializedFile({file.SerializeToString()!r})"
    rewrite(module, lambda text: re.sub(r"AddSerializedFile\(.*\)", lambda _: call, text))


extend(agent, jobs)
extend(agent_inference, inference)
extend(agent_session, sessions)
if not hasattr(local_inference, "EOT_THRESHOLDS"):
    rewrite(local_inference, lambda text: text + '\nEOT_THRESHOLDS = {"en": 0.5}\n')
