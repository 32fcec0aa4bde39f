"""Choose the rounding for ``auto``, from a fixed sample of tiles."""

from dataclasses import replace
from typing import Literal

from adapterctl.merging import gains, stream
from adapterctl.merging.plan import MergePlan
from adapterctl.merging.rounding import Retention, Rounding
from adapterctl.merging.steps import Step
from adapterctl.parallel import Workers

_ENOUGH_KEPT = 0.9
_SAMPLED_TENSORS = 48


def settle(
    plan: MergePlan, asked: Rounding | Literal["auto"], workers: Workers
) -> tuple[MergePlan, Rounding, float | None]:
    """The plan with what the sample worked out, the rounding, and what nearest would keep."""
    if asked != "auto":
        return plan, asked, None
    updated = sorted(name for name, step in plan.steps.items() if step.is_updated)
    count = min(len(updated), _SAMPLED_TENSORS)
    names = [updated[index * len(updated) // count] for index in range(count)]

    def measure(name: str) -> tuple[Step, Retention]:
        step = gains.resolve(plan.steps[name])
        return step, stream.sample(step)

    found = list(workers.map(measure, names))
    kept = sum((retention for _, retention in found), Retention()).kept
    plan = replace(plan, steps=plan.steps | {step.name: step for step, _ in found})
    return plan, "unbiased" if kept is not None and kept < _ENOUGH_KEPT else "nearest", kept
