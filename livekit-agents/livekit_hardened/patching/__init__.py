"""All-or-nothing changes to upstream's classes and modules, and our state on its objects."""

from .methods import Original
from .patch import Patch
from .releases import upstream_is_at_least
from .slots import Slot, attached

__all__ = ["Original", "Patch", "Slot", "attached", "upstream_is_at_least"]
