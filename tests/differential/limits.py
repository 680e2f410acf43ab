"""The documented limits on the application's work, as times in a ledger."""

from differential.comparison import without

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
