"""Find the adapters for a bundle, without reading any of them."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from adapterctl import hub
from adapterctl.adapters import folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import read_files
from adapterctl.api import sources
from adapterctl.checkpoints.checkpoint import Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, count
from adapterctl.parallel import Workers
from adapterctl.registry import addresses
from adapterctl.registry.references import Reference

if TYPE_CHECKING:
    from adapterctl.api.stored import Listed


@dataclass(frozen=True, slots=True)
class Candidate:
    label: str
    name: str  # Its name in the registry, or its folder's or repository's.
    source: "folders.Found | Listed"

    def fetch(
        self, workers: Workers, unchecked: Collection[str] = ()
    ) -> tuple[folders.Found, Callable[[Adapter], Adapter]]:
        """Its files, and a function that adds what the registry knows of it."""
        if isinstance(self.source, folders.Found):
            return self.source, lambda adapter: adapter
        from adapterctl.api import stored

        version = self.source.fetch(workers, unchecked)
        return version.found, lambda adapter: stored.as_version(adapter, version)

    def read(self, workers: Workers, ignored: Collection[str]) -> Adapter:
        found, as_version = self.fetch(workers)
        return as_version(read_files(self.label, found, workers, ignored))

    @property
    def pin(self) -> str | None:
        """The registry's key for its base."""
        return None if isinstance(self.source, folders.Found) else self.source.draft.pin.key

    @property
    def paths(self) -> list[Path]:
        folder = self.source.folder if isinstance(self.source, folders.Found) else None
        return [folder] if folder else []

    @property
    def nbytes(self) -> int:
        if isinstance(found := self.source, folders.Found):
            return found.files[found.weights].stat().st_size
        return sum(file.size for file in found.files if file.name in folders.WEIGHTS)


def matching(
    alias: str | None, tags: Mapping[str, str], on: Location | None, workers: Workers
) -> tuple[list[Reference], list[str]]:
    """The versions with this alias and these tags, ``on`` that base if it is given; and notes."""
    if not (alias or tags):
        return [], []
    if not addresses.in_use():
        raise InputError("--alias and --tag look in the registry, and there is none yet.")
    from adapterctl.api.registry import Registry

    chosen = everything = Registry().list(alias=alias, tags=tags)
    if on is not None:
        fingerprint = fingerprint_of(base := open_checkpoint(on), workers)
        # A base on the Hub has no fingerprint until its first use.
        chosen = [
            version
            for version in everything
            if version.base.fingerprint == fingerprint
            or hub.Repository(str(version.base.repository), version.base.revision)
            == base.repository
        ]
    others = count(len(everything) - len(chosen), "version")
    notes = [f"Left out {others} on other bases."] * (len(chosen) < len(everything))
    if not chosen:
        raise InputError("No version matches.", notes, "`adapterctl list` takes the same filters.")
    return [Reference(version.name, version.version) for version in chosen], notes


def candidates(locations: list[Location], versions: list[Reference]) -> list[Candidate]:
    """Raises one error for all that can't be found. A version that comes twice is taken once."""
    found, wanted, failures = [], [], []
    for location in locations:
        try:
            if reference := sources.in_registry(location):
                wanted.append(reference)
            else:
                found.append(_of_folder(os.fspath(location)))
        except InputError as error:
            failures.append(error)
    if failures:
        lines = [line for failure in failures for line in failure.lines]
        summary = f"Can't find {count(len(failures), 'adapter')}."
        raise failures[0] if len(failures) == 1 else InputError(summary, lines)
    if wanted := wanted + versions:
        from adapterctl.api import stored

        listed = {version.reference: version for version in stored.look_up(wanted)}
        found += [Candidate(str(ref), ref.name, version) for ref, version in listed.items()]
    return found


def _of_folder(label: str) -> Candidate:
    found = folders.locate(label)
    if label.startswith(hub.SCHEME):
        return Candidate(label, folders.parse_repository(label).name.rpartition("/")[2], found)
    return Candidate(label, Path(os.path.abspath(found.folder or label)).name, found)  # noqa: PTH100
