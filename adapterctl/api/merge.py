"""The ``merge`` verb."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from adapterctl.api import inputs, places, sources
from adapterctl.checkpoints.bitsandbytes import Kind
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.sharding import parse_size
from adapterctl.checkpoints.tensors import FLOAT_NAMES, FLOATS_BY_NAME
from adapterctl.errors import RefusedError, UsageError, io_errors
from adapterctl.exporters import checkpoint as exporter
from adapterctl.merging import choice
from adapterctl.merging.bases import as_trained
from adapterctl.merging.plan import MergePlan, plan_merge
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.merging.rounding import Retention, Rounding
from adapterctl.merging.steps import Step
from adapterctl.outputs.staging import check_destination, staged
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded

_DTYPES = FLOATS_BY_NAME | {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}
_ACTIONS = ("updated", "replaced", "added", "converted", "copied")
_WORST_SHOWN = 5


@dataclass(frozen=True, slots=True)
class TensorResult:
    name: str
    kept: float
    error: float


@dataclass(frozen=True, slots=True)
class MergeResult:
    output: str
    dry_run: bool
    dtype: str
    trained_on: str | None  # The quantisation of the weights that were merged into.
    quantized: str | None  # The output's.
    rounding: Rounding
    kept_by_nearest: float | None  # What `auto` chose the rounding by: an estimate, as a rule.
    tensors: dict[str, int]  # How many were updated, replaced, added, converted and copied.
    files: list[str]
    bytes_needed: int
    notes: list[str]
    plan: dict[str, str] | None = None  # For a dry run: what becomes of each tensor.
    kept: float | None = None  # None for a dry run, and when tensors were only replaced.
    error: float | None = None
    worst: list[TensorResult] = field(default_factory=list)
    fingerprint: str | None = None
    base_fingerprint: str | None = None
    undo_bytes: int | None = None  # None when there is no undo.
    corrections_bytes: int | None = None


def merge(
    adapters: Location | Sequence[Location],
    output: Location,
    *,
    base: Location | None = None,
    weights: Sequence[float] | None = None,
    dtype: str | None = None,
    rounding: Literal["auto", "nearest", "unbiased"] = "auto",
    max_shard_size: int | str | None = None,
    dequantize: bool | None = None,
    requantize: bool = False,
    fresh_scales: bool = False,
    trained_on: Kind | Literal["none"] | None = None,
    quant_type: Kind | None = None,
    block_size: int | None = None,
    double_quant: bool | None = None,
    undo: bool = True,
    force: bool = False,
    dry_run: bool = False,
    initial_adapter: Location | None = None,
    allow_base_mismatch: bool = False,
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> MergeResult:
    """Merge adapters into their base, with one rounding, and write the result to ``output``.

    The arguments are those of ``adapterctl merge``. Raises `AdapterctlError`, having written
    nothing, when the result would be wrong.
    """
    if rounding not in ("auto", "nearest", "unbiased"):
        raise UsageError(f"The rounding must be auto, nearest or unbiased, not {rounding!r}.")
    if requantize and dtype is not None:
        raise UsageError("--dtype is for a float output, and --requantize writes a quantised one.")
    if fresh_scales and not requantize:
        raise UsageError("--fresh-scales goes with --requantize: a float output has no scales.")
    flags = Quantisation(
        dequantize, requantize, trained_on, quant_type, block_size, double_quant, fresh_scales
    )
    wanted = None if dtype is None else _parse_dtype(dtype)
    limit = None if max_shard_size is None else parse_size(max_shard_size)
    folder = expanded(output)
    with io_errors(), Workers(threads, progress) as workers:
        ingredients, checkpoint = inputs.open_inputs(
            inputs.as_list(adapters),
            weights,
            initial_adapter,
            base,
            ignore_fields,
            workers,
            allow_base_mismatch,
        )
        inherited = inputs.held_by(checkpoint)
        for ingredient in ingredients:
            inputs.refuse_repeat(checkpoint, inherited, ingredient.adapter)
        trained = as_trained(checkpoint, [i.adapter for i in ingredients], flags, trust_remote_code)
        if inherited and trained.route.quantises_base and not (trained_on or dequantize):
            raise RefusedError(
                f"Quantising {checkpoint.label} would erase the adapters that it already holds.",
                hint="Merge them all into their base in one command, or pass --no-dequantize. "
                "If this one was trained on top of that merge, pass --trained-on.",
            )
        plan = plan_merge(trained, ingredients, workers, dtype=wanted, max_shard_size=limit)
        plan, chosen, estimate = choice.settle(plan, rounding, workers)
        least = choice.least_kept(plan, rounding, chosen)
        job = exporter.Job(plan, chosen, undo, undo and not plan.undo_obstacle, inherited, least)
        result = _planned(job, folder, estimate, dry_run)
        paths = [*checkpoint.paths, *(path for adapter in job.adapters for path in adapter.paths)]
        if dry_run:
            check_destination(folder, paths, result.bytes_needed, force)
            return result

        def write(job: exporter.Job) -> exporter.Written:
            staging = staged(folder, paths, result.bytes_needed, force)
            with staging as stage, Workers(threads, progress) as writers:
                return exporter.write(job, stage, writers)

        try:
            written = write(job)
        except exporter.TooLittleKeptError as short:
            written = write(job := replace(job, rounding="unbiased", least_kept=None))
            result = replace(result, rounding=job.rounding, kept_by_nearest=short.kept)
        places.remember(str(written.receipt.base.fingerprint), checkpoint.folder)
        for adapter in (adapter for adapter in job.adapters if not adapter.version):
            places.remember(adapter.digest, adapter.paths[-1])
        versions = [adapter.version for adapter in job.adapters]
        result.notes.extend(sources.record_export(versions, folder, written.receipt))
        return _finished(result, job, written, folder)


def _parse_dtype(name: str) -> str:
    if found := _DTYPES.get(str(name).lower().removeprefix("torch.")):
        return found
    raise UsageError(f"The dtype must be one of {', '.join(_DTYPES)}, not {name!r}.")


def _action(step: Step, plan: MergePlan) -> str:
    if step.base_name is None:
        succeeds = step.name.removeprefix(plan.prefix) in plan.base.tensors
        return "replaced" if succeeds else "added"
    if step.is_updated or step.rows:
        return "updated"
    decoded = not plan.trained.route.output and step.base_name in plan.trained.grids
    return "copied" if step.is_copy and not decoded else "converted"


def _by_layer(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]


def _planned(job: exporter.Job, folder: Path, estimate: float | None, dry_run: bool) -> MergeResult:
    plan, route = job.plan, job.plan.trained.route
    actions = {name: _action(step, plan) for name, step in plan.steps.items()}
    actions |= {n: "updated" if p.step.is_updated else "converted" for n, p in plan.packed.items()}
    counts = Counter(actions.values())
    notes = [*(i.mismatch for i in plan.ingredients if i.mismatch), *plan.repairs, *plan.notes]
    if job.keeps_adapters and not job.keeps_undo:
        notes.append(f"No undo can exist: {plan.undo_obstacle}. Keep the base.")
    return MergeResult(
        output=str(folder),
        dry_run=dry_run,
        dtype=FLOAT_NAMES[plan.dtype],
        trained_on=str(route.trained_on) if route.trained_on else None,
        quantized=str(route.output) if route.output else None,
        rounding=job.rounding,
        kept_by_nearest=estimate,
        tensors={action: counts[action] for action in _ACTIONS if counts[action]},
        files=sorted([*plan.files, *plan.sharding.headers, *plan.sharding.index]),
        bytes_needed=job.space_needed(),
        notes=notes,
        plan={name: actions[name] for name in sorted(actions, key=_by_layer)} if dry_run else None,
    )


def _finished(
    planned: MergeResult, job: exporter.Job, written: exporter.Written, folder: Path
) -> MergeResult:
    total = written.total
    each = [
        TensorResult(name, found.kept, found.error)
        for name, found in written.retention.items()
        if found.kept is not None and found.error is not None
    ]
    notes = [*planned.notes, *_advice(job, total)]
    return replace(
        planned,
        notes=notes,
        kept=total.kept,
        error=total.error,
        worst=sorted(each, key=lambda tensor: (-tensor.error, tensor.name))[:_WORST_SHOWN],
        fingerprint=written.receipt.fingerprint,
        base_fingerprint=written.receipt.base.fingerprint,
        undo_bytes=written.receipt.records_size(folder) if job.keeps_undo else None,
        corrections_bytes=written.corrections_bytes if job.keeps_undo else None,
    )


def _advice(job: exporter.Job, total: Retention) -> Iterator[str]:
    if (
        total.kept is not None
        and abs(total.kept - 1) > 1 - choice.ENOUGH_KEPT
        and job.rounding == "nearest"
    ):
        yield f"{total.kept:.0%} of the update survived. --rounding unbiased keeps it whole."
    if (total.error or 0) <= 1:
        return
    if job.plan.packed:
        yield "The rounding noise is larger than the update. A float output has far less."
    elif job.plan.dtype != "F32":
        wider = "float16 or float32" if job.plan.dtype == "BF16" else "float32"
        yield f"The rounding error is larger than the update. Consider --dtype {wider}."
