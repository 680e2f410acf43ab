"""Holds a range of generated calls both ways."""


def assert_none_differs(calls, reached, side):
    """Returns the patterns in `reached` that no call met on this side, `stock` or `ours`."""
    differing, unreached = {}, set(reached)
    for seed, call in enumerate(calls):
        if call.differences:
            differing[seed] = str(call)
        unreached -= {pattern for pattern in unreached if getattr(call, side).find(pattern)}
    first = next(iter(differing.values()), None)
    assert first is None, f"seeds {list(differing)} differ. The first is:\n{first}"
    return unreached
