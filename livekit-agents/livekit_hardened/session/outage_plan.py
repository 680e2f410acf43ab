"""What an application wants done when its agent cannot answer. A bad plan fails as it is made."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from livekit import rtc

    from .call import Call

Phrase: TypeAlias = "str | os.PathLike[str] | Sequence[rtc.AudioFrame]"
"""Words to synthesise, an audio file, or its frames."""

_AUDIO_FILE = r"(?i).*\.(wav|mp3|ogg|opus|flac|m4a|aac|webm|aiff?|gsm|[au]law|pcm|raw)|\w+://\S+"
_PUNCTUATION = r"\(0\)|[\s()./\u2010-\u2015\u202a-\u202e-]"  # as pasted from contacts
_NUMBER = r"\+?[0-9]{2,15}"
_PARAMETER = r"(?i)[a-z][\w-]*=\S+"
_SIP_ADDRESS = r"(?i)<?(?:(sips?):|(?=[^:]+@))([^\s<>,]+)>?"

followers: list[Callable[[Call], object]] = []
"""Told of a plan that is set in mid-call. Empty unless the `outage_plan` fix is on."""


@dataclass(frozen=True, kw_only=True)
class OutagePlan:
    """What the caller hears when the agent cannot answer. Times are seconds of dead air."""

    hold: Phrase | None = None
    """Heard while the caller waits."""
    apology: Phrase | None = None
    """Heard when the call cannot go on."""
    transfer_to: str | None = None
    """A phone number or SIP address, for a SIP caller. Anyone else is hung up on."""
    hold_after: float = 4.0
    hold_every: float = 10.0
    give_up_after: float = 25.0
    """With `inf`, only an unrecoverable error ends the call."""

    def __post_init__(self) -> None:
        for name in ("hold", "apology"):
            object.__setattr__(self, name, _phrase(name, getattr(self, name)))
        if self.transfer_to is not None:
            object.__setattr__(self, "transfer_to", _address(self.transfer_to))
        for name in ("hold_after", "hold_every", "give_up_after"):
            seconds = getattr(self, name)
            if isinstance(seconds, bool) or not isinstance(seconds, (int, float)):
                raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
            if not seconds > 0:
                raise ValueError(f"{name} must be more than 0 seconds, not {seconds!r}")
        if self.hold is not None and self.hold_after >= self.give_up_after:
            raise ValueError("hold would never be heard: hold_after must be below give_up_after")


class Planned:
    """A session's part."""

    plan: OutagePlan | None = None


def _phrase(name: str, phrase: object) -> Phrase | None:
    if isinstance(phrase, str) and not re.fullmatch(_AUDIO_FILE, phrase.strip()):
        if not phrase.strip():
            raise ValueError(f"{name} is empty; for no phrase, leave it out")
        return phrase
    if isinstance(phrase, (str, os.PathLike)):
        path = Path(os.fspath(phrase).strip()).expanduser().absolute()
        if not path.is_file():
            raise ValueError(f"{name} names an audio file that is not on this machine: {path}")
        return path
    if phrase is None:
        return None

    from livekit import rtc

    frames = tuple(phrase) if isinstance(phrase, (list, tuple)) else (phrase,)
    if not frames or not all(isinstance(frame, rtc.AudioFrame) for frame in frames):
        raise TypeError(
            f"{name} must be text, the path of an audio file or a list of rtc.AudioFrame, "
            f"not this {type(phrase).__name__}"
        )
    return frames


def _address(typed: object) -> str:
    """The URI that a SIP transfer takes."""
    if not isinstance(typed, str):
        raise TypeError(f"transfer_to must be a string, such as '+15550100199', not {typed!r}")
    number, *parameters = typed.strip().split(";")
    number = re.sub(_PUNCTUATION, "", number.lower().removeprefix("tel:"))
    if re.fullmatch(_NUMBER, number) and all(re.fullmatch(_PARAMETER, p) for p in parameters):
        return ";".join([f"tel:{number}", *parameters])
    if address := re.fullmatch(_SIP_ADDRESS, typed.strip()):
        return f"{(address[1] or 'sip').lower()}:{address[2]}"
    raise ValueError(
        "transfer_to must be a phone number, such as '+1 555 010 0199', or a SIP address, such as "
        f"'sip:desk@example.com', not {typed!r}"
    )
