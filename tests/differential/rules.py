"""Every way in which a call may differ from stock. All else must be the same, to the millisecond.

A rule takes a `Comparison`. It allows only the entries that it names, and on stock's evidence.
"""

import math

from differential import promises
from differential.comparison import without
from differential.limits import limit_on_work, running_at

MASKS = ("TurnMask", "SttMask")
RELEASES = ("effects: aclose * begins", "effects: aclose * ends", "*: disconnect")
CLOSING = (
    *RELEASES,
    *("*: detach", "*: interrupt", "stt*: audio", "audio_output: played *", "attributes: *"),
    *("effects: on_exit *", "effects: node clean-up *", "effects: shared toolset loses a user"),
    *("effects: * ends", "effects: * is cancelled", "effects: * is refused", "effects: task in *"),
    *("effects: close *", "effects: aclose() returns", "effects: DeleteRoom *", "own tasks: *"),
    *("effects: on_session_end *", "effects: shutdown callback *", "effects: job ends *"),
    *("effects: notes *", "notes: *", "metrics: *", "events: close *", "*_state_changed *"),
    *("*: tool_execution_updated *ended*", "*: function_tools_executed *"),
    *("history: call *", "history: result *", "history: error *"),
)


def part_ways(call, time, *, may_add):
    """From `time` the calls take other courses. Ours may do again whatever stock does, and add what
    matches `may_add`. The promises still hold. Does nothing if they have parted before.
    """
    stock = [entry for entry in call.left_of_stock if entry.time >= time]
    ours = [entry for entry in call.left_of_ours if entry.time >= time]
    added = without(ours, stock, key=lambda entry: entry.text)
    call.forbid("added where stock stops", (e for e in added if not e.matches(*may_add)))
    call.allow(added=ours, lost=stock)


def _failures(call):
    """When stock's first handoff fails, its first task in a hook, and its first task in a tool."""
    errors = ("ValueError", "ConnectionError")
    started = call.stock.first("effects: start() returns")
    handoffs = [e.time for e in call.stock.find("script: handoff fails") if e.time >= started]
    tasks = (
        call.stock.first(*(f"effects: task in a {where} raises {error}" for error in errors))
        for where in ("hook", "tool")
    )
    return min(handoffs, default=math.inf), *tasks


def a_task_that_cannot_start_returns_to_its_tool(call):
    """On stock the parent never hears or speaks again. Here the call goes on."""
    *fatal, in_a_tool = _failures(call)
    if in_a_tool < min(fatal) and in_a_tool < limit_on_work(call.stock):
        part_ways(call, in_a_tool, may_add=["*"])


def a_failed_handoff_is_reported_and_closes_the_session(call):
    """So does a task that cannot start, if that ends a hook. Stock's call stays open and dead."""
    *fatal, in_a_tool = _failures(call)
    if (failed := min(fatal)) < in_a_tool and failed < limit_on_work(call.stock):
        reports = ("events: error handoff_error *", "room: error *handoff_error*")
        part_ways(call, failed, may_add=(*CLOSING, *reports))


def a_close_that_stock_does_not_end_is_ended(call):
    """At the limit if the application is still at work, or else once stock has got stuck."""
    limit = limit_on_work(call.stock)
    if call.stock.first("effects: close first *", "effects: close backup *") < limit:
        return
    if not running_at(call.stock, limit):
        progress = call.stock.find("effects: *", "script: close is asked for", "script: job *")
        progress = [entry for entry in progress if entry.time < limit]
        asked = min(entry.time for entry in progress if entry.channel == "script")
        limit = max([asked, *(entry.time for entry in progress if entry.channel == "effects")])
    part_ways(call, limit, may_add=CLOSING)


def words_of_a_handoff_reach_the_history(call):
    """And nothing else, and only between two agents that mask nothing."""
    ends = call.stock.find(
        "history: handoff: *", "effects: close first *", "effects: close backup *"
    )
    for handoff in call.stock.find("script: update_agent *"):
        if not any(mask in handoff.detail for mask in MASKS):
            end = min((e.time for e in ends if e.time >= handoff.time), default=math.inf)
            words = [entry for entry in call.only_ours() if entry.matches("history: user: *")]
            call.allow(added=[entry for entry in words if handoff.time <= entry.time <= end])


def a_task_borrows_its_parents_toolset(call):
    """Stock sets it up again for the task, and closes it under the parent."""
    counts = ("effects: shared toolset gains a user", "effects: shared toolset loses a user")
    call.allow(lost=[entry for entry in call.only_stocks() if entry.matches(*counts)])


def a_failed_start_is_released(call):
    for failure in call.stock.find("effects: start() raises *"):
        releases = [entry for entry in call.only_ours() if entry.matches(*RELEASES)]
        call.allow(added=[entry for entry in releases if entry.time == failure.time])


RULES = [
    *promises.ALL,
    a_task_that_cannot_start_returns_to_its_tool,
    a_failed_handoff_is_reported_and_closes_the_session,
    a_close_that_stock_does_not_end_is_ended,
    words_of_a_handoff_reach_the_history,
    a_task_borrows_its_parents_toolset,
    a_failed_start_is_released,
]
