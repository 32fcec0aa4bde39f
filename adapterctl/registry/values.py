"""What the registry's commands return. Times are ISO 8601, in UTC."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Base:
    fingerprint: str | None = None  # None for a base on the Hub, until its first use.
    repository: str | None = None
    revision: str | None = None
    path: str | None = None

    @property
    def name(self) -> str | None:
        """What a loader would be given."""
        return self.repository or self.path

    def __str__(self) -> str:
        if self.repository:
            return f"{self.repository}@{(self.revision or '')[:12]}"
        return self.path or f"fingerprint {(self.fingerprint or '')[:12]}"


@dataclass(frozen=True, slots=True)
class Parent:
    digest: str
    reference: str | None = None  # What it was called in the registry that its child was added to.


@dataclass(frozen=True, slots=True)
class Result:
    task: str
    metrics: dict[str, float]
    items: int | None = None
    source: str = "run"  # Where the scores came from.
    imported: bool = False  # Pulled from the Hub: someone's word, and no evidence.


@dataclass(frozen=True, slots=True)
class Ruling:
    suite: str
    suite_digest: str
    verdict: str
    against: str | None  # The release that it was compared with, besides the base.
    author: str
    time: str

    def replaces(self, earlier: "Ruling") -> bool:
        """Only by making every comparison that the earlier one made."""
        return self.suite_digest == earlier.suite_digest and earlier.against in (None, self.against)


@dataclass(frozen=True, slots=True)
class Protection:
    name: str | None  # None for every name.
    alias: str
    suite: str
    suite_digest: str | None  # None for the general suite, as the running release has it.


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    author: str
    time: str


@dataclass(frozen=True, slots=True)
class File:
    name: str
    sha256: str
    size: int


@dataclass(frozen=True, slots=True)
class Export:
    command: str
    destination: str
    receipt: dict[str, Any]
    author: str
    time: str


@dataclass(frozen=True, slots=True)
class Event:
    name: str | None
    version: int | None
    action: str
    details: dict[str, Any]
    author: str
    time: str


@dataclass(frozen=True, kw_only=True)
class Version:
    name: str
    version: int
    digest: str
    base: Base
    trained_on: str | None  # "nf4", "fp4", "int8" or "none"; None when unknown.
    method: str
    task: str | None  # PEFT's task_type.
    rank: int | None  # The largest, where its modules differ.
    alpha: float | None
    targets: list[str]
    parameters: int
    author: str
    time: str
    parents: list[Parent]
    origin: str | None  # The Hub commit that it was pulled from.
    aliases: list[str]
    tags: dict[str, str]
    results: list[Result]

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.version}"


@dataclass(frozen=True, kw_only=True)
class Details(Version):
    quantization: dict[str, Any] | None  # The kind, block size and double quantisation.
    base_config: dict[str, Any]
    verdicts: list[Ruling]  # Those that no later one replaces, oldest first.
    notes: list[Note]
    files: list[File]
    exports: list[Export]


@dataclass(frozen=True, kw_only=True)
class Added(Details):
    is_new: bool  # False when the name had this adapter, base and quantisation already.
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Move:
    name: str
    alias: str
    version: int | None  # None when the alias was removed.
    previous: int | None


@dataclass(frozen=True, slots=True)
class Removed:
    name: str
    version: int
    digest: str
