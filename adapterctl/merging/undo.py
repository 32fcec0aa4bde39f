"""The undo data: a manifest, and one file of the bytes that it points into. See docs/formats.md."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from blake3 import blake3

from adapterctl.checkpoints import files, sharding
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import Float32Array, Tensor
from adapterctl.merging.plan import MergePlan
from adapterctl.merging.steps import Origin, Term
from adapterctl.merging.stream import Outcome
from adapterctl.outputs.receipts import check_size
from adapterctl.outputs.staging import Stage

MANIFEST = f"{files.RECORDS}/undo.json"
DATA = f"{files.RECORDS}/undo.data"
FORMAT = 1

_ALWAYS_STORED_BYTES = 64_000  # People edit a merged model's card and configs, so keep the base's.

Span = tuple[int, int]
"""An offset into the data, and a length."""


@dataclass(frozen=True, slots=True)
class Factors:
    rank: int
    up: Span
    down: Span


@dataclass(frozen=True, slots=True)
class TermRecord:
    factors: Origin | Factors
    rows: int
    columns: int
    scale: float
    weight: float
    row: int
    column: int
    gain: Span | None
    per: Literal["row", "column"]


@dataclass(frozen=True, slots=True)
class Derived:
    """A base tensor that is worked out from a merged one."""

    columns: int
    terms: list[TermRecord]
    seed: int | None
    corrections: Span


@dataclass(frozen=True, slots=True)
class FileRecord:
    digest: str
    data: Span | None  # None when the merged folder has the same file.


@dataclass(frozen=True, slots=True)
class Manifest:
    """A base tensor that is not derived, patched or stored has its bytes in the output."""

    format: int = FORMAT
    headers: dict[str, Span] = field(default_factory=dict)
    files: dict[str, FileRecord] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    derived: dict[str, Derived] = field(default_factory=dict)
    patched: dict[str, Span] = field(default_factory=dict)
    stored: dict[str, Span] = field(default_factory=dict)

    def spans(self) -> Iterator[Span]:
        yield from (*self.headers.values(), *self.patched.values(), *self.stored.values())
        yield from (record.data for record in self.files.values() if record.data)
        for derived in self.derived.values():
            yield derived.corrections
            for term in derived.terms:
                yield from [term.gain] if term.gain else []
                if isinstance(term.factors, Factors):
                    yield from (term.factors.up, term.factors.down)

    def render(self) -> bytes:
        def shallow(record: Any) -> dict[str, object]:  # `asdict` copies each value, and is slow.
            return {found.name: getattr(record, found.name) for found in fields(record)}

        return json.dumps(self, default=shallow, separators=(",", ":")).encode()


def stored_whole(plan: MergePlan) -> list[str]:
    """The base's tensors that nothing in the output can give back."""
    kept = {step.base_name for step in plan.steps.values() if not step.rewrites}
    kept |= {name for job in plan.packed.values() for name in job.base_parts}
    return [name for name in plan.base.tensors if name not in kept]


def stored_files(plan: MergePlan) -> list[str]:
    return [
        name
        for name in plan.base.others
        if not isinstance(plan.files.get(name), Path)
        or plan.base.file(name).nbytes <= _ALWAYS_STORED_BYTES
    ]


class UndoWriter:
    """Takes the outcomes in a fixed order, so that its bytes do not depend on the threads."""

    def __init__(self, stage: Stage, plan: MergePlan) -> None:
        self._stage, self._plan = stage, plan
        self._manifest = Manifest()
        self._file = stage.open(DATA)
        self.corrections_bytes = 0

    def add(self, outcome: Outcome) -> None:
        step = outcome.step
        if step.base_name is None or outcome.corrections is None:
            return
        if step.name != step.base_name:
            self._manifest.renamed[step.base_name] = step.name
        if not step.is_copy:
            terms = [self._term(term) for term in step.terms]
            span = self._append([outcome.corrections])
            self._manifest.derived[step.base_name] = Derived(
                step.columns, terms, outcome.seed, span
            )
            self.corrections_bytes += span[1]

    def add_patch(self, base_name: str, name: str, patch: bytes) -> None:
        """For one part of a quantised weight."""
        original = self._plan.base.tensors[base_name]
        if name != base_name:
            self._manifest.renamed[base_name] = name
        if len(patch) >= original.nbytes:
            self._manifest.stored[base_name] = self._append(c.data for c in original.chunks())
        elif patch:
            self._manifest.patched[base_name] = self._append([patch])
        self.corrections_bytes += min(len(patch), original.nbytes)

    def finish(self) -> None:
        """Call once the output's other files are in the stage."""
        base, manifest = self._plan.base, self._manifest
        for name in stored_whole(self._plan):
            manifest.stored[name] = self._append(c.data for c in base.tensors[name].chunks())
        self._add_files(base)
        self._file.close()
        rendered = manifest.render()
        check_size(rendered, MANIFEST, "Combine the adapters first, or pass --no-undo.")
        self._stage.put(MANIFEST, rendered)

    def _add_files(self, base: Checkpoint) -> None:
        manifest, stored = self._manifest, set(stored_files(self._plan))
        original = sharding.like(base, base.tensors)
        for name, header in original.headers.items():
            manifest.headers[name] = self._append([header])
        for name, index in original.index.items():
            manifest.files[name] = FileRecord(blake3(index).hexdigest(), self._append([index]))
        for name in base.others:
            if name in stored:
                span = self._append(chunk.data for chunk in base.file(name).chunks())
                manifest.files[name] = FileRecord(base.file(name).digest(), span)
            else:
                manifest.files[name] = FileRecord(self._stage.digests[name], None)

    def _term(self, term: Term) -> TermRecord:
        factors = term.origin or Factors(
            len(term.down), self._array(term.up), self._array(term.down)
        )
        gain = None if term.gain is None else self._array(term.gain)
        place = (term.scale, term.weight, term.row, term.column)
        return TermRecord(factors, len(term.up), term.down.shape[1], *place, gain, term.per)

    def _array(self, values: Float32Array) -> Span:
        return self._append([Tensor.of(values).bytes().data])

    def _append(self, chunks: Iterable[bytes | memoryview]) -> Span:
        start = self._file.size
        for chunk in chunks:
            self._file.write(chunk)
        return start, self._file.size - start
