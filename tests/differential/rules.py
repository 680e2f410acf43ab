"""Every way in which a call may differ from stock. All else must be the same, to the millisecond.

A rule takes a `Comparison`. It allows only the entries that it names, and on stock's evidence.
"""

import math

from differential import promises
from differential.comparison import without
from differential.evidence import CLOSES, SESSIONS_WORK, left_open, limit_on_work, running_at

MASKS = ("TurnMask", "SttMask")
RELEASES = ("effects: aclose * begins", "effects: aclose * ends", "*: disconnect")
# What any close may do. It starts no tool, asks no model, and stores and says no words.
CLOSING = (
    *RELEASES,
    *("*: detach", "*: interrupt", "stt*: audio", "audio_output: played *", "attributes: *"),
    *("effects: on_exit *", "nodes: *", "effects: shared toolset loses a user"),
    *("effects: * ends", "effects: * is cancelled", "effects: * is refused", "tasks: *"),
    *("effects: close *", "effects: aclose() returns", "effects: DeleteRoom *", "own tasks: *"),
    *("effects: on_session_end *", "effects: shutdown callback *", "effects: job ends *"),
    *("effects: notes *", "notes: *", "metrics: *", "events: close *", "*_state_changed *"),
    *("*: tool_execution_updated *ended*", "*: function_tools_executed *"),
    *("history: call *", "history: result *", "history: error *"),
)
# A cancelled tool runs its `finally`. Before 1.6.6 its reply asks the model, as for any result.
UNWINDING = (
    "effects: tool ask begins",
    "llm: request *outcome is unknown. | tools: *",
    "llm: open",
)
# What a job that ends later has time for.
MEANWHILE = ("own tasks: * ends", "tasks: *")
RESUMING = (
    *("history: handoff: question to *", "history: agent_config_update", "*: open", "*: connect"),
    *("*: conversation_item_added *handoff*question*", "realtime: context *"),
)


def part_ways(call, time, *, may_add, may_lose):
    """From `time` the two calls keep other times. They must still do the same things, but for
    these patterns, and the promises hold. Nothing is left to compare if they have parted before.
    """
    stock = [entry for entry in call.left_of_stock if entry.time >= time]
    ours = [entry for entry in call.left_of_ours if entry.time >= time]
    added, lost = (without(a, b, key=lambda e: e.text) for a, b in [(ours, stock), (stock, ours)])
    call.forbid("added after parting ways", (e for e in added if not e.matches(*may_add)))
    call.forbid("lost after parting ways", (e for e in lost if not e.matches(*may_lose)))
    call.allow(added=ours, lost=stock)


def _first_failure(call):
    """The first sign on stock that an agent or a task could not start in mid-call, if any."""
    handoffs = call.stock.since("effects: start() returns").find("script: handoff fails")
    handoffs += call.stock.find("effects: on_exit next begins")  # if a close comes before the error
    failures = handoffs if "next" in call.plan.broken else []
    failures += call.stock.find("tasks: * ValueError", "tasks: * ConnectionError")
    first = min(failures, key=call.stock.index, default=None)
    return first if first and first.time < limit_on_work(call.stock) else None


def _when_it_failed(call, failure):
    """Stock may close an STT stream before it raises."""
    steps = call.stock.find("events: conversation_item_added handoff: *", "effects: setup * ends")
    return max(step.time for step in steps if step.time <= failure.time)


def _names_another_agent(call, failure):
    """Whether the application does so in time, not counting the handoff that led to the failure."""
    asked = [e for e in call.stock.find("script: update_agent *") if e.time <= failure.time + 1]
    in_the_first_agent = failure.channel == "tasks" and call.plan.first_agent == "gated"
    return len(asked) > (0 if in_the_first_agent else 1)


def words_of_a_handoff_reach_the_history(call):
    """And nothing else, and only between two agents that mask nothing."""
    ends = call.stock.find("history: handoff: *", *CLOSES)
    for handoff in call.stock.find("script: update_agent *"):
        if not any(mask in handoff.detail for mask in MASKS):
            end = min((e.time for e in ends if e.time >= handoff.time), default=math.inf)
            words = [entry for entry in call.only_ours() if entry.matches("history: user: *")]
            call.allow(added=[entry for entry in words if handoff.time <= entry.time <= end])


def a_tool_result_that_stock_loses_at_a_close_is_kept(call):
    asked = call.stock.first("script: close is asked for*", "script: job begins to end")
    not_on_stock = without(call.only_ours(), call.only_stocks(), key=lambda entry: entry.text)
    for tool in {entry.detail for entry in call.stock.find("script: the model calls *")}:
        items = [f"history: call {tool}"]
        if call.stock.find(f"effects: tool {tool} ends", f"effects: gate * {tool}"):
            items.append(f"history: result {tool}:*")
        if call.stock.find("tasks: task in a tool raises *"):
            items.append(f"history: error {tool}: *")
        calls = len(call.stock.find(f"script: the model calls {tool}"))
        steps = 2 if tool == "research" else 1  # its report of progress has a call of its own
        reports = [f"events: function_tools_executed call {tool} *", f'room: function_*"{tool}"*']
        if len(call.ours.find(reports[0])) <= calls:  # so not a second time
            items += reports
        if len(call.ours.find(items[0])) <= calls * steps:
            call.allow(added=[e for e in not_on_stock if e.time >= asked and e.matches(*items)])


