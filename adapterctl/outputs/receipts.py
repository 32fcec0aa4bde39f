"""The receipt: what went into an output, with which settings, and what came out.

Outputs get published, so a receipt holds no local path, and no time, which keeps it repeatable.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from adapterctl.checkpoints import files, fingerprints
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Shard
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json, digest_of, digest_of_file, read_object, render
from adapterctl.errors import InputError, RefusedError
from adapterctl.hub import Repository
from adapterctl.parallel import Workers
from adapterctl.version import __version__

RECEIPT = f"{files.RECORDS}/receipt.json"
FORMAT = 1

Record = TypeVar("Record")
DerivingCommand = Literal["combine", "extract", "resize"]
ExportCommand = Literal["export gguf", "export onnx", "export peft", "export vllm"]
Command = Literal["merge", "unmerge", "get", "train", "report"] | DerivingCommand | ExportCommand


@dataclass(frozen=True, slots=True)
class BaseRecord:
    fingerprint: str | None  # None where the command had no need to read the base.
    repository: str | None = None
    revision: str | None = None

    @classmethod
    def of(cls, fingerprint: str, origin: Repository | None) -> Self:
        return cls(fingerprint, origin.name, origin.revision) if origin else cls(fingerprint)


@dataclass(frozen=True, slots=True)
class AdapterRecord:
    digest: str
    fingerprint: str
    weight: float
    method: str
    initial: str | None = None  # The digest of the initial adapter that was subtracted.
    version: str | None = None  # As NAME:NUMBER, when it came from a registry.


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    format: int = FORMAT
    tool: str = f"adapterctl {__version__}"
    command: Command
    base: BaseRecord
    adapters: list[AdapterRecord] = field(default_factory=list)
    inherited: list[AdapterRecord] = field(default_factory=list)  # Already merged into the base.
    settings: dict[str, Any] = field(default_factory=dict)
    trained_on: Scheme | None = None  # The quantisation of the weights that were merged into.
    quantized: Scheme | None = None  # The output's.
    restores: str | None = None  # The fingerprint of what the undo gives back, if there is one.
    results: dict[str, Any] = field(default_factory=dict)
    fingerprint: str  # Of its tensors. An export's is of its files, as they were first written.
    shards: dict[str, str]  # File name to `fingerprints.shard_digest`.
    files: dict[str, str]  # File name to the digest of its bytes.

    @classmethod
    def of_files(
        cls,
        command: Command,
        base: BaseRecord,
        digests: Mapping[str, str],
        *,
        adapters: Iterable[AdapterRecord] = (),
        inherited: Iterable[AdapterRecord] = (),
        settings: Json | None = None,
        trained_on: Scheme | None = None,
        results: Json | None = None,
    ) -> Self:
        """For an output that is not a checkpoint, and so has no shards."""
        listed = dict(sorted(digests.items()))
        is_export = command in get_args(ExportCommand)
        return cls(
            command=command,
            base=base,
            adapters=list(adapters),
            inherited=list(inherited),
            settings=settings or {},
            trained_on=trained_on,
            results=results or {},
            fingerprint=digest_of(listed) if is_export else fingerprints.fingerprint({}, {}),
            shards={},
            files=listed,
        )

    @property
    def target(self) -> str | None:
        """What it was exported for: "vllm", say. None for any other output."""
        return self.command.partition("export ")[2] or None

    @property
    def records(self) -> list[str]:
        """Its files under .adapterctl: the adapters and the undo data."""
        return [name for name in self.files if name.startswith(f"{files.RECORDS}/")]

    def records_size(self, folder: Path) -> int:
        return sum((folder / name).stat().st_size for name in self.records)

    def render(self) -> bytes:
        return render(asdict(self))


def read_record(path: Path, kind: type[Record], newest: int) -> Record:
    """Read one of our own JSON files into its dataclass."""
    import pydantic

    found = read_object(path)
    if isinstance(found.get("format"), int) and found["format"] > newest:
        raise InputError(
            f"{path} has format {found['format']}, and this release reads up to {newest}.",
            hint="Upgrade adapterctl.",
        )
    try:
        return pydantic.TypeAdapter(kind).validate_python(found)
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors()]
        raise InputError(f"{path} is damaged.", faults) from error


def read_merge_receipt(folder: Path) -> Receipt | None:
    receipt = read_receipt(folder)
    return receipt if receipt and receipt.command == "merge" else None


def read_receipt(folder: Path) -> Receipt | None:
    path = folder / RECEIPT
    if not path.is_file():
        return None
    receipt = read_record(path, Receipt, FORMAT)
    for name in (*receipt.shards, *receipt.files):
        if not files.stays_inside(name):
            raise InputError(f"{path} points outside its folder, at {name!r}.")
    return receipt


@dataclass(frozen=True, slots=True)
class Audit:
    missing: list[str]
    changed: list[str]
    extra: list[str]

    @property
    def faults(self) -> list[str]:
        changed = [f"{name} has changed since it was written." for name in self.changed]
        return [f"{name} is missing." for name in self.missing] + changed

    def require_intact(self, folder: Path, hint: str) -> None:
        if self.faults:
            raise RefusedError(f"{folder} does not match its receipt.", self.faults, hint)


def audit(folder: Path, receipt: Receipt, workers: Workers, *, cached: bool) -> Audit:
    """Compare a folder with its receipt. ``cached`` trusts the digests of untouched shards."""
    recorded = receipt.shards | receipt.files
    missing = [name for name in recorded if not (folder / name).is_file()]
    found = {n: digest_of_file(folder / n) for n in receipt.files if n not in missing}
    digests: fingerprints.Digests = {}
    tensors: dict[str, Tensor] = {}
    for name in receipt.shards.keys() - missing:
        try:
            shard = Shard.open(folder / name)
        except InputError:
            found[name] = "unreadable"
            continue
        digests |= fingerprints.shard_digests(shard, workers, cached=cached)
        tensors |= shard.tensors
        found[name] = fingerprints.shard_digest(shard.header, digests) if shard.header else "pickle"
    changed = sorted(name for name, digest in found.items() if digest != recorded[name])
    if (
        not (missing or changed or receipt.target)
        and fingerprints.fingerprint(tensors, digests) != receipt.fingerprint
    ):
        changed.append(RECEIPT)
    extra = [name for name in files.listing(folder) if name not in recorded and name != RECEIPT]
    return Audit(missing, changed, extra)
