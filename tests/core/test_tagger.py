import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from livekit.agents.observability import Tagger

regression = pytest.mark.regression

TAGS = {"lk.success": "success", "lk.fail": "fail"}


def play(calls):
    tagger = Tagger()
    for call in calls.split():
        method, argument = call.split(":")
        getattr(tagger, method)(argument)
    return tagger


@pytest.mark.parametrize(
    ("calls", "outcome", "reason"),
    [
        ("add:lk.fail success:r", "success", "r"),
        ("fail:a success:b remove:lk.fail", "success", "b"),
    ],
)
def test_outcome(calls, outcome, reason):
    tagger = play(calls)
    assert (tagger.outcome, tagger.outcome_reason) == (outcome, reason)
    assert tagger.tags == ({f"lk.{outcome}"} if outcome else set())


class TaggerModel(RuleBasedStateMachine):
    tags = st.sampled_from([*TAGS, "language:es", "lk.failure"])
    reasons = st.none() | st.text(max_size=3)

    def __init__(self):
        super().__init__()
        self.tagger, self.outcome, self.reason, self.others = Tagger(), None, None, set()

    @rule(outcome=st.sampled_from(["success", "fail"]), reason=reasons)
    def decide(self, outcome, reason):
        getattr(self.tagger, outcome)(reason)
        self.outcome, self.reason = outcome, reason

    @rule(tag=tags, metadata=st.none() | st.just({"key": 1}))
    def add(self, tag, metadata):
        self.tagger.add(tag, metadata=metadata)
        if tag not in TAGS:
            self.others.add(tag)
        elif TAGS[tag] != self.outcome:
            self.outcome, self.reason = TAGS[tag], None

    @rule(tag=tags)
    def remove(self, tag):
        self.tagger.remove(tag=tag)
        self.others.discard(tag)
        if TAGS.get(tag) == self.outcome:
            self.outcome = self.reason = None

    @invariant()
    def agrees(self):
        outcome_tags = {f"lk.{self.outcome}"} if self.outcome else set()
        actual = self.tagger.outcome, self.tagger.outcome_reason, self.tagger.tags
        assert actual == (self.outcome, self.reason, self.others | outcome_tags)


@regression
def test_any_sequence_of_calls_keeps_the_invariant():
    run_state_machine_as_test(TaggerModel)
