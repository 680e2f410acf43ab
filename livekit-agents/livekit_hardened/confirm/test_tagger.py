"""A call's outcome, as `ctx.tagger` reports it."""

import pytest
from livekit.agents.observability import Tagger


@pytest.mark.regression(until="1.9.0")
@pytest.mark.parametrize(("first", "last"), [("success", "fail"), ("fail", "success")])
def test_a_call_never_reads_as_both_a_success_and_a_failure(first, last):
    tagger = Tagger()
    getattr(tagger, first)("the first reason")
    tagger.add(f"lk.{last}")
    assert (tagger.outcome, tagger.outcome_reason, tagger.tags) == (last, None, {f"lk.{last}"})


@pytest.mark.regression(until="1.9.0")
def test_a_removed_outcome_leaves_no_reason_behind():
    tagger = Tagger()
    tagger.success("booked")
    tagger.remove("lk.success")
    assert (tagger.outcome, tagger.outcome_reason, tagger.tags) == (None, None, set())


@pytest.mark.regression
def test_the_reason_lasts_exactly_as_long_as_its_outcome():
    tagger = Tagger()
    tagger.fail("no answer")
    tagger.add("lk.fail")
    assert (tagger.outcome, tagger.outcome_reason) == ("fail", "no answer")
    tagger.remove("lk.fail")
    tagger.add("lk.fail")
    assert (tagger.outcome, tagger.outcome_reason) == ("fail", None)
