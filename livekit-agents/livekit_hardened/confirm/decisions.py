"""A fallback adapter over two scripted decision models. Needs livekit-agents 1.9.0."""

from livekit.agents import llm
from livekit.agents.llm import decisions

from livekit_hardened.confirm.support import events


class Judge(llm.DecisionModel):
    """Visits `<name>.evaluate`."""

    def __init__(self, faults, name):
        super().__init__(capabilities=decisions.DecisionCapabilities(["probability"]))
        self.faults, self.name = faults, name

    @property
    def label(self):
        return self.name

    async def _evaluate_impl(self, **_):
        await self.faults.at(f"{self.name}.evaluate")
        results = {"urgent": decisions.ProbabilityResult(value=1)}
        return decisions.DecisionResponse(results=results, model=self.name)


class Judges:
    def __init__(self, faults):
        self.adapter = llm.DecisionModelFallbackAdapter(
            [Judge(faults, "primary"), Judge(faults, "backup")]
        )
        self._changes = events(self.adapter, "decision_availability_changed")

    @property
    def changes(self):
        return [(change.model.label, change.available) for change in self._changes]

    async def decide(self):
        """The name of the model that answered."""
        asked = {"urgent": decisions.Probability("Is it urgent?")}
        return (await self.adapter.evaluate(input="Help!", decisions=asked)).model
