"""A program whose output shows whether the fixes are on."""

OUTCOME = (
    "from livekit.agents.observability import Tagger;"
    "t = Tagger(); t.success(); t.add('lk.fail'); print(t.outcome)"
)
FIXED, STOCK = "fail", "success"
