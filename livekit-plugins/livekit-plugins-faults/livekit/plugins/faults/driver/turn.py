"""One of the caller's waits for the agent: whether it was answered, and how long it was silent."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .ear import now
from .problems import Problem

if TYPE_CHECKING:
    from .stage import Stage


class Turn:
    def __init__(
        self,
        stage: Stage,
        name: str,
        *,
        expects_reply: bool,
        is_untaken: Callable[[], bool] = lambda: False,
        began: float | None = None,
    ) -> None:
        self.name, self.expects_reply, self.is_untaken = name, expects_reply, is_untaken
        self.began = now() if began is None else began
        self._stage, self._earlier_works = stage, len(stage.watch.works)

    def is_awaited(self) -> bool:
        """The caller is still on the line, and something may yet come."""
        stage, line = self._stage, self._stage.callers_line
        if line is None or stage.released_at is not None:
            return False
        if line.close_event is not None:
            return stage.job is not None and line.closed_on_error
        return not self.is_answered() or (self.is_untaken() and not self.expects_reply)

    def dead_air(self, *, cut_short: bool) -> float:
        stage, line = self._stage, self._stage.callers_line
        if not cut_short and not self.is_answered():
            return math.inf
        if stage.released_at is not None:
            end = stage.released_at
        elif cut_short or line is None or line.busy:
            end = now()
        elif stage.callers_ear.has_heard_since(self.began):
            end = line.failed_at
        else:
            return math.inf  # and nothing was expected
        return round(stage.callers_ear.longest_silence(self.began, end), 2)

    def problems(self, *, cut_short: bool, limit: float | None) -> Iterator[Problem]:
        if not cut_short and not self.is_answered():
            yield Problem("unanswered", f"no reply after {self.name}{self._why()}")
        elif limit is not None and limit < (wait := self.dead_air(cut_short=cut_short)) < math.inf:
            yield Problem(
                "dead air", f"{wait:g} s after {self.name}, over the limit of {limit:g} s"
            )

    def is_answered(self) -> bool:
        """On a healthy call, any sound will do. After a failure, a holding phrase will not."""
        stage, line = self._stage, self._stage.callers_line
        if line is None or (stage.released_at is not None and stage.released_at <= self.began):
            return True
        ear = stage.callers_ear
        has_heard = ear.has_heard_since(self.began)
        has_failed = line.failed_at >= self.began or (self.expects_reply and self.is_untaken())
        if stage.released_at is not None:
            return has_heard or not (has_failed or line.closed_on_error)
        if line.closed_on_error:  # a job's caller is left on an open line
            was_told = ear.has_heard_since(max(self.began, line.error_at))
            return stage.job is None and was_told
        if line.close_event is not None:
            return has_heard or not has_failed
        if line.is_muted:
            return True
        if self.expects_reply and self._is_at_work() and not line.speaker.playing:
            return False
        if has_failed:
            return line.reply_began >= self.began and line.replied_at >= line.failed_at
        return has_heard or not self.expects_reply

    def _is_at_work(self) -> bool:
        line, works = self._stage.callers_line, self._stage.watch.works[self._earlier_works :]
        has_tool = any(work.kind == "tool" and work.holds_the_turn for work in works)
        return has_tool or (line is not None and line.busy)

    def _why(self) -> str:
        line = self._stage.callers_line
        assert line is not None
        if line.closed_on_error:
            return "; the session closed on an error"
        if line.failed_at >= self.began:
            return "; a provider failed"
        if self.is_untaken():
            return "; the agent never took the caller's turn"
        if self._is_at_work():
            return "; the agent was still at work when the caller gave up"
        return "; if none is due, pass expect_reply=False"
