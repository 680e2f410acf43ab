"""A TTS that stalls or drops in mid-reply: the reply goes on from the broken sentence."""

import asyncio
import random

import pytest
from livekit.agents import APIConnectionError, APIError, APIStatusError, tts
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT, TimedString
from livekit.agents.voice import io
from livekit.plugins import faults as fakes
from livekit.plugins.faults.audio import tone

from call_rig import CallRig
from livekit_hardened.confirm.support import speak
from livekit_hardened.providers.passage import Passage
from support import ends_within, settle

regression = pytest.mark.regression

SENTENCES = [
    "We are open from nine to five on all weekdays. ",
    "On Saturdays the shop closes at two sharp. ",
    "Is there anything else you need today?",
]
TEXT, WORD = "".join(SENTENCES), 0.4  # 25 words, and the seconds for each
REFUSAL = APIStatusError("out of credit", status_code=402, retryable=False)


def voice(faults, name="tts", *, timed=True, breaks=(), how="drops", cls=fakes.TTS):
    """Its requests break off after so many words. Timings run two words ahead of the audio."""
    provider, breaks = cls(faults, name=name), iter(breaks)
    provider.capabilities.aligned_transcript = timed

    async def speak(path, text, emitter):
        provider.requests.append(text)
        emitter.initialize(
            request_id="r", sample_rate=24000, num_channels=1, mime_type="audio/pcm", stream=True
        )
        emitter.start_segment(segment_id="s")
        words, limit = text.split(), next(breaks, None)
        for n, word in enumerate(words[: limit and limit + 2] if timed else ()):
            emitter.push_timed_transcript(TimedString(f"{word} ", n * WORD, (n + 1) * WORD))
        emitter.push(b"\1\0" * round(24000 * WORD) * len(words[:limit]))
        emitter.flush()
        if limit:
            await asyncio.sleep({"stalls": 1000, "is late": 15}.get(how, 0.5))
            if how != "is late":
                raise REFUSAL if how == "refuses" else APIConnectionError()

    provider._speak = speak
    return provider


class Captions(io.TextOutput):
    def __init__(self):
        super().__init__(label="captions", next_in_chain=None)
        self.words = []

    async def capture_text(self, text):
        self.words.append(text)

    def flush(self):
        pass


async def say(faults, provider, *, within=30):
    call = CallRig(faults, tts=provider, use_tts_aligned_transcript=True)
    call.session.output.transcription = call.captions = Captions()
    await call.start()
    await ends_within(within, call.session.say(TEXT).wait_for_playout())
    await call.session.aclose()
    await settle()
    assert faults.still_open == []
    return call


def assert_said_once(call):
    said = [(m.text_content.strip(), m.interrupted) for m in call.session.history.messages()]
    assert (said, call.fatal) == ([(TEXT, False)], [])
    assert "".join(call.captions.words).strip() == TEXT


@regression
@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("how", ["drops", "stalls"])
@pytest.mark.parametrize("where", ["alone", "alone in an adapter", "with a backup"])
async def test_it_goes_on_after_12_of_25_words(faults, where, how, timed):
    last = provider = primary = voice(faults, timed=timed, breaks=[None, 12], how=how)
    await say(faults, primary)  # which shows how fast it speaks
    if where == "with a backup":
        provider = tts.FallbackAdapter([primary, last := voice(faults, "backup", timed=timed)])
    elif where == "alone in an adapter":
        provider = tts.FallbackAdapter([primary])
    # Without timings, 12 words take as long as a slow voice needs for the first sentence.
    rest = "".join(SENTENCES[timed:])
    seconds = (12 + len(rest.split())) * WORD
    call = await say(faults, provider, within=seconds + 2.2 * (how == "stalls") + 0.2)
    assert list(last.requests)[-1:] == [rest]
    assert call.speaker.played == pytest.approx(seconds, abs=0.05)
    assert_said_once(call)
    if timed:  # the last word is timed by the audio that the caller gets
        assert call.captions.words[-1].end_time == pytest.approx(seconds, abs=0.05)


@regression
@pytest.mark.parametrize("said", [1, 2])
@pytest.mark.parametrize("how", ["refuses", "drops", "stalls"])
async def test_a_voice_that_takes_sentences_has_no_whole_one_repeated(faults, how, said):
    primary, backup = fakes.TTS(faults, streaming=False), voice(faults, "backup")
    speak = primary._speak

    async def fail_in_time(path, text, emitter):
        if len(primary.requests) < said:
            return await speak(path, text, emitter)
        if how == "stalls":
            await asyncio.sleep(1000)
        raise REFUSAL if how == "refuses" else APIConnectionError()

    primary._speak = fail_in_time
    assert_said_once(await say(faults, tts.FallbackAdapter([primary, backup]), within=60))
    assert list(backup.requests) == ["".join(SENTENCES[said:])]


