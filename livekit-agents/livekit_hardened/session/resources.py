"""The streams, connections and toolsets that a session has to release."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ..aio.ledger import Step
from ..aio.waiting import Task

MAX_LEFT_OVER = 32  # a provider whose every close fails must not make a long call grow


class Resources:
    """An owned resource is this call's alone. A shared one may serve other agents or sessions."""

    def __init__(self, previous: Resources | None) -> None:
        self._owned: dict[Step, Task | None] = {}
        self._for_work: set[Step] = set()
        self._shared: dict[object, dict[tuple[int, str], Step]] = {}
        self._undo: dict[object, list[Callable[[], None]]] = {}
        # Not toolsets: by now another session may have set them up again.
        unreleased = [s for s in previous._owned if s.pending and not s.running] if previous else ()
        self._left_over = deque(unreleased, maxlen=MAX_LEFT_OVER)

    def own(self, step: Step, opener: Task | None = None, *, for_work: bool = False) -> None:
        """`opener` closes it, if any one task does. With `for_work`, it may hand it on."""
        self._owned[step] = opener
        if for_work:
            self._for_work.add(step)

    def handed_on(self) -> set[Task]:
        """The tasks that have returned and left a stream open, for another task to use."""
        openers = (self._owned[step] for step in self._for_work if not step.attempts)
        return {opener for opener in openers if opener and opener.done() and not opener.cancelled()}

    def owned(self) -> list[Step]:
        return list(self._owned)

    def opened_by(self, task: Task) -> list[Step]:
        return [step for step, opener in self._owned.items() if opener is task]

    def forget(self, step: Step, *, retry_at_close: bool = False) -> None:
        del self._owned[step]
        self._for_work.discard(step)
        if retry_at_close:
            self._left_over.append(step)

    def take_left_over(self) -> list[Step]:
        """Those that failed to close in mid-call, or before a restart."""
        steps = list(self._left_over)
        self._left_over.clear()
        return steps

    def share(self, holder: object, method: str, step: Step, undo: Callable[[], None]) -> None:
        """`holder`, a session or an activity, releases the step's target by calling `method`.

        `undo` takes away what was put on the target to watch for that.
        """
        self._shared.setdefault(holder, {})[id(step.target), method] = step
        self._undo.setdefault(holder, []).append(undo)

    def shared(self, holder: object, target: object, method: str) -> Step | None:
        return self._shared.get(holder, {}).get((id(target), method))

    def shared_by(self, holder: object) -> list[Step]:
        return list(self._shared.get(holder, {}).values())

    def forget_holder(self, holder: object) -> None:
        self._shared.pop(holder, None)
        for undo in self._undo.pop(holder, ()):
            undo()

    def forget_holders(self) -> None:
        for holder in list(self._shared):
            self.forget_holder(holder)

    __del__ = forget_holders  # a close that left something for a retry may never get one