def the_model_is_told_of_a_call_that_it_may_not_make(call):
    """And replies, where on stock it says nothing."""
    refusals = call.ours.find("history: error *: This tool did not run: no tool may be called*")
    if refusals:
        part_ways(call, refusals[0].time, may_add=["*"], may_lose=["*"])


def a_job_that_ends_gives_its_own_reason(call):
    """Before 1.9.0, stock gives the reason as if the application had closed the session."""
    job_end = call.stock.first("script: job begins to end")
    if job_end <= call.stock.first("script: close is asked for"):
        call.left_of_stock = [_as_job_shutdown(entry) for entry in call.left_of_stock]


def _as_job_shutdown(entry):
    if not entry.matches(*CLOSES, "events: close *"):
        return entry
    return entry._replace(detail=entry.detail.replace("user_initiated", "job_shutdown"))


def a_task_borrows_its_parents_toolset(call):
    """Stock sets it up again for the task, and closes it under the parent."""
    counts = ("effects: shared toolset gains a user", "effects: shared toolset loses a user")
    call.allow(lost=[entry for entry in call.only_stocks() if entry.matches(*counts)])
    # If the task hands off, the toolset is closed and set up again, as in any other handoff.
    for end in call.stock.find("effects: shared toolset loses a user"):
        if call.stock.first("effects: gate Another department? *") <= end.time:
            again = [e for e in call.only_ours() if e.subject in ("aclose shared", "setup shared")]
            again = [entry for entry in again if entry.time >= end.time][:4]
            if [entry.subject for entry in again[::2]] == ["aclose shared", "setup shared"]:
                call.allow(added=again)


def a_failed_start_is_released(call):
    for failure in call.stock.find("effects: start() raises *"):
        releases = [entry for entry in call.only_ours() if entry.matches(*RELEASES)]
        call.allow(added=[entry for entry in releases if entry.time == failure.time])


def a_failed_handoff_that_is_taken_up_goes_on(call):
    """By the tool that awaits a task, or with `update_agent`. On stock no agent speaks again."""
    failure = _first_failure(call)
    if failure and (failure.subject == "task in a tool" or _names_another_agent(call, failure)):
        part_ways(call, _when_it_failed(call, failure), may_add=["*"], may_lose=["*"])


def any_other_failed_handoff_closes_the_session(call):
    """Stock's call stays open and dead."""
    if failure := _first_failure(call):
        added = (*CLOSING, "events: error handoff_error *", "room: error *handoff_error*")
        added += RESUMING if failure.subject == "task in a hook" else ()
        part_ways(call, _when_it_failed(call, failure), may_add=added, may_lose=["*"])


def a_handoff_does_not_inherit_an_error_of_on_enter(call):
    """On stock before 1.6.7, each later handoff fails with it."""
    later = call.stock.since("effects: start() returns").since("script: handoff fails")
    if "next" not in call.plan.broken and later.find("script: handoff fails"):
        part_ways(call, later.first("script: update_agent *"), may_add=["*"], may_lose=["*"])


def a_close_that_stock_does_not_end_is_ended(call):
    """At the limit if the application is still at work, or else once stock has got stuck."""
    limit = limit_on_work(call.stock)
    if call.stock.first(*CLOSES, "effects: start() is cancelled") < limit:
        return
    if not any(work.matches(*SESSIONS_WORK, "nodes: *") for work in running_at(call.stock, limit)):
        asked = call.stock.first("script: close is asked for*", "script: job begins to end")
        limit = max(
            [
                asked,
                *(e.time for e in call.stock.find(*SESSIONS_WORK, "nodes: *") if e.time < limit),
            ]
        )
    part_ways(call, limit, may_add=(*CLOSING, *UNWINDING), may_lose=["*"])


def a_close_during_a_handoff_does_not_repeat_on_exit(call):
    again = call.stock.first("script: a hook runs again on_exit *")
    if again < call.ours.first("script: a hook runs again on_exit *"):
        added = [*left_open(call.stock), *MEANWHILE]
        part_ways(call, again, may_add=added, may_lose=["effects: on_exit *"])


def what_stock_leaves_open_is_released(call):
    """So aclose() also waits for a node's `finally`, and all that follows comes later."""
    end = call.stock.first(*CLOSES, "effects: start() is cancelled")
    if (releases := left_open(call.stock)) and (call.only_ours() or call.only_stocks()):
        added = [entry.time for entry in call.only_ours() if entry.matches(*releases)]
        part_ways(call, min([end, *added]), may_add=[*releases, *MEANWHILE], may_lose=[])


RULES = [
    *promises.ALL,
    words_of_a_handoff_reach_the_history,
    a_tool_result_that_stock_loses_at_a_close_is_kept,
    a_job_that_ends_gives_its_own_reason,
    the_model_is_told_of_a_call_that_it_may_not_make,
    a_task_borrows_its_parents_toolset,
    a_failed_start_is_released,
    a_failed_handoff_that_is_taken_up_goes_on,
    any_other_failed_handoff_closes_the_session,
    a_handoff_does_not_inherit_an_error_of_on_enter,
    a_close_that_stock_does_not_end_is_ended,
    a_close_during_a_handoff_does_not_repeat_on_exit,
    what_stock_leaves_open_is_released,
]
