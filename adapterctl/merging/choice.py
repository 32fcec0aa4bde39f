"""Choose the rounding for ``auto``, from a fixed sample of tiles."""

from dataclasses import replace
from typing import Literal

from adapterctl.merging import gains, stream
from adapterctl.merging.plan import MergePlan
from adapterctl.merging.quantised import packing
from adapterctl.merging.rounding import Retention, Rounding
from adapterctl.merging.steps import Step
from adapterctl.parallel import Workers

ENOUGH_KEPT = 0.9
_SAMPLED_TENSORS = 48


def least_kept(
    plan: MergePlan, asked: Rounding | Literal["auto"], chosen: Rounding
) -> float | None:
    """What the whole merge must keep for ``auto`` to have been right. A sample can mislead."""
    on_new_levels = any(job.grid is None for job in plan.packed.values())  # `kept` is then noise.
    return ENOUGH_KEPT if (asked, chosen) == ("auto", "nearest") and not on_new_levels else None


def settle(
    plan: MergePlan, asked: Rounding | Literal["auto"], workers: Workers
) -> tuple[MergePlan, Rounding, float | None]:
    """The plan with what the sample worked out, the rounding, and what nearest would keep."""
    if asked != "auto":
        return plan, asked, None
    reformatted = any(job.grid is None and job.step.is_updated for job in plan.packed.values())
    if reformatted and plan.trained.route.trained_on:
        # Decoded weights lie on a few levels, so in any new format nearest moves them as one.
        return plan, "unbiased", None
    every = plan.steps | {name: job.step for name, job in plan.packed.items()}
    updated = sorted(name for name, step in every.items() if step.is_updated)
    count = min(len(updated), _SAMPLED_TENSORS)
    names = [updated[index * len(updated) // count] for index in range(count)]

    def measure(name: str) -> tuple[Step, Retention]:
        step = gains.resolve(every[name])
        if job := plan.packed.get(name):
            return step, packing.sample(replace(job, step=step))
        return step, stream.sample(step)

    steps, packed, total = dict(plan.steps), dict(plan.packed), Retention()
    for step, retention in workers.map(measure, names):
        total += retention
        if step.name in packed:
            packed[step.name] = replace(packed[step.name], step=step)
        else:
            steps[step.name] = step
    plan, kept = replace(plan, steps=steps, packed=packed), total.kept
    return plan, "unbiased" if kept is not None and kept < ENOUGH_KEPT else "nearest", kept
