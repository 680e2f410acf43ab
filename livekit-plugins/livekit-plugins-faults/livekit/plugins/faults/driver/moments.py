"""The named moments of a call, and waiting for one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from .problems import choices

# A provider's or a device's points that come with every frame, or with every stream.
_ROUTINE = re.compile(
    r"(stt|llm|tts|vad|realtime|audio_input|audio_output)\d*\."
    r"(open|connect|frame|chunk|update|interrupt|playout|disconnect|close|detach)"
)


@dataclass(eq=False)
class Cue:
    moment: str
    action: Callable[[], object]
    came: bool = False


class Moments:
    def __init__(self) -> None:
        self.passed: list[str] = []
        """In order, without the routine ones. A name that recurs gets ` #2`, ` #3` and so on."""
        self._counts: Counter[str] = Counter()
        self._cues: list[Cue] = []
        self._over = False

    def cue(self, moment: str, action: Callable[[], object]) -> Cue:
        """Call `action` when `moment` next comes."""
        self._cues.append(cue := Cue(moment, action))
        return cue

    def reach(self, name: str, *aliases: str) -> None:
        if self._over:
            return
        self._counts.update([name, *aliases])
        if not _ROUTINE.fullmatch(name):
            count = self._counts[name]
            self.passed.append(name if count == 1 else f"{name} #{count}")
        names = {form for n in (name, *aliases) for form in (n, f"{n} #{self._counts[n]}")}
        for cue in [cue for cue in self._cues if cue.moment in names]:
            self._cues.remove(cue)
            cue.came = True
            cue.action()

    def count(self, name: str) -> int:
        return self._counts[name]

    def end(self) -> None:
        """What follows the hang-up is no moment to hang up at."""
        self._over = True

    def missed(self, moment: str) -> str:
        if moment in self.passed or self._counts[moment]:
            return f"the call never reached {moment!r} again: it had passed already"
        return f"the call never reached {moment!r}; {choices(moment, self.passed)}"
