"""The outcome of gating many adapters."""

from dataclasses import dataclass, field
from typing import Literal

from adapterctl.evaluation.verdicts import Verdict

Ending = Literal["refuse", "error", "inconclusive", "pass"]

EXIT_CODES: dict[Ending, int] = {"refuse": 3, "error": 1, "inconclusive": 4, "pass": 0}
"""The gravest first."""


@dataclass(frozen=True, slots=True)
class Gated:
    reference: str
    verdict: Ending
    reasons: list[str] = field(default_factory=list)  # Why it did not pass.
    details: Verdict | None = None  # None when it could not be scored.


@dataclass(frozen=True, slots=True)
class Fleet:
    verdict: Ending  # The gravest of theirs.
    suite: str
    adapters: list[Gated]
    notes: list[str]


def gravest(adapters: list[Gated]) -> Ending:
    return min((adapter.verdict for adapter in adapters), key=list(EXIT_CODES).index)
