"""Write a verdict's reports where the user asked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from adapterctl.errors import InputError
from adapterctl.evaluation.verdicts import Verdict


class Format(Protocol):
    START: str  # How each of its reports begins.

    def render(self, verdict: Verdict) -> str: ...


@dataclass(frozen=True, slots=True)
class Report:
    path: Path
    format: Format

    def prepare(self, force: bool) -> None:
        """Fail before the scoring, not after it; and leave no earlier verdict to be read as new."""
        start = self.format.START.encode()
        if self.path.is_file() and not force:
            with self.path.open("rb") as file:
                if file.read(len(start)) not in (b"", start):
                    raise InputError(
                        f"{self.path} exists, and is not an earlier report.",
                        hint="Pass --force to replace it.",
                    )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(b"")

    def write(self, verdict: Verdict) -> None:
        self.path.write_bytes(self.format.render(verdict).encode())
