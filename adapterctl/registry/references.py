"""Names, aliases and the references made of them. Nothing here opens the database."""

import re
from dataclasses import dataclass

from adapterctl.errors import UsageError

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,95}"
_ALIAS = r"[a-z][a-z0-9._-]{0,63}"  # One case only, so that "Prod" is no way around "prod".
_REFERENCE = re.compile(rf"(?P<name>{_NAME})(:v?(?P<number>[0-9]{{1,9}})|@(?P<alias>{_ALIAS}))?")
_TAG_KEY = re.compile(r"\w[\w./-]{0,127}")
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_LONGEST_TEXT = 10_000


@dataclass(frozen=True, slots=True)
class Reference:
    name: str
    number: int | None = None
    alias: str | None = None

    def __str__(self) -> str:
        if self.number is not None:
            return f"{self.name}:{self.number}"
        return f"{self.name}@{self.alias}" if self.alias else self.name


def match(text: str) -> Reference | None:
    """The reference that ``text`` is, or None when it can only be something else."""
    if found := _REFERENCE.fullmatch(text):
        number = int(found["number"]) if found["number"] else None
        return Reference(found["name"], number, found["alias"])
    return None


def parse(text: str) -> Reference:
    if found := match(str(text)):
        return found
    raise UsageError(
        f"{str(text)[:120]!r} is not a reference to the registry.",
        hint="Write NAME for its newest version, NAME:3 or NAME@alias.",
    )


def check_name(name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise UsageError(
            f"{name[:120]!r} can't be a name.",
            hint="Use up to 96 of A-Z, a-z, 0-9, '.', '_' and '-', and start with no punctuation.",
        )
    return name


def check_alias(alias: str) -> str:
    if not re.fullmatch(_ALIAS, alias):
        raise UsageError(
            f"{alias[:120]!r} can't be an alias.",
            hint="Use up to 64 of a-z, 0-9, '.', '_' and '-', and start with a letter.",
        )
    return alias


def check_tag_key(key: str) -> str:
    if not _TAG_KEY.fullmatch(key):
        raise UsageError(
            f"{key[:160]!r} can't be a tag's key.",
            hint="Use up to 128 letters, digits, '.', '_', '/' and '-'.",
        )
    return key


def is_storable(text: str) -> bool:
    return len(text) <= _LONGEST_TEXT and not _UNSTORABLE.search(text)


def check_text(text: str, what: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise UsageError(f"{what} has {len(text):,} characters; the limit is {_LONGEST_TEXT:,}.")
    if found := _UNSTORABLE.search(text):
        raise UsageError(f"{what} holds {found[0]!a}, which is not text.")
    return text
