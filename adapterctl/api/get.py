"""The ``get`` verb."""

from dataclasses import dataclass
from pathlib import Path

from adapterctl.adapters import folders, provenance
from adapterctl.adapters.base_names import with_base
from adapterctl.api import stored
from adapterctl.documents import read_object, render
from adapterctl.outputs.receipts import BaseRecord, Receipt
from adapterctl.outputs.staging import Content, staged
from adapterctl.parallel import Workers
from adapterctl.registry.references import Reference


@dataclass(frozen=True, slots=True)
class Copy:
    name: str
    version: int
    digest: str
    output: str
    files: list[str]


def get(reference: Reference, output: Path, force: bool, workers: Workers) -> Copy:
    version = stored.fetch(reference, workers)
    draft, paths, base = version.draft, version.found.files, version.draft.pin.base
    files: dict[str, Content] = dict(paths)
    config = read_object(paths[folders.CONFIG])
    if base.name and (pinned := with_base(config, base.name, base.revision)) != config:
        files[folders.CONFIG] = render(pinned)
    if draft.training:  # PEFT's config has no place for it.
        files[provenance.OWN_FILE] = render({"digest": draft.digest} | draft.training)
    needed = sum(path.stat().st_size for path in paths.values())
    with staged(output, list(paths.values()), needed, force) as stage:
        for name, content in files.items():
            stage.put(name, content)  # A copy: an edit through a link would change the store.
        record = BaseRecord(base.fingerprint, base.repository, base.revision)
        settings = {"version": str(version.reference), "digest": draft.digest}
        stage.seal(Receipt.of_files("get", record, stage.digests, settings=settings))
    name, number = version.reference.name, version.reference.number
    assert number is not None
    return Copy(name, number, draft.digest, str(output), sorted(files))
