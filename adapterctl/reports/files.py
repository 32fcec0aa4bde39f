"""Write a result's reports where the user asked."""

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from adapterctl.errors import InputError, UsageError
from adapterctl.paths import expanded

# Each has START, which is how its reports begin, and `render`. Some are slow to import.
_FORMATS = {
    "markdown": "markdown",
    "junit": "junit",
    "html": "html.verdict",
    "inspection": "html.inspection",
}


@dataclass(frozen=True, slots=True)
class Report:
    path: Path
    format: ModuleType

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

    def write(self, result: object) -> None:
        self.path.write_bytes(self.format.render(result).encode())


def prepared(force: bool, **paths: str | os.PathLike[str] | None) -> list[Report]:
    """A report for each format that has a path."""
    reports = [
        Report(expanded(path), importlib.import_module(f"{__package__}.{_FORMATS[name]}"))
        for name, path in paths.items()
        if path is not None
    ]
    if len({report.path.absolute() for report in reports}) < len(reports):
        raise UsageError("The reports need a file each.")
    for report in reports:
        report.prepare(force)
    return reports
