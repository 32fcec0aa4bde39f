"""A version with all that its page shows."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import pydantic

from adapterctl.documents import Json
from adapterctl.evaluation.verdicts import Verdict
from adapterctl.registry.snapshot import Record
from adapterctl.registry.values import Base, Ruling
from adapterctl.reports.html.rendering import public_name
from adapterctl.reports.html.verdict import without_paths

_VERDICT = pydantic.TypeAdapter(Verdict)


@dataclass(frozen=True, slots=True)
class Entry:
    record: Record
    verdicts: list[tuple[Ruling, Verdict | None]]  # None for figures that this release can't read.
    norms: Mapping[str, float | None]

    @classmethod
    def of(cls, record: Record, reports: list[Json], norms: Mapping[str, float | None]) -> Self:
        verdicts = (_restored(record, report) for report in reports)
        return cls(record, list(zip(record.rulings.values(), verdicts, strict=True)), norms)


@functools.lru_cache
def base_name(base: Base) -> str:
    return base.repository or public_name(base.path or str(base))


def _restored(record: Record, report: Json) -> Verdict | None:
    try:
        verdict = without_paths(_VERDICT.validate_python(report))
    except pydantic.ValidationError:
        return None
    # It may have been gated as a folder, or under another name.
    return replace(verdict, candidate=record.version.reference)
