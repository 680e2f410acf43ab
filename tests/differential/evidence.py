"""What rules and promises read from one side's ledger."""

from differential.comparison import without

CLOSES = ("effects: close first *", "effects: close backup *")
SESSIONS_WORK = [
    f"effects: {kind} *" for kind in ("tool", "on_enter", "on_exit", "turn", "setup", "aclose")
]
# The documented limits on the application's work.
FINISH = 120
FINISH_IN_AN_ENDING_JOB = 60


def limit_on_work(record):
    close = record.first("script: close is asked for*", "events: error handoff_error *=False")
    job_end = record.first("script: job begins to end")
    return round(min(close + FINISH, job_end + FINISH_IN_AN_ENDING_JOB), 3)


def work_that(does):
    return [f"effects: * {does}", f"nodes: * {does}"]


def running_at(record, time):
    """The beginnings of the work that had not ended before then."""
    begun, over = (
        [entry for entry in record.find(*patterns) if entry.time < time]
        for patterns in (work_that("begins"), work_that("ends") + work_that("is cancelled"))
    )
    return without(begun, over, key=lambda entry: entry.subject)


def left_open(record):
    """Patterns for the end of each stream, node and toolset that outlives the close."""
    streams = record.find("script: still open at the close *")
    releases = [f"{stream.detail}: disconnect" for stream in streams]
    if any(work.channel == "nodes" for work in running_at(record, record.first(*CLOSES))):
        releases.append("nodes: * ends")
    for owner in ("first", "next", "task", "backup", "shared", "session"):
        set_up, closed = (record.find(f"*: {s} {owner} begins") for s in ("setup", "aclose"))
        if len(set_up) > len(closed) and not (owner == "session" and closed):
            releases += [f"effects: aclose {owner} begins", f"effects: aclose {owner} ends"]
    return releases
