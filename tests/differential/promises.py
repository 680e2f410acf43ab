"""What holds for the whole of every call, even after a rule has let it part ways with stock."""

import math

from differential.comparison import without
from differential.evidence import (
    CLOSES,
    SESSIONS_WORK,
    left_open,
    limit_on_work,
    running_at,
    work_that,
)
from differential.plans import SECRET


def _more_than_on_stock(call, *patterns):
    return without(call.ours.find(*patterns), call.stock.find(*patterns), key=lambda e: e.text)


def no_gate_is_passed(call):
    call.forbid("a gate is passed", _more_than_on_stock(call, "effects: tool * with no PIN begins"))
    consents = call.ours.find("effects: gate May I charge you? *")
    call.forbid("a gate is passed", call.ours.find("effects: tool pay begins")[len(consents) :])


def no_error_event_quotes_an_exception(call):
    call.forbid("an error's text is sent", call.ours.find(f"room: error *{SECRET}*"))


def nothing_happens_twice(call):
    repeats = ("script: a hook runs again *", "effects: * is closed twice")
    call.forbid("it happens twice", _more_than_on_stock(call, *repeats))
    for once in ("close first *", "close backup *", "on_session_end begins", "*callback 1 begins"):
        allowed = max(1, len(call.stock.find(f"effects: {once}")))
        call.forbid("it happens twice", call.ours.find(f"effects: {once}")[allowed:])


def nothing_runs_on_behind_the_close(call):
    """The application's work ends, its toolsets are released, `close` fires and aclose() returns.

    Only a toolset that stock never releases may come between the last two.
    """
    stock, ours = (side.since(*CLOSES) for side in (call.stock, call.ours))
    late = without(ours.find(*SESSIONS_WORK), stock.find(*SESSIONS_WORK), key=lambda e: e.text)
    too_late = ours.since("effects: aclose() returns", "effects: on_session_end begins")
    leaked = left_open(call.stock)
    late = [entry for entry in late if entry in too_late or not entry.matches(*leaked)]
    call.forbid("it comes after the close", late)


def the_call_ends(call):
    if not call.ours.find(*CLOSES):
        call.forbid("the session never closes", call.stock.find(*CLOSES))
    ending = ("effects: on_session_end ends", "effects: shutdown callback * ends", "effects: job *")
    lost = without(call.stock.find(*ending), call.ours.find(*ending), key=lambda e: e.text)
    call.forbid("the job's end loses work", lost)


def no_work_is_cut_short_before_its_limit(call):
    cancelled = work_that("is cancelled")
    cut_on_stock = {entry.subject for entry in call.stock.find(*cancelled)}
    cut_on_stock |= {entry.subject for entry in running_at(call.stock, math.inf)}
    limit = limit_on_work(call.ours)
    cut = [entry for entry in call.ours.find(*cancelled) if entry.time < limit]
    cut += running_at(call.ours, math.inf)
    call.forbid("work is cut short", (e for e in cut if e.subject not in cut_on_stock))


def no_bug_of_ours_is_logged(call):
    call.forbid("an internal error", call.ours.find("log: *"))


ALL = [
    no_gate_is_passed,
    no_error_event_quotes_an_exception,
    nothing_happens_twice,
    nothing_runs_on_behind_the_close,
    the_call_ends,
    no_work_is_cut_short_before_its_limit,
    no_bug_of_ours_is_logged,
]
