"""What must hold in every call. Each check yields a line for each breach."""

import itertools
import re
from collections import Counter

from failover.outages.plan import IN_MID_OUTPUT, TIMEOUTS

HEALTHY_TURN = 14.0  # the slowest providers, two tools and a reply


def allowance(plan, since, until):
    """The longest wait that the outages of that time excuse, with one "hello" on top.

    A sick provider may cost two hedge delays, or timeouts, and the turn that it spoilt.
    """
    seconds = HEALTHY_TURN + plan.patience
    for provider in plan.providers:
        if outages := provider.outages_between(since, until):
            had_begun = any(outage.fault in IN_MID_OUTPUT for outage in outages)
            delay = None if had_begun else plan.hedge_delay
            seconds += 2 * (delay or TIMEOUTS[provider.kind]) + plan.patience * had_begun + 2
    return seconds


def the_caller_is_answered(plan, record):
    recoveries = [outage.end for provider in plan.providers for outage in provider.outages]
    since = 0.0  # an outage between two questions can leave a connection dead
    for began, ended in record.waits:
        for start in sorted({began, *(at for at in recoveries if began < at < ended)}):
            limit = start + allowance(plan, since, ended)
            if ended > limit and plan.could_answer(start, limit):
                yield f"no answer from {start:.1f} to {ended:.1f}; one was due by {limit:.1f}"
                break
        since = began


def the_call_is_not_dropped(plan, record):
    for at, reason in record.closes:
        if reason == "error" and plan.could_answer(at - 30, at):
            yield f"the session closed with an error at {at:.1f}"


def no_tool_runs_twice(plan, record):
    for (tool, order), runs in Counter(record.tool_runs).items():
        if runs > 1:
            yield f"{tool} {order} ran {runs} times"


def the_callers_words_come_once_and_in_order(plan, record):
    said = iter(word for word, _ in record.said)
    for role, text in record.history:
        if role == "user" and not all(word in said for word in text.split()):
            yield f"{text!r} repeats words, or has them out of order"
            return


def no_words_are_lost(plan, record):
    """Unless no STT is well, or the call is being handed over. A "hello" cannot be told apart.

    Nor can a final transcript without timestamps show that it broke off before the utterance did.
    """
    kept = {word for role, text in record.history if role == "user" for word in text.split()}
    numbered = [(word, at) for word, at in record.said if word[-1].isdigit() and at]
    broken_off = {at for word, at in numbered if word in record.broken_off_after}
    last_kept = max((at for word, at in numbered if word in kept), default=0)
    for word, at in numbered:
        is_heard = any(not stt.outages_between(at - 5, at + 30) for stt in plan.of_kind("stt"))
        in_handoff = any(at - 5 < began < at + 30 for began in record.handoffs)
        if (
            word not in kept
            and at < last_kept
            and is_heard
            and not (in_handoff or at in broken_off)
        ):
            yield f"{word}, said by {at:.1f}, is not in the history"
            return


def each_turn_is_answered_once_and_in_order(plan, record):
    numbers = [number for number, _ in itertools.groupby(word[1] for word in record.heard)]
    replies = [(number, record.replies[number]) for number in numbers]
    for (turn, step), count in Counter((r.turn, r.step) for _, r in replies).items():
        if count > 1:
            yield f"turn {turn} ({step}) was answered {count} times"
    to_turns = [(number, reply.turn) for number, reply in replies if reply.turn]
    for (first, its_turn), (second, turn) in itertools.pairwise(to_turns):
        if turn < its_turn:
            yield f"R{second} came after R{first}, which answers a later turn"
    for role, text in record.history:
        words = re.findall(r"R(\d+)w(\d+)", text) if role == "assistant" else []
        if words != [(words[0][0], str(place)) for place in range(len(words))]:
            yield f"the history has {text!r}"


def a_reply_is_said_once(plan, record):
    """A sentence that a TTS broke off may be begun once more."""
    for (number, place), count in Counter(word[1:] for word in record.heard).items():
        last_heard = max(at for at, of, _ in record.heard if of == number)
        was_broken = any(
            kind == "tts" and record.replies[number].written_at <= at <= last_heard
            for kind, at in record.broken_outputs
        )
        if count > 1 + was_broken:
            yield f"R{number}w{place} was said {count} times"
            return


def nothing_is_left_after_the_close(plan, record):
    if len(record.closes) != 1:
        yield f"{len(record.closes)} close events"
    yield from sorted(set(record.left))


def no_bug_of_ours_is_logged(plan, record):
    yield from record.internal_errors[:1]


INVARIANTS = [
    the_caller_is_answered,
    the_call_is_not_dropped,
    no_tool_runs_twice,
    the_callers_words_come_once_and_in_order,
    no_words_are_lost,
    each_turn_is_answered_once_and_in_order,
    a_reply_is_said_once,
    nothing_is_left_after_the_close,
    no_bug_of_ours_is_logged,
]


def breaches(plan, record):
    return [f"{check.__name__}: {line}" for check in INVARIANTS for line in check(plan, record)]
