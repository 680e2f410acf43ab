"""The limits of an STT stream that asks again, each with its reason."""

# Seconds of audio kept for the next STT.
REPLAY_LIMIT = 60.0
# A provider reports speech up to this long after it has begun.
LOOK_BACK = 3.0
# A VAD can miss a soft first word, so an utterance is replayed from this much earlier.
SPEECH_LEAD = 1.0
# It also hears a breath after the last word, so a transcript can come this much before the end.
SPEECH_TAIL = 0.5
# A provider may take a pause for part of the utterance, until this long after the VAD has ended it.
SHORT_PAUSE = 2.0
# A sound shorter than this may be a cough.
SHORT_SOUND = 1.2
# So many short sounds, with a pause for a reply after each, are a caller who keeps trying.
TRIES = 3
# Each time that such a caller is asked about over the budget, it takes this many times the tries.
MORE_TRIES = 4
# A healthy provider needs less silence, or time, than this to give a final transcript.
FINAL_TAKES = 3.0
# How long an STT that decides turns waits, if its options do not say. Cartesia's default is 5.6 s.
TURN_LIMIT = 6.0
# A timer this many seconds late shows that the loop was blocked. Sockets get as long to catch up.
LOOP_BLOCKED = 0.25
# A backup that failed, and is still needed, is asked again after this long.
ASK_AGAIN = 3.0
# A probe is redialled after these pauses, doubling from the first to the last.
FIRST_REDIAL, LAST_REDIAL = 1.0, 30.0
# One that has found no words by then may be deaf, and is replaced.
PROBE_LIFE = 30.0

# The rest are in multiples of the adapter's `attempt_timeout`.
# With no delay set, a provider that has just lost a race is late after this long.
AFTER_A_LOSS = 0.5
# A backup has this long to find words in what it was asked about.
SECOND_OPINION = 2
# A sound that got no words, and that nothing has followed for this long, was noise.
NOISE = 3
# Some streams stay open for ever after `end_input()`. One that seems to owe nothing ends then.
LAST_WORDS = 3
# With no replacement to show that it is dead, a provider is waited for this long.
GIVE_UP = 12
