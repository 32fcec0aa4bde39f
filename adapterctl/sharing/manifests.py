"""The manifest: what a registry knows of an adapter that its files do not say."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from adapterctl import hub, privacy
from adapterctl.adapters.provenance import OWN_FILE
from adapterctl.checkpoints.files import stays_inside
from adapterctl.documents import read_object, render
from adapterctl.errors import InputError
from adapterctl.outputs.receipts import read_record
from adapterctl.registry.bases import Pin
from adapterctl.registry.values import Base, Parent, Result
from adapterctl.registry.versions import Draft

FORMAT = 1

_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]


@dataclass(frozen=True, slots=True)
class SharedBase:
    fingerprint: _Digest | None
    repository: str | None
    revision: _Digest | None
    config: dict[str, Any]
    hashes: dict[str, str]
    tensors: dict[str, str]
    tokenizer: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Manifest:
    format: int
    digest: _Digest
    version: str | None
    base: SharedBase
    parents: list[Parent] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    def pin(self) -> Pin:
        found = self.base
        base = Base(found.fingerprint, found.repository, found.revision)
        return Pin.of_content(base, found.config, found.hashes, found.tensors, found.tokenizer)


def write(draft: Draft, version: str | None, results: list[Result]) -> bytes:
    pin, base = draft.pin, draft.pin.base
    config = privacy.without_paths(pin.config)
    config = {name: value for name, value in config.items() if not privacy.remaining(value)}
    shared = SharedBase(
        base.fingerprint,
        base.repository,
        base.revision,
        config,
        pin.hashes,
        pin.tensors,
        pin.tokenizer,
    )
    manifest = Manifest(FORMAT, draft.digest, version, shared, draft.parents, results)
    return render(asdict(manifest) | draft.training)


def read(folder: Path) -> Manifest | None:
    """A training script's own file of this name gives no format, and is no manifest."""
    path = folder / OWN_FILE
    if not path.is_file() or "format" not in read_object(path):
        return None
    manifest = read_record(path, Manifest, FORMAT)
    base = manifest.base
    on_hub = base.revision and base.repository and hub.parse(base.repository)
    is_pinned = on_hub and base.hashes and all(map(stays_inside, base.hashes))
    if not (base.fingerprint or is_pinned) or (base.repository and not on_hub):
        raise InputError(f"{path} is damaged: it does not say which base the adapter is for.")
    return manifest
