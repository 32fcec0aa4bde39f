"""A bundle's layout, its served names, and the lock that lists them. See docs/formats.md."""

import re
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from adapterctl.adapters.adapter import Adapter
from adapterctl.checkpoints import files
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.documents import Json, render
from adapterctl.errors import InputError, UsageError, some
from adapterctl.exporters import peft
from adapterctl.outputs.receipts import BaseRecord, Receipt, read_record

LOCK, PROBES = "bundle.lock", "probes.json"
ADAPTERS, BASE, TEMPLATES = "adapters", "base", "templates"
FORMAT = 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")


@dataclass(frozen=True, slots=True)
class Served:
    name: str  # Carries the version or the digest, and is its folder's name too.
    stable_name: str | None
    version: str | None
    digest: str
    rank: int
    chat_template: str | None  # The bundle's file of it, where it is not the base's.

    @property
    def names(self) -> list[str]:
        return [self.name, *filter(None, [self.stable_name])]

    @property
    def folder(self) -> str:
        return f"{ADAPTERS}/{self.name}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Lock:
    format: int = FORMAT
    base: BaseRecord
    trained_on: Scheme | None
    adapters: list[Served]
    stops: list[int] = field(default_factory=list)  # End tokens that it adds to the base's.

    @property
    def names(self) -> list[str]:
        return [name for served in self.adapters for name in served.names]

    @property
    def chat_templates(self) -> set[str | None]:
        """None stands for the base's."""
        return {served.chat_template for served in self.adapters}

    def render(self) -> bytes:
        return render(asdict(self))


def read_lock(path: Path) -> Lock:
    """``path`` is the file, or a bundle's folder."""
    path = path / LOCK if path.is_dir() else path
    lock = read_record(path, Lock, FORMAT)
    if not lock.adapters:
        raise InputError(f"{path} is damaged: it lists no adapter.")
    for name, times in Counter(lock.names).items():
        if not _NAME.fullmatch(name):
            raise InputError(f"{path} is damaged: {name[:80]!r} is not a served name.")
        if times > 1:
            raise InputError(f"{path} is damaged: it lists {name} twice.")
    return lock


def own_lock(folder: Path, receipt: Receipt) -> Lock:
    """The lock of a bundle whose files match ``receipt``."""
    lock = read_lock(folder)
    listed = [served.digest for served in lock.adapters]
    needed = {LOCK, *(f"{served.folder}/{peft.WEIGHTS}" for served in lock.adapters)}
    if listed != [record.digest for record in receipt.adapters] or needed - receipt.files.keys():
        raise InputError(f"{folder / LOCK} lists other adapters than the bundle's receipt.")
    return lock


def bare_name(text: str) -> str:
    """A name that means nothing to YAML, a shell, a URL or vLLM's argument parser."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:96] or "adapter"


def served_name(bare: str, adapter: Adapter) -> str:
    """vLLM caches by name, so a name must never come to mean other weights."""
    if adapter.version:
        return f"{bare}-v{adapter.version.rpartition(':')[2]}"
    return f"{bare}-{adapter.digest[:12]}"


def check_names(labels: list[str], adapters: list[Served], base: Checkpoint) -> None:
    owners = defaultdict(list, {base_name(base).lower(): ["the base"]})
    for label, served in zip(labels, adapters, strict=True):
        for name in served.names:
            owners[name.lower()].append(label)  # Some file systems ignore case.
    if clashes := [f"{some(o)} would all be {name}." for name, o in owners.items() if len(o) > 1]:
        hint = "Give each adapter once. With --stable-names, give one version of each name."
        raise UsageError("Two models can't be served under one name.", clashes, hint)


def base_name(base: Checkpoint) -> str:
    return base.repository.name if base.repository else BASE


def base_fields(base: Checkpoint, included: bool) -> Json:
    """The filesystem resolver takes only adapters that name the base exactly as the server does."""
    inside = {"base_model_name_or_path": f"./{BASE}", "revision": None}
    return inside if included else peft.base_fields(base)


def base_files(base: Checkpoint) -> dict[str, Path]:
    names = (*base.shards, *filter(None, [base.index]), *base.others)
    return {f"{BASE}/{n}": base.folder / n for n in names if not n.startswith(f"{files.RECORDS}/")}
