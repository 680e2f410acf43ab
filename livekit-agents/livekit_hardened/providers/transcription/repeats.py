"""Cuts, from the transcripts of replayed audio, the words that were reported before."""

from __future__ import annotations

import dataclasses
import difflib
import re

from livekit.agents.stt import SpeechEvent, SpeechEventType

# Thai, kana and Han go a sign at a time. So do numbers: "5 5 5" is "555" to another provider.
_SIGNS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Compiled on first use: these ranges would add a tenth to our import.
_WORD = rf"[\d{_SIGNS}]|[^\W{_SIGNS}]+(?:['\u2019][^\W{_SIGNS}]+)*"
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGITS = {word: str(digit) for digit, word in enumerate(_NUMBERS)}

_AGREEMENT = 0.6  # the share of words on which two transcripts of the same audio agree, at least
_RESPELLING = 3  # the words that "a hundred and ten" has more than "110", and some


def text_of(event: SpeechEvent) -> str:
    return event.alternatives[0].text.strip() if event.alternatives else ""


def _words(text: str) -> list[str]:
    return [_DIGITS.get(word, word) for word in map(str.casefold, re.findall(_WORD, text))]


class Repeats:
    def __init__(self, reported: str = "") -> None:
        self._expected = _words(reported) if reported else []

    def remove(self, event: SpeechEvent) -> SpeechEvent | None:
        """The event without the repeated words that it begins with. None if that is all it has."""
        if not self._expected or not (text := text_of(event)):
            return event
        words = _words(text)
        used, repeated = self._overlap(words)
        if not repeated:
            return event
        if event.type == SpeechEventType.FINAL_TRANSCRIPT:
            del self._expected[:used]
        if repeated == len(words):
            return None
        data = event.alternatives[0]
        rest = text[list(re.finditer(_WORD, text))[repeated].start() :]
        timed = data.words[-len(rest.split()) :] if data.words else None
        data = dataclasses.replace(data, text=rest, words=timed)
        return dataclasses.replace(event, alternatives=[data])

    def might_explain(self, event: SpeechEvent) -> bool:
        """Whether these words, though they match none, may be the expected ones spelt otherwise."""
        expected, count = len(self._expected), len(_words(text_of(event)))
        del self._expected[:count]
        return expected > 0 and count <= expected + _RESPELLING

    def _overlap(self, words: list[str]) -> tuple[int, int]:
        """How many of the expected words, and of these, cover the same audio."""
        matcher = difflib.SequenceMatcher(None, self._expected, words, autojunk=False)
        used = repeated = agreed = 0
        for block in (blocks := matcher.get_matching_blocks())[:-1]:
            agreed += block.size
            if agreed >= _AGREEMENT * (max(block.a - blocks[0].a, block.b) + block.size):
                used, repeated = block.a + block.size, block.b + block.size
        # Last words that differ, one for one, were heard otherwise. A number is never guessed at.
        rest = words[repeated:]
        is_one_for_one = len(rest) == len(self._expected) - used
        if is_one_for_one and repeated >= len(rest) and not any(map(str.isdigit, rest)):
            return len(self._expected), len(words)
        return used, repeated
