"""Finds a simpler plan that shows the same difference."""

import dataclasses

from differential.plans import Plan


def shrink(plan, still_differs):
    while simpler := next(filter(still_differs, _simpler_plans(plan)), None):
        plan = simpler
    return plan


def _simpler_plans(plan):
    for field in dataclasses.fields(plan):
        value, default = getattr(plan, field.name), getattr(Plan(), field.name)
        if value != default:
            for simpler in (default, *_with_one_part_less(value)):
                yield dataclasses.replace(plan, **{field.name: simpler})


def _with_one_part_less(value):
    if isinstance(value, dict):
        return [{key: value[key] for key in value if key != left_out} for left_out in value]
    if isinstance(value, list):
        return [value[:n] + value[n + 1 :] for n in range(len(value))]
    return []
