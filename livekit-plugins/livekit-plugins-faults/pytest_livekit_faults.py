"""The pytest plugin. Outside the `livekit` package, so that loading it imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from livekit.plugins.faults.hang_up import HangUp


@pytest.fixture
def hang_up() -> HangUp:
    """Calls your agent offline, hangs up at a chosen moment, and asserts a clean close."""
    from livekit.plugins.faults.hang_up import HangUp

    return HangUp()
