"""How far one request has got in speaking a text, and where another would have to go on."""

from __future__ import annotations

import re

from livekit import rtc
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT, TimedString
from livekit.agents.utils import is_given

LETTER = re.compile(r"[^\W_]")
# A tokenizer knows that a sentence has ended only when the next one begins.
SENTENCE_END = re.compile(r"[.!?\u2026\u061f\u0964]\W?\s+(?=\S)|[\u3002\uff01\uff1f]\s*(?=\S)")

# Seconds for which even a slow voice dwells on a character: in a word of a script that has cases,
# and otherwise, since digits, capitals, signs and ideographs may each be read as a word.
_SLOW_LETTER, _SLOW_SIGN = 0.11, 0.6
# An emitter holds back the last of its audio.
_HELD_SECONDS = 0.05
# A brisk voice's seconds for a character, and how much longer one reading may be than another.
_BRISK_LETTER, _LONGER_READING = 0.05, 1.2
# ElevenLabs' plugin holds the last timed word back until the provider's goodbye.
_LAST_WORD = re.compile(r"\S{0,20}\W*")


class Passage:
    def __init__(self, start: int = 0, offset: float = 0.0, captioned: int = 0) -> None:
        self.start = start
        """Where in the reply's text it begins."""
        self.seconds = 0.0
        self._offset = offset
        """Seconds of audio that came before it."""
        self._captioned = self._to_skip = captioned
        """For how many of its letters the consumer already has timed words."""
        self._words: list[TimedString] = []

    def pass_on(self, frame: rtc.AudioFrame) -> None:
        """Take note of a frame, and fit its timed words to those that the consumer has."""
        self.seconds += frame.duration
        if words := frame.userdata.get(USERDATA_TIMED_TRANSCRIPT):
            self._words += words
            if self._offset:
                fitted = map(self._fit, words)
                frame.userdata[USERDATA_TIMED_TRANSCRIPT] = [word for word in fitted if word]

    def rest(self, text: str, begun: TimedString | None = None) -> Passage:
        """From the sentence that it broke off in. If it said them all, that is `len(text)`.

        `begun` is the last sentence that was asked for, of which no audio may have come.
        """
        start = reached = self._reached(text, begun)
        if reached < len(text):
            ends = [end.end() for end in SENTENCE_END.finditer(text, self.start, reached + 1)]
            # Markup that encloses text cannot be begun in the middle.
            start = ends[-1] if ends and "</" not in text else self.start
        captioned = max(self._captioned, len(_letters("".join(self._words))))
        captioned -= len(_letters(text[self.start : start]))
        return Passage(start, self._offset + self.seconds, max(0, captioned))

    def overlap(self, rest: Passage) -> float:
        """For how many seconds at most `rest` says only what this has said."""
        return (self.seconds - (rest.start - self.start) * _BRISK_LETTER) * _LONGER_READING

    def lacks_words(self, text: str) -> bool:
        """Whether its timed words show that it has not said them all."""
        return self._is_timed(text) and not _LAST_WORD.fullmatch(text, self._reached(text))

    def _is_timed(self, text: str) -> bool:
        """Whether it has timed words that spell the text. A provider may write numbers out."""
        spelt = _letters("".join(self._words))
        return bool(spelt) and _letters(text[self.start :]).startswith(spelt)

    def _reached(self, text: str, begun: TimedString | None = None) -> int:
        """The first letter that may not have been heard."""
        places = [letter.start() for letter in LETTER.finditer(text, self.start)] + [len(text)]
        by_words = places[min(self._letters_heard(text, begun), len(places) - 1)]
        if self._is_timed(text):
            return by_words
        seconds, place = self.seconds, self.start
        for character in text[self.start : places[-2:][0]]:
            seconds -= _SLOW_LETTER if character.islower() or character == " " else _SLOW_SIGN
            if seconds < 0:
                break
            place += 1
        return max(by_words, place)

    def _letters_heard(self, text: str, begun: TimedString | None) -> int:
        spelling, heard, passed, latest = _letters(text[self.start :]), 0, 0, 0.0
        for word in self._words:
            began = word.start_time if is_given(word.start_time) else latest
            if not latest <= began <= self.seconds:  # as when a provider counts from each sentence
                break
            heard, latest, letters = passed, began, _letters(word)
            if not spelling.startswith(letters, passed):
                break
            passed += len(letters)
            if is_given(word.end_time):
                latest = max(latest, word.end_time - _HELD_SECONDS)
                heard = passed if latest <= self.seconds else heard
        else:
            if begun and LETTER.search(begun) and is_given(begun.start_time):
                is_reached = latest < begun.start_time <= self.seconds + _HELD_SECONDS
                if is_reached and spelling.startswith(_letters(begun), passed):
                    return passed
        return heard

    def _fit(self, word: TimedString) -> TimedString:
        text, letters = str(word), list(LETTER.finditer(word))
        if self._to_skip:
            text = text[letters[self._to_skip].start() :] if self._to_skip < len(letters) else ""
            self._to_skip = max(0, self._to_skip - len(letters))
        start, end = (
            t + self._offset if is_given(t) else t for t in (word.start_time, word.end_time)
        )
        return TimedString(text, start_time=start, end_time=end)


def _letters(text: str) -> str:
    return "".join(letter.lower()[0] for letter in LETTER.findall(text))
