"""List a fleet's adapters, each with a key that puts those on one base together.

No tensor is read. The key sets only the order: an adapter's own turn says what is wrong with it.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

from adapterctl.adapters import folders, provenance
from adapterctl.api import stored
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.documents import read_object
from adapterctl.errors import AdapterctlError
from adapterctl.registry import addresses, references
from adapterctl.registry.references import Reference
from adapterctl.registry.results import quantisation_of

Key = tuple[str, str]
"""A base's name, and its quantisation."""

_UNKNOWN = ("", "")


def by_base(given: Sequence[Location], chosen: Sequence[Reference]) -> dict[str, Key]:
    """In the order given. A version goes by its number, so that a promotion changes nothing."""
    entries = [*map(_named, given), *chosen]
    versions = _look_up([entry for entry in entries if isinstance(entry, Reference)])
    roster = {}
    for entry in entries:
        if not isinstance(entry, Reference):
            roster[entry] = _of_folder(entry)
        elif version := versions.get(entry):
            base, training = version.draft.pin.base, version.draft.training
            roster[str(version.reference)] = (str(base.name), quantisation_of(training))
        else:
            roster[str(entry)] = _UNKNOWN
    return roster


def _named(location: Location) -> Reference | str:
    if not isinstance(location, str):  # A `Path` is never a name, and its text must not become one.
        return os.path.join(os.curdir, location)  # noqa: PTH118
    if addresses.in_use() and not os.path.lexists(location):  # Then it can't be ambiguous.
        return references.match(location) or location
    return location


def _look_up(wanted: list[Reference]) -> dict[Reference, stored.Listed]:
    """In one transaction, unless some are missing. Halving then finds the others."""
    try:
        return dict(zip(wanted, stored.look_up(wanted), strict=True)) if wanted else {}
    except AdapterctlError:
        half = len(wanted) // 2
        return _look_up(wanted[:half]) | _look_up(wanted[half:]) if half else {}


def _of_folder(label: str) -> Key:
    with suppress(AdapterctlError, OSError):
        found = folders.locate(label)
        base = str(read_object(found.files[folders.CONFIG]).get("base_model_name_or_path"))
        assert found.folder is not None
        # Its digest would take its tensors, so its record of training is taken at its word.
        own = found.folder / provenance.OWN_FILE
        claimed = str(read_object(own).get("digest")) if own.is_file() else ""
        training = provenance.find(found.folder, claimed, {}, base)
        return base, quantisation_of(training.as_json() if training else {})
    return _UNKNOWN
