"""A toolset that holds a pretend connection."""

from __future__ import annotations

from collections.abc import Sequence

from livekit.agents import llm

from .script import Faults, Handle


class Toolset(llm.Toolset):
    """Open from the start of `setup()` to the end of `aclose()`. Points: `setup` and `close`."""

    def __init__(
        self,
        faults: Faults,
        tools: Sequence[llm.Tool | llm.Toolset] = (),
        *,
        name: str = "toolset",
    ) -> None:
        super().__init__(id=name, tools=tools)
        self._faults = faults
        self._handle: Handle | None = None

    async def setup(self) -> Toolset:
        self._handle = self._handle or Handle(self._faults, self.id)
        await self._handle.at("setup")
        return await super().setup()

    async def aclose(self) -> None:
        if self._handle is None:
            await self._faults.at(f"{self.id}.close")
        else:
            await self._handle.close(super().aclose)
            self._handle = None
