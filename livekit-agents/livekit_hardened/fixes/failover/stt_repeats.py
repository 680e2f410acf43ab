"""Removes, from the transcripts of replayed audio, the words that were reported before."""

from __future__ import annotations

import dataclasses
import difflib
import re

from livekit.agents.stt import SpeechEvent, SpeechEventType

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: a sign at a time
# Compiled on first use: these ranges would add a tenth to our import.
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+(?:['\u2019.,:-][^\W{_UNSPACED}]+)*"

_AGREEMENT = 0.6  # the share of words on which two transcripts of the same audio agree, at least
_RESPELLING = 3  # "25" is "twenty five" to another provider


def text_of(event: SpeechEvent) -> str:
    return event.alternatives[0].text.strip() if event.alternatives else ""


def words_of(text: str) -> list[str]:
    return [word.casefold() for word in re.findall(_WORD, text)]


class Repeats:
    def __init__(self, reported: list[str]) -> None:
        self._expected = reported

    def remove(self, event: SpeechEvent) -> SpeechEvent | None:
        """The event without the repeated words that it begins with. None if that is all it has."""
        if not self._expected or not (text := text_of(event)):
            return event
        words = words_of(text)
        used, repeated = self._overlap(words)
        if not repeated:
            return event
        if event.type == SpeechEventType.FINAL_TRANSCRIPT:
            self._expected = self._expected[used:]
        if repeated == len(words):
            return None
        data = event.alternatives[0]
        timed = data.words[repeated:] if data.words and len(data.words) == len(words) else None
        rest = text[list(re.finditer(_WORD, text))[repeated].start() :]
        data = dataclasses.replace(data, text=rest, words=timed)
        return dataclasses.replace(event, alternatives=[data])

    def might_explain(self, event: SpeechEvent) -> bool:
        """Whether these words, though they match none, may be the expected ones spelt otherwise."""
        expected, count = len(self._expected), len(words_of(text_of(event)))
        self._expected = self._expected[count:]
        return expected > 0 and count <= expected + _RESPELLING

    def forget(self) -> None:
        self._expected = []

    def _overlap(self, words: list[str]) -> tuple[int, int]:
        """How many of the expected words, and of these, cover the same audio."""
        matcher = difflib.SequenceMatcher(None, self._expected, words, autojunk=False)
        used = repeated = agreed = 0
        for block in matcher.get_matching_blocks()[:-1]:
            agreed += block.size
            if agreed >= _AGREEMENT * (block.b + block.size):
                used, repeated = block.a + block.size, block.b + block.size
        # A last word or two that differ, where as many are still expected, were heard otherwise.
        rest = len(words) - repeated
        if repeated >= _AGREEMENT * len(words) and rest <= len(self._expected) - used:
            return used + rest, len(words)
        return used, repeated
