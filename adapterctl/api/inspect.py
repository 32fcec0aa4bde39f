"""The ``inspect`` verb."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from adapterctl.adapters import initialisations, summary
from adapterctl.adapters.summary import ModuleSummary
from adapterctl.api import sources, targets
from adapterctl.checkpoints.bitsandbytes import Kind
from adapterctl.checkpoints.checkpoint import Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, io_errors
from adapterctl.merging.bases import as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.plan import plan_merge
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.merging.sizes import relative_size
from adapterctl.parallel import Workers
from adapterctl.reports import files


@dataclass(frozen=True, slots=True)
class Inspection:
    adapter: str
    digest: str
    kind: str
    base: str | None  # As the adapter records it.
    trained_on: str | None  # "none" for a base that was not quantised; None when unknown.
    task: str | None
    ranks: list[int]
    alphas: list[float]
    targets: list[str]
    parameters: int
    modules: list[ModuleSummary]
    files: list[str]
    mergeable: bool
    repairs: list[str]
    problems: list[str]  # What is broken, or stands in a merge's way.
    exports: dict[str, list[str]]  # For each target of `export`, what stands in the way.
    base_fingerprint: str | None = None  # These two need a base.
    relative_sizes: dict[str, float] | None = None  # |update| / |weight|, by module.


def inspect(
    adapter: Location,
    *,
    base: Location | None = None,
    html: Location | None = None,
    force: bool = False,
    trained_on: Kind | Literal["none"] | None = None,
    allow_base_mismatch: bool = False,
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
) -> Inspection:
    """Describe an adapter and what is wrong with it. With ``base``, check that it fits too."""
    with io_errors(), Workers(threads) as workers:
        found = sources.read(adapter, workers, ignore_fields)
        problems = [*found.obstacles, *found.problems, *initialisations.problems(found, None)]
        doubt = found.training.doubt if found.training else None
        problems += [doubt] if doubt and not (trained_on or base) else []
        fingerprint = sizes = trained = None
        repairs = found.repairs
        if base is not None:
            checkpoint = open_checkpoint(base)
            mismatch = sources.check_base(found, checkpoint, allow_base_mismatch, workers)
            fingerprint = fingerprint_of(checkpoint, workers)
            try:
                flags = Quantisation(trained_on=trained_on)
                trained = as_trained(checkpoint, [found], flags, trust_remote_code)
                plan = plan_merge(trained, [Ingredient(found)], workers)
            except InputError as error:
                problems = list(error.problems) or error.lines
            else:
                updated = [step for step in plan.steps.values() if step.is_updated]
                found_sizes = zip(updated, workers.map(relative_size, updated), strict=True)
                sizes = {module: size for step, size in found_sizes for module in step.modules}
                repairs = plan.repairs
            repairs = [*repairs, *filter(None, [mismatch])]
        exports = targets.verdicts(found, trained)
    result = Inspection(
        adapter=found.label,
        digest=found.digest,
        kind=summary.kind_of(found),
        base=found.base,
        trained_on=trained_on or (str(found.training) if found.training and not doubt else None),
        task=found.role.task,
        **vars(summary.outline(found)),
        modules=summary.measured_modules(found),
        files=sorted(found.files),
        mergeable=not problems,
        repairs=repairs,
        problems=problems,
        exports=exports,
        base_fingerprint=fingerprint,
        relative_sizes=sizes,
    )
    with io_errors():
        for report in files.prepared(force, inspection=html):
            report.write(result)
    return result
