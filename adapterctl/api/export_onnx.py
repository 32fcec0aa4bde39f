"""The ``export onnx`` verb, and what `inspect` and `verify` say of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from adapterctl.adapters import folders as adapter_folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.api import inputs, references, screening, sources
from adapterctl.api.exporting import exporting
from adapterctl.api.inquiry import Findings, Inquiry
from adapterctl.api.screening import Form
from adapterctl.checkpoints import files
from adapterctl.checkpoints.bitsandbytes import Kind
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.errors import InputError, RefusedError, UsageError, io_errors
from adapterctl.exporters.onnx import folders, obstacles, rehearsals
from adapterctl.exporters.onnx.weights.quantising import BITS
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.outputs.receipts import RECEIPT, audit, parse_record, read_merge_receipt
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded

if TYPE_CHECKING:
    from adapterctl.exporters.onnx.checks.checking import Parity

_DTYPES = {"float32": "F32", "fp32": "F32", "float16": "F16", "fp16": "F16"}


@dataclass(frozen=True, slots=True)
class OnnxAdapter:
    name: str
    digest: str
    files: list[str]  # Empty unless the graph is swappable.
    strength: float | None = None  # The share of its effect that ONNX Runtime shows.
    distance: float | None = None  # From the attached adapter, relative to that effect.


@dataclass(frozen=True, slots=True)
class OnnxExport:
    output: str
    graphs: list[str]
    files: list[str]
    exporter: str
    cached: bool  # Whether the graph came from the cache, with no tracing.
    dtype: str
    quantized: str | None
    trained_on: str | None
    swappable: bool
    adapters: list[OnnxAdapter]
    kept: float | None  # Of the update, in the weights, as for a merge.
    error: float | None
    verified: bool
    difference: float | None  # The largest between an output and PyTorch's.
    notes: list[str]


@dataclass(frozen=True, slots=True)
class _Recorded:
    """What `check` needs of a receipt."""

    dtype: Literal["float32", "float16"]
    quantize: Literal["int8", "int4"] | None
    swappable: bool
    names: list[str] = field(default_factory=list)


def export_onnx(
    adapters: Location | Sequence[Location] | None,
    output: Location,
    *,
    base: Location | None = None,
    swappable: bool = False,
    dtype: str = "float32",
    quantize: Literal["int8", "int4"] | None = None,
    verify: bool = True,
    trained_on: Kind | Literal["none"] | None = None,
    block_size: int | None = None,
    double_quant: bool | None = None,
    force: bool = False,
    initial_adapter: Location | None = None,
    allow_base_mismatch: bool = False,
    ignore_fields: Collection[str] = (),
    threads: int | None = None,
    progress: Progress | None = None,
    on_step: Callable[[str], None] | None = None,
) -> OnnxExport:
    """Write an adapter merged into its base as ONNX, or one graph that adapters swap into.

    The arguments are those of ``adapterctl export onnx``. Raises `AdapterctlError`, having written
    nothing, when the result would be wrong.
    """
    given, folder = inputs.as_list(adapters), expanded(output)
    flags = Quantisation(None, False, trained_on, None, block_size, double_quant)
    form = Form(
        _check_options(given, swappable, dtype, quantize), BITS.get(quantize or ""), swappable
    )
    announce = on_step or (lambda _: None)
    obstacles.require_libraries()
    with io_errors(), Workers(threads, progress) as workers:
        foresee = partial(screening.foresee, base, flags, form, announce)
        ingredients: list[Ingredient] = []
        if (model := _whole_model(given, base)) is None:
            ingredients, checkpoint = inputs.open_inputs(
                given,
                None,
                initial_adapter,
                base,
                ignore_fields,
                workers,
                allow_base_mismatch,
                foresee,
            )
        else:
            screening.foresee(model, flags, form, announce, [])
            checkpoint = _intact(open_checkpoint(model), workers)
        job = _plan(checkpoint, ingredients, flags, form, workers)
        measure = _prepare_check(job, threads) if verify else None
        paths = [p for i in ingredients for a in (i.adapter, i.initial) if a for p in a.paths]
        with exporting(
            "export onnx",
            folder,
            checkpoint,
            job.trained_on,
            paths,
            job.least_space,
            force,
            workers,
        ) as draft:
            for ingredient in ingredients:
                draft.include(ingredient)
            written = folders.write(
                job, str(draft.base_record.fingerprint), draft.stage, workers, announce
            )
            found = []
            if measure:
                announce("Verifying it against PyTorch.")
                found = measure(draft.stage.folder)
            if problems := _problems(job, found):
                raise RefusedError(f"Did not write {folder}: it failed verification.", problems)
            result = _result(folder, job, written, found)
            draft.settings |= {"dtype": result.dtype, "quantize": quantize, "verify": verify}
            draft.settings |= {"swappable": swappable, "exporter": result.exporter}
            draft.results |= {"names": job.names} if swappable else {}
            figures = {"kept": result.kept, "error": result.error}
            draft.results |= {name: value and round(value, 4) for name, value in figures.items()}
    return replace(result, files=list(draft.receipt.files), notes=[*result.notes, *draft.notes])


def _check_options(given: list[Location], swappable: bool, dtype: str, quantize: str | None) -> str:
    if len(given) > 1 and not swappable:
        raise UsageError(
            "A merged graph takes one adapter.",
            hint="Pass --swappable to switch between them, or export what `merge` makes of them.",
        )
    if quantize not in (None, *BITS):
        raise UsageError(f"--quantize must be {' or '.join(BITS)}, not {quantize!r}.")
    if found := _DTYPES.get(str(dtype).lower().removeprefix("torch.")):
        return found
    raise UsageError(f"The dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")


def _whole_model(given: list[Location], base: Location | None) -> Location | None:
    """The model to export as it is, if no adapter was given."""

    def is_model(location: Location) -> bool:
        path = expanded(location)
        has_weights = any((path / name).is_file() for name in files.ENTRY_POINTS)
        is_adapter = (path / adapter_folders.CONFIG).exists()
        return has_weights and not is_adapter and not sources.in_registry(location)

    models = [*filter(is_model, given)]
    if given and not models:
        return None
    if len(named := [*given, *filter(None, [base])]) != 1:
        raise UsageError(
            f"{models[0]} is a whole model, so it is exported alone, with no --base."
            if models
            else "Give an adapter, a merged folder, or a model as --base."
        )
    return named[0]


def _intact(model: Checkpoint, workers: Workers) -> Checkpoint:
    if receipt := read_merge_receipt(model.folder):
        found = audit(model.folder, receipt, workers, cached=True)
        changed = [name for name in found.changed if name in receipt.shards]
        replace(found, missing=[], changed=changed).require_intact(model.folder, "Merge it again.")
    return model


def _plan(
    checkpoint: Checkpoint,
    ingredients: list[Ingredient],
    flags: Quantisation,
    form: Form,
    workers: Workers,
) -> folders.Job:
    adapters = [ingredient.adapter for ingredient in ingredients]
    trained = screening.trained_base(checkpoint, adapters, flags)
    folders.refuse(trained, adapters, screening.of_form(trained, adapters, flags, form))
    return folders.plan(trained, ingredients, form.dtype, form.bits, form.swappable, workers)


def _prepare_check(job: folders.Job, threads: int | None) -> Callable[[Path], list["Parity"]]:
    """Refuses at once, and not after the export, if the model would not fit in memory."""
    from adapterctl.exporters.onnx.checks import checking, expecting
    from adapterctl.runtime import loading

    each = [references.reference_for(p.trained, list(p.ingredients), False) for p in job.plans]
    loading.require_memory(each[0], expecting.WAY_OUT)
    return lambda folder: checking.check(folder, job, each, threads or 0)


def _problems(job: folders.Job, found: list["Parity"]) -> list[str]:
    labels = [f"{name}: " for name in (*job.names, "With no adapter")] if job.swappable else [""]
    pairs = zip(labels, found, strict=False)
    return [label + problem for label, parity in pairs for problem in parity.problems]


def _result(
    folder: Path, job: folders.Job, written: folders.Written, found: list["Parity"]
) -> OnnxExport:
    ingredients = [ingredient for plan in job.plans for ingredient in plan.ingredients]
    each = zip(job.names, ingredients, written.adapter_files, strict=True)
    adapters = [OnnxAdapter(name, i.adapter.digest, own) for name, i, own in each]
    for index, parity in enumerate(found[: len(adapters)]):
        adapters[index] = replace(
            adapters[index], strength=parity.strength, distance=parity.distance
        )
    notes = [note for plan in job.plans if ingredients for note in (*plan.repairs, *plan.notes)]
    if job.bits and any((adapter.distance or 0) > 1 for adapter in adapters):
        notes.append("Quantising moved the outputs further than the adapter does. Evaluate it.")
    return OnnxExport(
        output=str(folder),
        graphs=list(written.template.graphs),
        files=[],
        exporter=written.template.exporter,
        cached=written.cached,
        dtype=FLOAT_NAMES[job.dtype],
        quantized=f"int{job.bits}" if job.bits else None,
        trained_on=str(job.trained_on) if job.trained_on else None,
        swappable=job.swappable,
        adapters=adapters,
        kept=written.retention.kept,
        error=written.retention.error,
        verified=bool(found),
        difference=max((parity.difference for parity in found), default=None),
        notes=list(dict.fromkeys([*notes, *job.stored.notes, *written.notes])),
    )


def obstacles_to(adapter: Adapter, base: TrainedBase | None) -> list[str]:
    if base is None:
        return list(adapter.obstacles)
    found = obstacles.of_export(base, [adapter]) or rehearsals.known_obstacles(base)
    return [*adapter.obstacles, *found]


def check(inquiry: Inquiry) -> Findings:
    obstacles.require_libraries()
    receipt, where = inquiry.receipt, str(inquiry.folder / RECEIPT)
    recorded = parse_record(receipt.settings | receipt.results, _Recorded, where)
    (base, flags), ingredients = inquiry.base, list(inquiry.ingredients())
    if recorded.swappable and len(recorded.names) != len(ingredients):
        raise InputError(f"{where} is damaged.", ["names: There should be one for each adapter."])
    form = Form(_DTYPES[recorded.dtype], BITS.get(recorded.quantize or ""), recorded.swappable)
    job = _plan(base, ingredients, flags, form, inquiry.workers)
    job = replace(job, names=recorded.names) if recorded.swappable else job
    found = _prepare_check(job, None)(inquiry.folder)
    worst = max(found, key=lambda parity: parity.distance or 0)
    return Findings(worst.strength, worst.distance, problems=_problems(job, found))
