import pytest

from differential.comparison import Comparison
from differential.pair import Pair
from differential.rules import RULES


@pytest.fixture(scope="session")
def compare():
    """Holds a plan's call on stock and with the fixes. Two processes serve all of the tests."""
    with Pair() as pair:
        yield lambda plan, rules=RULES: Comparison(plan, *pair.hold(plan), rules)
