"""Write a new adapter's folder, say how well it holds its update, and register it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from adapterctl import privacy
from adapterctl.adapters import provenance, summary
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.checks import IDLE
from adapterctl.adapters.provenance import Training
from adapterctl.adapters.reading import assemble
from adapterctl.adapters.updates import Entry, LowRank, OnParameter, Replacement, Scaling
from adapterctl.algebra.fits import Fit, Outcome
from adapterctl.api import places
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Checkpoint, Location
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.documents import Json, render
from adapterctl.errors import InputError, io_errors
from adapterctl.exporters import peft
from adapterctl.outputs.receipts import BaseRecord, DerivingCommand, Receipt
from adapterctl.outputs.staging import check_destination, staged
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded
from adapterctl.registry.references import check_name


@dataclass(frozen=True, slots=True)
class ModuleFit:
    name: str
    rank: int
    norm: float  # Of the update that its factors stand for.
    energy: float  # The share of that update's squared norm that they hold.
    error: float  # Their distance from it, over its norm.


@dataclass(frozen=True, slots=True)
class Derived:
    output: str
    digest: str
    parents: list[str]
    base: str | None
    trained_on: str | None
    rank: int | None  # The largest.
    parameters: int
    energy: float  # These two are over all the modules.
    error: float
    noise: float | None  # For `extract`: about this share of the energy is rounding.
    modules: list[ModuleFit]
    saved: list[str]  # The tensors that it holds whole.
    files: list[str]
    registered: str | None  # As NAME:NUMBER.
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Request:
    command: DerivingCommand
    output: Path
    force: bool
    register: str | None
    workers: Workers

    def check(self, paths: list[Path]) -> None:
        """Before the work, rather than after it."""
        check_destination(self.output, paths, 0, self.force)


@dataclass(slots=True)
class Product:
    clean: peft.Clean
    outcome: Outcome
    settings: Json  # For the receipt: no paths.
    read_from: list[Path]
    base: Checkpoint | None
    texts: dict[str, bytes]  # Its tokenizer and templates.
    model_config: Json  # For a classifier's labels.
    training: Training | None = None
    parents: dict[Adapter, Location] = field(default_factory=dict)
    allow_base_mismatch: bool = False


@contextmanager
def deriving(
    command: DerivingCommand,
    output: Location,
    force: bool,
    register: str | None,
    threads: int | None,
    progress: Progress | None = None,
) -> Iterator[Request]:
    name = None if register is None else check_name(register)
    # Each worker takes a matrix of its own. BLAS's threads would only compete with them.
    with io_errors(), threadpool_limits(1, "blas"), Workers(threads, progress) as workers:
        yield Request(command, expanded(output), force, name, workers)


def as_lora(
    outcome: Outcome, layout: Layout, config: Json, base: Json, bare: Collection[str] = ()
) -> peft.Clean:
    """``config`` has the task and the saved modules. ``bare`` names parameters of no layer."""
    updates = {place: fit.update for place, fit in outcome.fits.items()} or _idle(outcome, layout)
    bound = []
    for place, update in updates.items():
        wrapped = OnParameter(update.down, update.up, place.module, 0, Scaling(1, 1))
        entry = Entry(place.parameter, wrapped if place.parameter in bare else update)
        bound.append(Bound(entry, place, update))
    bound += [Bound(Entry(name, update), Place(name), update) for name, update in outcome.others]
    adapter = Adapter("the result", "", "", "LORA", config, {}, [])
    return peft.clean(Binding(adapter, layout, bound), base, padded=False)


def _idle(outcome: Outcome, layout: Layout) -> dict[Place, LowRank]:
    """PEFT loads no LoRA without a target, so one that only saves tensors gets an update of 0."""
    saved = {name for name, _ in outcome.others}
    for name, parameter in layout.parameters.items():
        if parameter.quantised and name not in saved:  # Which only a plain layer is.
            outputs, inputs = parameter.matrix_shape
            return {
                Place(name): LowRank(np.zeros((1, inputs), "f4"), np.zeros((outputs, 1), "f4"), 1)
            }
    raise InputError("There is no update of a matrix here, only tensors that are saved whole.")


def publish(request: Request, product: Product) -> Derived:
    clean, workers = product.clean, request.workers
    texts = {name: privacy.settings_file(name, data) for name, data in product.texts.items()}
    adapter = assemble(str(request.output), clean.config, clean.tensors, texts, workers)
    if faults := [problem for problem in adapter.problems if problem != IDLE]:
        raise InputError("The result would be a broken adapter.", faults)
    if request.register and not adapter.base:
        raise InputError("A version needs a base, and none is on record.", hint="Give --base.")
    beside = {}
    if product.model_config:
        beside[files.CONFIG] = privacy.settings_file(files.CONFIG, render(product.model_config))
    if product.training:  # PEFT's config has no place for it.
        record = {"digest": adapter.digest} | product.training.as_json()
        beside[provenance.OWN_FILE] = render(record)
    result = _described(request, product, adapter)
    needed = sum(tensor.nbytes for tensor in clean.tensors.values())
    with staged(request.output, product.read_from, needed, request.force) as stage:
        for name, content in (texts | beside | clean.files()).items():
            stage.put(name, content)
        stage.seal(_receipt(request, product, result, stage.digests))
    result.files.extend(sorted(stage.digests))
    return _registered(request, product, result) if request.register else result


def _described(request: Request, product: Product, adapter: Adapter) -> Derived:
    outcome, outline, training = product.outcome, summary.outline(adapter), product.training
    modules: dict[str, list[Fit]] = defaultdict(list)
    for place, fit in outcome.fits.items():
        modules[place.parameter.removesuffix(".weight")].append(fit)
    total = _fit_of("", list(outcome.fits.values()))
    return Derived(
        output=str(request.output),
        digest=adapter.digest,
        parents=[parent.label for parent in product.parents],
        base=adapter.base,
        trained_on=str(training.scheme or "none") if training else None,
        rank=max(outline.ranks, default=None),
        parameters=outline.parameters,
        energy=total.energy,
        error=total.error,
        noise=outcome.noise if request.command == "extract" else None,
        modules=[_fit_of(name, fits) for name, fits in modules.items()],
        saved=[e.target for e in adapter.entries if isinstance(e.update, Replacement)],
        files=[],
        registered=None,
        notes=[*outcome.notes, *["The updates cancel out."] * (IDLE in adapter.problems)],
    )


def _fit_of(name: str, fits: list[Fit]) -> ModuleFit:
    energy = sum(fit.energy for fit in fits)
    lost = min(sum(fit.lost for fit in fits) / (energy or 1), 1)
    rank = max([1, *(fit.update.rank for fit in fits)])
    return ModuleFit(name, rank, math.sqrt(energy), 1 - lost, math.sqrt(lost))


def _receipt(request: Request, product: Product, result: Derived, digests: Json) -> Receipt:
    record = BaseRecord(None)
    if base := product.base:
        found = fingerprint_of(base, request.workers)
        record = BaseRecord.of(found, base.repository)
        base.check_unchanged()
        places.remember(found, base.folder)
    parents = [{"digest": parent.digest, "version": parent.version} for parent in product.parents]
    return Receipt.of_files(
        request.command,
        record,
        digests,
        settings={"parents": parents} | product.settings,
        trained_on=product.training.scheme if product.training else None,
        results={name: getattr(result, name) for name in ("digest", "energy", "error", "noise")},
    )


def _registered(request: Request, product: Product, result: Derived) -> Derived:
    from adapterctl.api.registering import register

    added = register(
        request.output,
        str(request.register),
        parents=list(dict.fromkeys(a.version or given for a, given in product.parents.items())),
        allow_base_mismatch=product.allow_base_mismatch,
    )
    known = [] if added.is_new else [f"{added.reference} is this adapter already."]
    return replace(result, registered=added.reference, notes=[*result.notes, *known])
