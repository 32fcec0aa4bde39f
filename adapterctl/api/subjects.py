"""Turn the arguments of `gate` and `eval` into the models that they score."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from adapterctl.adapters import checks
from adapterctl.api import inputs, references, sources
from adapterctl.api.choices import ModelChoices
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, UsageError
from adapterctl.evaluation.subjects import Subject
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.quantised import route
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.outputs.receipts import Receipt, audit, read_merge_receipt
from adapterctl.parallel import Workers
from adapterctl.paths import expanded
from adapterctl.registry import aliases, protections, versions
from adapterctl.registry.database import Database
from adapterctl.registry.references import Reference

_EASILY_SWAPPED = ("prod", "production")


@dataclass(frozen=True)
class SubjectFinder(ModelChoices):
    workers: Workers
    cleanup: ExitStack

    def open(self, reference: Location | None) -> Subject:
        """An adapter on its base, a folder that `merge` wrote, or with no reference the base."""
        if reference is None:
            if self.base is None:
                raise UsageError("Give an adapter, or a model with --base.")
            return self._bare(open_checkpoint(self.base), self.flags)
        folder = expanded(reference)
        if not sources.in_registry(reference) and (receipt := read_merge_receipt(folder)):
            return self._merged(folder, os.fspath(reference), receipt)
        return self._adapter(reference)

    def release(self, reference: Location) -> Subject | None:
        """The current release, or None before the first."""
        if (version := sources.in_registry(reference)) is None:
            return replace(self, initial_adapter=None).open(reference)
        if _is_vacant(version):
            return None
        # A version is run as the registry has it, whatever was said of the candidate.
        plain = SubjectFinder(self.workers, self.cleanup, ignore_fields=self.ignore_fields)
        return plain.open(reference)

    def _bare(self, model: Checkpoint, flags: Quantisation, *ingredients: Ingredient) -> Subject:
        scheme = route.choose(model, [i.adapter for i in ingredients], flags).trained_on
        # Reports get published, and a download's folder is of no use to their readers.
        name = model.repository.name if model.repository else model.label
        label = f"{name} in {scheme.kind}" if scheme else name
        return Subject(label, model, fingerprint_of(model, self.workers), scheme)

    def _adapter(self, reference: Location) -> Subject:
        adapter = sources.read(reference, self.workers, self.ignore_fields)
        # One that changes nothing is not bad input. It is for the gate to refuse.
        if faults := [problem for problem in adapter.problems if problem != checks.IDLE]:
            raise InputError(f"Can't use {adapter.label}.", faults)
        initial = None
        if self.initial_adapter is not None:
            initial = sources.read(self.initial_adapter, self.workers, self.ignore_fields)
        if self.base is None:
            base = inputs.recorded_base([adapter], self.workers)
        else:
            base = open_checkpoint(self.base)
        mismatch = sources.check_base(adapter, base, self.allow_base_mismatch, self.workers)
        ingredient = Ingredient(adapter, 1.0, initial, mismatch)
        return self._bare(base, self.flags, ingredient).with_adapter(ingredient)

    def _merged(self, folder: Path, label: str, receipt: Receipt) -> Subject:
        if self.flags != Quantisation() or self.initial_adapter is not None:
            raise UsageError(f"The receipt of {label} says how it was trained. Drop those options.")
        audit(folder, receipt, self.workers, cached=True).require_intact(
            folder, "Merge it again, so that it can be traced to its adapters."
        )
        base, flags = references.recorded_base(
            folder, receipt, self.base, self.workers, self.cleanup
        )
        return replace(
            self._bare(open_checkpoint(folder), Quantisation()),
            label=label,
            base=self._bare(replace(base, label=receipt.base.repository or "its base"), flags),
            sources=tuple(record.digest for record in receipt.adapters),
            plain_prompts=bool(receipt.settings.get("plain_prompts")),
        )


def _is_vacant(reference: Reference) -> bool:
    """Only a known name's protected alias can be, so that a typo never drops the comparison."""
    name, alias = reference.name, reference.alias
    if alias is None:
        return False
    with Database().reading() as session:
        known = versions.has_name(session, name) and protections.find(session, name, alias)
        meant = _EASILY_SWAPPED if alias in _EASILY_SWAPPED else (alias,)
        return bool(known) and not any(aliases.holder(session, name, one) for one in meant)
