"""Templates such as ``{question}\\nAnswer:``. Braces name a row's fields, and do nothing else."""

import string
from collections.abc import Mapping
from dataclasses import dataclass

_ESCAPE = "Write {name} for a row's field, and {{ or }} for a brace"


@dataclass(frozen=True, slots=True)
class Template:
    parts: tuple[tuple[str, str | None], ...]  # Literal text, and the field that follows it.

    @classmethod
    def parse(cls, source: str) -> "Template":
        """Raises ValueError, with the reason."""
        try:
            parsed = list(string.Formatter().parse(source))
        except ValueError as error:
            raise ValueError(f"has an unmatched brace. {_ESCAPE}") from error
        if any(field == "" or spec or conversion for _, field, spec, conversion in parsed):
            raise ValueError(f"has braces that do not just name a field. {_ESCAPE}")
        return cls(tuple((literal, field) for literal, field, _, _ in parsed))

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(field for _, field in self.parts if field))

    def pieces(self, values: Mapping[str, str]) -> list[str]:
        """Its text with these in its fields, not yet joined, so that it can be measured first."""
        return [p for text, field in self.parts for p in (text, values[field] if field else "")]