@regression
async def test_without_timings_a_late_break_repeats_only_part(faults):
    provider = voice(faults, timed=False, breaks=[23])
    assert_said_once(await say(faults, provider))
    assert provider.requests[-1] == "".join(SENTENCES[1:])


@regression
async def test_it_goes_on_again_while_it_gets_further(faults):
    provider = voice(faults, breaks=[12, 9])
    assert_said_once(await say(faults, provider))
    assert list(provider.requests) == ["".join(SENTENCES[n:]) for n in range(3)]


@regression
async def test_no_sentence_is_begun_a_third_time(faults):
    provider = voice(faults, breaks=[12, 3, 3])
    call = await say(faults, provider)
    assert (len(provider.requests), call.fatal) == (2, ["tts"])


@pytest.mark.parametrize("adapter", [pytest.param(False, marks=regression), True])
async def test_a_voice_that_said_it_all_and_then_drops_is_not_cut(faults, adapter):
    provider, backup = voice(faults, breaks=[25]), voice(faults, "backup")
    call = await say(faults, tts.FallbackAdapter([provider, backup]) if adapter else provider)
    assert_said_once(call)
    assert (len(provider.requests), len(backup.requests)) == (1, 0)


@pytest.mark.parametrize("timed", [True, False])
async def test_a_late_goodbye_repeats_nothing(faults, timed):
    provider = voice(faults, timed=timed, breaks=[25], how="is late")
    assert_said_once(await say(faults, provider))
    assert len(provider.requests) == 1


def scripted(faults, *steps, timed=""):
    """Each request gives so many seconds of audio, and then pauses, in turn."""
    provider = voice(faults, timed=bool(timed))

    async def speak(path, text, emitter):
        provider.requests.append(text)
        options = {"sample_rate": 24000, "num_channels": 1, "mime_type": "audio/pcm"}
        emitter.initialize(request_id="r", stream=path == "stream", **options)
        if path == "stream":
            emitter.start_segment(segment_id="s")
        for n, word in enumerate(timed.split()):
            emitter.push_timed_transcript(TimedString(f"{word} ", n * WORD, (n + 1) * WORD))
        for seconds, pause in steps[len(provider.requests) - 1]:
            emitter.push(b"\1\0" * round(24000 * seconds))
            emitter.flush()
            await asyncio.sleep(pause)

    provider._speak = speak
    return provider


async def seconds_heard(faults, provider, act):
    call = await CallRig(faults, [TEXT], tts=provider).start()
    await act(call.session)
    await call.session.aclose()
    assert call.errors == []
    return round(call.speaker.played, 1)


@pytest.mark.parametrize("behind", ["a sentence", "another speech", "a pause of the output"])
async def test_a_pause_that_the_caller_cannot_hear_repeats_nothing(faults, behind):
    long, halting, whole = [(8, 0)], [(0.5, 5), (1.5, 0)], [(2, 0)]
    provider = scripted(faults, long, halting, whole)

    async def act(session):
        if behind == "a sentence":
            provider.capabilities.streaming = False
            return await session.say(SENTENCES[0] + SENTENCES[1])
        first = session.say("Hello.")
        await (settle() if behind == "another speech" else first)
        reply = session.generate_reply()
        if behind == "a pause of the output":
            await settle(0.2)
            session.output.audio.pause()
            await settle(6)
            session.output.audio.resume()
        await reply

    assert await seconds_heard(faults, provider, act) == 10


async def test_nor_does_it_bring_in_a_backup(faults):
    slow = [(0, 6), (1, 0)]
    provider = scripted(faults, [(10, 0)], [(1, 0)], slow, slow, [(1, 0)])
    backup = voice(faults, "backup")
    provider.capabilities.streaming = False

    async def act(session):
        session.say("Hello.")
        await settle()
        await session.generate_reply()

    heard = await seconds_heard(faults, tts.FallbackAdapter([provider, backup]), act)
    assert (round(heard), len(backup.requests)) == (13, 0)


