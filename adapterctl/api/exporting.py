"""What every export shares: it is staged, gets a receipt, and goes on record in the registry."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapterctl.api import inputs, places, sources
from adapterctl.checkpoints import files
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.documents import Json, digest_of_file
from adapterctl.merging.contributions import Ingredient
from adapterctl.outputs.loose import staged_file
from adapterctl.outputs.receipts import AdapterRecord, BaseRecord, ExportCommand, Receipt
from adapterctl.outputs.staging import Stage, staged
from adapterctl.parallel import Workers


@dataclass(slots=True)
class Draft:
    """An export in the making. It keeps no adapter's tensors, so there may be any number."""

    stage: Stage
    base: Checkpoint
    base_record: BaseRecord
    trained_on: Scheme | None
    inherited: list[AdapterRecord]
    settings: Json = field(default_factory=dict)  # These two go in the receipt: no paths.
    results: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    adapters: list[AdapterRecord] = field(default_factory=list)
    places: dict[str, Path] = field(default_factory=dict)  # By digest.
    receipt: Receipt = field(init=False)  # Once it is published.

    def include(self, ingredient: Ingredient) -> None:
        inputs.refuse_repeat(self.base, self.inherited, ingredient.adapter)
        self.adapters.append(ingredient.record)
        if ingredient.mismatch:
            self.settings["allow_base_mismatch"] = True
            self.notes.append(ingredient.mismatch)
        for adapter in (ingredient.adapter, ingredient.initial):
            if adapter and not adapter.version:
                self.places[adapter.digest] = adapter.paths[-1]


@contextmanager
def exporting(
    command: ExportCommand,
    output: Path,
    base: Checkpoint,
    trained_on: Scheme | None,
    read_from: Iterable[Path],
    needed: int,
    force: bool,
    workers: Workers,
    *,
    as_file: bool = False,
) -> Iterator[Draft]:
    """Publish what the block writes to the draft's stage, unless it raises."""
    staging = staged_file if as_file else staged
    with staging(output, [*base.paths, *read_from], needed, force) as stage, workers.stopping():
        fingerprint = fingerprint_of(base, workers)
        record = BaseRecord.of(fingerprint, base.repository)
        yield (draft := Draft(stage, base, record, trained_on, inputs.held_by(base)))
        draft.receipt = receipt = Receipt.of_files(
            command,
            record,
            _digests(stage, workers),
            adapters=draft.adapters,
            inherited=draft.inherited,
            settings=draft.settings,
            trained_on=trained_on,
            results=draft.results,
        )
        stage.seal(receipt)
    places.remember(fingerprint, base.folder)
    places.remember_all(receipt.fingerprint, draft.places)
    versions = [record.version for record in receipt.adapters]
    # Each version gets a copy, and whole ones would grow with the square of their number.
    brief = receipt if len(versions) == 1 else replace(receipt, adapters=[], files={})
    draft.notes += sources.record_export(versions, output, brief)


def _digests(stage: Stage, workers: Workers) -> dict[str, str]:
    """Of every staged file, with those that a library wrote there itself."""
    stage.disk.finish()
    unknown = [name for name in files.listing(stage.folder) if name not in stage.digests]
    found = workers.map(lambda name: digest_of_file(stage.folder / name), unknown)
    return stage.digests | dict(zip(unknown, found, strict=True))
