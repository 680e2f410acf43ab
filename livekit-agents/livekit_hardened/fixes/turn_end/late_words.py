"""Takes out of an STT's late transcript the words that have already made a turn."""

from __future__ import annotations

from difflib import SequenceMatcher

from livekit.agents.tokenize.basic import split_words

from ...aio.waiting import now

_STILL_DUE = 15.0
"""For so long, a transcript of a quiet caller is the late one, however it is spelt."""


def _words(text: str) -> list[tuple[str, int]]:
    """Each in lower case, with where it starts."""
    found = split_words(text, ignore_punctuation=True, split_character=True)
    return [(word.lower(), start) for word, start, _ in found if any(map(str.isalnum, word))]


class LateWords:
    def __init__(self, text: str, *, has_vad: bool) -> None:
        self._used = [word for word, _ in _words(text)]
        self._due_until = now() + _STILL_DUE
        self._has_vad = has_vad
        self.has_spoken = False
        """The caller has, since the turn was ended."""

    def what_is_new(self, text: str, *, is_final: bool) -> str:
        if self.has_spoken and not is_final:
            self._used = []  # the STT is at work on new speech, which may be the same words
        used, words = self._used, _words(text) if self._used else []
        said = [word for word, _ in words]
        *runs, _ = SequenceMatcher(None, used, said, autojunk=False).get_matching_blocks()
        is_alike = 2 * sum(run.size for run in runs) > min(len(used), len(words))
        if self.has_spoken:
            is_late = said == used
        elif now() < self._due_until:
            is_late = is_alike or self._has_vad
        else:
            is_late = said[: len(used)] == used
        if not (used and is_late):
            self._used = [] if is_final else used
            return text
        # What follows the last words in common is taken as corrected, word for word.
        shift = runs[-1].b - runs[-1].a if runs else 0
        if is_final:
            self._used = used[len(words) - shift :] if is_alike else []
        rest = words[len(used) + shift :]
        return text[rest[0][1] :] if rest else ""
