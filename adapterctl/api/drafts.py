"""Check an adapter's folder, and gather what the registry or the Hub is to be told of it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from adapterctl import hub
from adapterctl.adapters import folders, provenance, summary
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import bind
from adapterctl.adapters.provenance import Training
from adapterctl.adapters.reading import read_files
from adapterctl.api import kinship, pinning
from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, Stamp
from adapterctl.errors import InputError, RefusedError
from adapterctl.merging.bases import as_trained
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.parallel import Workers
from adapterctl.registry.bases import Pin
from adapterctl.registry.versions import Draft


@dataclass(frozen=True, slots=True)
class Claims:
    """What the user says of an adapter. It overrides what the adapter says of itself."""

    base: Location | None = None
    trained_on: bnb.Kind | Literal["none"] | None = None
    block_size: int | None = None
    double_quant: bool | None = None
    allow_base_mismatch: bool = False


@dataclass(frozen=True, slots=True)
class Checked:
    adapter: Adapter
    found: folders.Found
    stamps: dict[Path, Stamp]

    def require_unchanged(self) -> None:
        if changed := [path for path, stamp in self.stamps.items() if Stamp.of(path) != stamp]:
            raise InputError(f"{changed[0]} changed while it was being read. Is it still training?")


def check(label: str, found: folders.Found, workers: Workers) -> Checked:
    stamps = {path: Stamp.of(path) for path in found.files.values()}
    adapter = read_files(label, found, workers)
    if adapter.problems:
        raise InputError(f"{label} is a broken save.", adapter.problems)
    return Checked(adapter, found, stamps)


def draft(
    adapter: Adapter, claims: Claims, recorded: Pin | None, known: pinning.Known, workers: Workers
) -> Draft:
    """``recorded`` is its base as a manifest or another version has it."""
    if recorded and claims.base is None:
        pin, checkpoint = recorded, None
    else:
        pin, checkpoint = _pin(adapter, claims.base, known, workers)
    if not claims.allow_base_mismatch:
        _require_fit(adapter, checkpoint)
        _require_same_settings(adapter, pin)
        if recorded and recorded is not pin:
            pin = _in_place_of(pinning.from_folder(recorded, pin, workers), pin, adapter.label)
    training, outline = _training(adapter, claims, pin, checkpoint), summary.outline(adapter)
    return Draft(
        digest=adapter.digest,
        pin=pin,
        training=training.as_json() if training else {},
        method=adapter.method,
        task=adapter.role.task,
        rank=max(outline.ranks, default=None),
        alpha=max(outline.alphas, default=None),
        targets=outline.targets,
        parameters=outline.parameters,
    )


def _in_place_of(recorded: Pin, given: Pin, label: str) -> Pin:
    if recorded.base.fingerprint and not given.base.fingerprint:
        # Its weights are not here yet. At their first use, they must be the recorded ones.
        base = replace(given.base, fingerprint=recorded.base.fingerprint)
        given = Pin.of_content(base, given.config, given.hashes, recorded.tensors, given.tokenizer)
    if not recorded.is_same_as(given):
        raise RefusedError(
            f"{label} was trained on {recorded.base}, and {given.base} differs.",
            [f"Its {conflict}." for conflict in recorded.conflicts(given.config)],
            "To record this base all the same, pass --allow-base-mismatch.",
        )
    return given


def _recorded_base(adapter: Adapter) -> str | None:
    name = adapter.base
    if name and not Path(name).exists() and (origin := hub.snapshot_of(Path(name))):
        return f"{hub.SCHEME}{origin}"  # It lay in the Hub's cache on the trainer's machine.
    if name and adapter.label.startswith(hub.SCHEME):  # A stranger does not choose a folder here.
        return hub.SCHEME + name if hub.parse(name) else None
    return name


def _pin(
    adapter: Adapter, given: Location | None, known: pinning.Known, workers: Workers
) -> tuple[Pin, Checkpoint | None]:
    location = given or _recorded_base(adapter)
    if not location:
        raise InputError(
            f"{adapter.label} records no base that can be found.", hint="Give one with --base."
        )
    try:
        return pinning.pin_base(location, known, workers)
    except InputError as error:
        whose = "given with --base" if given else f"that {adapter.label} records"
        raise InputError(
            f"Can't find {os.fspath(location)}, the base {whose}.",
            error.lines,
            "Give its folder or Hub id with --base.",
        ) from error


def _require_fit(adapter: Adapter, base: Checkpoint | None) -> None:
    """Only names and shapes can show a wrong base here, and only where its weights are at hand."""
    if base is None or not adapter.entries or bnb.foreign_method(base.config):
        return
    layout = as_trained(base, [replace(adapter, training=None)], Quantisation(), False).layout
    binding = bind(adapter, layout)
    misfits = [problem for problem in binding.problems if problem not in binding.obstacles]
    if misfits and layout.architecture:
        raise RefusedError(
            f"{adapter.label} does not fit {base.label}.",
            misfits,
            "Give its own base with --base. If it is for a class of your own, pass "
            "--allow-base-mismatch.",
        )


def _require_same_settings(adapter: Adapter, pin: Pin) -> None:
    """Some trainers save the config that they ran, with its overrides, beside the adapter."""
    if "model_type" in adapter.model_config and (found := pin.conflicts(adapter.model_config)):
        raise RefusedError(
            f"{adapter.label} was saved with a config.json that differs from {pin.base}'s.",
            [f"Its {conflict}." for conflict in found],
            "Give a copy of the base that has those settings with --base, or pass "
            "--allow-base-mismatch.",
        )


def _training(
    adapter: Adapter, claims: Claims, pin: Pin, base: Checkpoint | None
) -> Training | None:
    flags = Quantisation(
        None, False, claims.trained_on, None, claims.block_size, claims.double_quant
    )
    packed = bnb.packed_weights(base) if base else {}
    declared = pin.config.get(bnb.CONFIG_KEY)
    own = provenance.from_settings(declared, "the base") if isinstance(declared, dict) else None
    if stored := next((matrix.scheme for matrix in packed.values()), own and own.scheme):
        if flags.trained_on == "none" or flags.applied_to(stored, flags.trained_on) != stored:
            raise InputError(
                f"{pin.base} is stored in {stored}, so those are the only weights that it has.",
                hint="Give its 16-bit original as --base.",
            )
        return Training(stored, "the base")
    return kinship.training([adapter], flags)
