"""The receipt: what went into an output, with which settings, and what came out.

Outputs get published, so a receipt holds no local path, and no time, which keeps it repeatable.
"""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from adapterctl.checkpoints import files, fingerprints
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Shard
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import (
    MAX_DOCUMENT_BYTES,
    Json,
    digest_of,
    digest_of_file,
    read_object,
    render,
)
from adapterctl.errors import InputError, RefusedError, UsageError, size
from adapterctl.hub import Repository
from adapterctl.parallel import Workers
from adapterctl.version import __version__

RECEIPT = f"{files.RECORDS}/receipt.json"
FORMAT = 1

# Of the surrogates, a name may hold only those that stand for bytes which are not UTF-8.
_PART = r"[^/\\\ud800-\udc7f\udd00-\udfff]{1,255}"
_FILE_NAME = re.compile(rf"{_PART}([/\\]{_PART}){{0,31}}")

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

    def __post_init__(self) -> None:
        if not all(d.isalnum() for d in (self.digest, self.initial or "0")):  # They name files.
            raise ValueError("it has no valid digest")
        if not math.isfinite(self.weight):
            raise ValueError("its weight is not finite")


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
    found = read_object(path)
    if type(number := found.get("format", 1)) is not int or number < 1:
        raise InputError(f"{path} is damaged.", ["format: Input should be a positive integer."])
    if number > newest:
        raise InputError(
            f"{path} has format {number}, and this release reads up to {newest}.",
            hint="Upgrade adapterctl.",
        )
    return parse_record(found, kind, str(path))


def parse_record(found: Json, kind: type[Record], where: str) -> Record:
    import pydantic_core

    try:
        record: Record = _validator(kind).validate_python(found)  # type: ignore[arg-type]
    except pydantic_core.ValidationError as error:
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors()]
        raise InputError(f"{where} is damaged.", faults) from error
    except UsageError as error:  # From a value that checks itself, as a `Scheme` does.
        raise InputError(f"{where} is damaged.", error.lines) from error
    return record


@functools.cache
def _validator(kind: type) -> Any:
    """Each list and mapping stops at its first fault: millions of them would take gigabytes."""
    import pydantic
    import pydantic_core

    def hasty(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(hasty, schema))
        if not isinstance(schema, dict):
            return schema
        stop = {"fail_fast": True} if schema.get("type") in ("list", "dict") else {}
        return {key: hasty(value) for key, value in schema.items()} | stop

    return pydantic_core.SchemaValidator(hasty(pydantic.TypeAdapter(kind).core_schema))


def check_size(record: bytes, name: str, hint: str = "") -> None:
    """Refuse to write what `read_record` would refuse to read."""
    if len(record) > MAX_DOCUMENT_BYTES:
        limit = size(MAX_DOCUMENT_BYTES)
        raise InputError(f"{name} would be {size(len(record))}; the limit is {limit}.", hint=hint)


def check_names(names: Iterable[str], where: str) -> None:
    """Refuse any that is not a file's path within the folder, on every system."""
    for name in names:
        if not files.stays_inside(name):
            raise InputError(f"{where} points outside its folder, at {name[:200]!r}.")
        if not _FILE_NAME.fullmatch(name):
            raise InputError(f"{where} has a name that no file can have: {name[:200]!r}.")


def read_merge_receipt(folder: Path) -> Receipt | None:
    receipt = read_receipt(folder)
    return receipt if receipt and receipt.command == "merge" else None


def read_receipt(folder: Path) -> Receipt | None:
    path = folder / RECEIPT
    if not path.is_file():
        return None
    receipt = read_record(path, Receipt, FORMAT)
    check_names((*receipt.shards, *receipt.files), str(path))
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
    present = {name for name in recorded if (folder / name).is_file()}
    missing = [name for name in recorded if name not in present]
    listed = [name for name in receipt.files if name in present]
    hashed = workers.map(lambda name: digest_of_file(folder / name), listed)
    found = dict(zip(listed, hashed, strict=True))
    digests: fingerprints.Digests = {}
    tensors: dict[str, Tensor] = {}
    for name in receipt.shards.keys() & present:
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
