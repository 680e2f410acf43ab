"""A call is marked a success, and then fails."""

from livekit.agents.observability import Tagger

tagger = Tagger()
tagger.success("table booked")
tagger.add("lk.fail")

print(f"outcome: {tagger.outcome}, reason: {tagger.outcome_reason}")
print(f"tags: {', '.join(sorted(tagger.tags))}")