async def test_a_second_request_that_gets_no_further_does_not_take_over(faults):
    provider = scripted(faults, [(1.5, 6), (8.5, 0)], [(1.6, 6), (8.5, 0)])
    assert await seconds_heard(faults, provider, lambda session: session.say(TEXT)) == 10


@pytest.mark.parametrize(("greeting", "seconds"), [("Hello!", 1), ("4111 " * 8, 16)])
async def test_a_slow_greeting_does_not_make_a_whole_reply_look_short(faults, greeting, seconds):
    brisk = 5.5 if greeting == "Hello!" else 7
    provider = scripted(faults, [(seconds, 0)], [(brisk, 12)], [(brisk, 0)])

    async def act(session):
        await session.say(greeting)
        await session.say(TEXT)

    assert await seconds_heard(faults, provider, act) == seconds + brisk


async def test_a_last_word_that_is_timed_only_with_the_goodbye_repeats_nothing(faults):
    provider = scripted(faults, [(10, 15)], [(3, 0)], timed=TEXT.rpartition(" ")[0])
    assert await seconds_heard(faults, provider, lambda session: session.say(TEXT)) == 10


@pytest.mark.parametrize("why", ["refuses", "its own class"])
async def test_it_is_not_asked_again(faults, why):
    cls = type("Own", (fakes.TTS,), {}) if why == "its own class" else fakes.TTS
    provider = voice(faults, breaks=[12], how=why, cls=cls)
    call = await say(faults, provider)
    assert (len(provider.requests), call.fatal) == (1, ["tts"])


@regression
async def test_a_backup_goes_on_for_a_voice_of_any_class(faults):
    own = voice(faults, breaks=[12], cls=type("Own", (fakes.TTS,), {}))
    assert_said_once(await say(faults, tts.FallbackAdapter([own, backup := voice(faults, "b")])))
    assert list(backup.requests) == ["".join(SENTENCES[1:])]


async def test_audio_that_is_no_reply_is_never_repeated(faults):
    provider = voice(faults, breaks=[12])
    with pytest.raises(APIError):
        await speak(provider, "stream", TEXT)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("timings", ["true", "none", "numbers spelt out", "by sentence"])
def test_no_word_is_ever_skipped(timings):
    chance = random.Random(0)
    vocabulary = {"a": 0.2, "table": 0.5, "tomorrow": 0.8, "4111": 2.2, "IBM": 1.3, "预订": 0.9}
    for _ in range(200):
        text, words, ends, clock, base = "", [], [], 0.0, 0.0
        for word in chance.choices(list(vocabulary), k=20):
            began, clock = clock, clock + vocabulary[word] * chance.uniform(0.5, 1)
            spelt = "four ones" if (word, timings) == ("4111", "numbers spelt out") else word
            words.append(TimedString(f"{spelt} ", began - base, clock - base))
            ends.append((len(text), clock))
            text += word + chance.choice([" ", " ", ". "])
            base = clock if timings == "by sentence" and text.endswith(". ") else base
        passage, frame = Passage(), tone()
        frame.userdata[USERDATA_TIMED_TRANSCRIPT] = [] if timings == "none" else words
        passage.pass_on(frame)
        passage.seconds = heard = chance.uniform(0, clock - 0.1)
        first_unheard = next(place for place, end in ends if end > heard + 0.05)
        assert passage.rest(text).start <= first_unheard


def test_a_last_sentence_with_no_letters_is_not_taken_for_said():
    passage, frame = Passage(), tone()
    frame.userdata[USERDATA_TIMED_TRANSCRIPT] = [TimedString("Press this key. ", 0.0)]
    passage.pass_on(frame)
    assert passage.rest("Press this key. #", TimedString("#", passage.seconds)).start == 0


def test_a_sentence_that_was_asked_for_skips_only_what_was_heard():
    chance = random.Random(0)
    for _ in range(300):
        sentences = chance.choices(["No. ", "Yes, that is so. "], k=4)
        timed = [TimedString(sentence, n * 1.0) for n, sentence in enumerate(sentences)]
        passage, frame, heard = Passage(), tone(), chance.randrange(1, 16) / 4
        frame.userdata[USERDATA_TIMED_TRANSCRIPT] = [s for s in timed if s.start_time < heard]
        passage.pass_on(frame)
        passage.seconds, begun = heard, chance.choice(timed[int(heard) :])
        start, whole = passage.rest("".join(sentences), begun).start, sentences[: int(heard)]
        assert start <= len("".join(whole))
        assert start == len("".join(whole)) or begun.start_time > heard
