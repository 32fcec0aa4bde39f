"""Find a version's base wherever it now is, and refuse any other."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adapterctl import hub
from adapterctl.api import pinning, places
from adapterctl.checkpoints.checkpoint import Checkpoint, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.outputs.receipts import read_merge_receipt
from adapterctl.parallel import Workers
from adapterctl.registry import bases, tokenizers, versions
from adapterctl.registry.bases import Pin
from adapterctl.registry.database import Database
from adapterctl.registry.references import Reference
from adapterctl.registry.values import Base


def find_base(version: Reference, workers: Workers) -> Checkpoint:
    """Where it was registered; or, if it has gone from there, any known copy of its weights."""
    with Database().reading() as connection:
        base = bases.pin_of(connection, versions.resolve(connection, version)).base
        copies = bases.copies(connection, base.fingerprint) if base.fingerprint else []
    if place := places.last(base.fingerprint or ""):
        copies.append(Base(path=str(place)))
    copies.sort(key=lambda copy: copy.path is None)  # Downloads last.
    first: Checkpoint | None = None
    failures: list[str] = []
    for copy in dict.fromkeys((base, *copies)):
        try:
            found = _open(copy)
        except InputError as error:
            failures += error.lines if copy is base else []
            continue
        if base.fingerprint in (None, fingerprint_of(found, workers)):
            return found
        first = found if copy is base else first
    if first:  # `check` will say how it has changed.
        return first
    raise InputError(
        f"Can't find the base of {version}, which is {base}.",
        failures,
        "Give a copy of it with --base.",
    )


def _open(base: Base) -> Checkpoint:
    repository = hub.Repository(base.repository, base.revision) if base.repository else None
    if base.path and (repository is None or Path(base.path).is_dir()):
        return replace(open_checkpoint(Path(base.path)), repository=repository)
    if repository is None:
        raise InputError("It was a folder on another machine.")
    return open_checkpoint(f"{hub.SCHEME}{repository}")


def check(version: Reference, base: Checkpoint, allowed: bool, workers: Workers) -> str | None:
    with Database().reading() as connection:
        row = versions.resolve(connection, version)
        pin = bases.pin_of(connection, row)
        own = [file.name for file in versions.files_of(connection, row)]
    try:
        pin = _fingerprinted(pin, base, workers)
    except InputError as error:
        if allowed:
            return f"{base.label} could not be compared with the base of {version}."
        raise InputError(
            f"{base.label} has other files than {pin.base}, the base of {version}, so their "
            "tensors must be compared.",
            error.lines,
            "Pass --allow-base-mismatch to go on without that.",
        ) from error
    fingerprint, tensors = pinning.measure(base, workers)
    if fingerprint != pin.base.fingerprint:
        what, problems = "different weights", _differences(pin.tensors, tensors)
    elif problems := [f"Its {conflict}." for conflict in pin.conflicts(base.config)]:
        what = "a different config"
    elif parts := pin.tokenizer_conflicts(
        tokenizers.inherited(tokenizers.of_checkpoint(base), own)
    ):
        what, problems = "a different tokenizer", [f"Its {part} differs." for part in parts]
    else:
        places.remember(fingerprint, base.folder)
        return None
    summary = f"{version} was trained on {what} than {base.label}."
    if allowed:
        return " ".join([summary, *problems])
    hint = f"Its base is {pin.base}. To use this one all the same, pass --allow-base-mismatch."
    raise RefusedError(summary, problems + _merged_in(base), hint)


def _fingerprinted(pin: Pin, given: Checkpoint, workers: Workers) -> Pin:
    """A Hub base gets its fingerprint from the first copy that has the pinned hashes."""
    if pin.base.fingerprint:
        return pin
    found = pinning.confirmed(pin, given, workers)
    pin = found or pinning.with_fingerprint(pin, _open(pin.base), workers)
    with suppress(InputError), Database().writing() as connection:  # A reader can go on without.
        bases.save(connection, pin)
    return pin


def fill_fingerprints(digest: str, given: Checkpoint, workers: Workers) -> None:
    """Of the Hub bases of an adapter's versions, where ``given`` is a copy of one."""
    with Database().reading() as connection:
        found = versions.with_digest(connection, digest)
        pins = [bases.pin_of(connection, row) for row in found if row.fingerprint is None]
    for pin in pins:
        if measured := pinning.confirmed(pin, given, workers):
            with Database().writing() as connection:
                bases.save(connection, measured)


def _differences(wanted: dict[str, str], found: dict[str, str]) -> list[str]:
    kinds = {
        "differ": [name for name in wanted if found.get(name, wanted[name]) != wanted[name]],
        "are missing": [name for name in wanted if name not in found],
    }
    lines = [
        f"{len(n):,} of {len(wanted):,} tensors {kind}: {some(n)}."
        for kind, n in kinds.items()
        if n
    ]
    if extra := [name for name in found if name not in wanted]:
        lines.append(f"It has {len(extra):,} more: {some(extra)}.")
    return lines


def _merged_in(base: Checkpoint) -> list[str]:
    receipt = read_merge_receipt(base.folder)
    if receipt is None:
        return []
    held = some(a.version or f"adapter {a.digest[:12]}" for a in receipt.adapters)
    undo = f" Run `adapterctl unmerge {base.label} -o base` first." if receipt.restores else ""
    return [f"{base.label} already has {held} merged in.{undo}"]
