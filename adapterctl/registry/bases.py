"""What the registry knows of a base: where it was, and enough to recognise it anywhere."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from sqlalchemy import Connection, select

from adapterctl.documents import Json, digest_of
from adapterctl.errors import InputError
from adapterctl.registry import rows
from adapterctl.registry.rows import VersionRow
from adapterctl.registry.tables import BASES
from adapterctl.registry.values import Base

# Settings that change what the same weights compute. Saving a model again rewrites many others.
_BEHAVIOUR = re.compile(
    r"rope_(theta|type)|factor|partial_rotary_factor|(use_)?sliding_window|\w+_softcapping"
    r"|\w*norm_eps(ilon)?|hidden_act(ivation)?|activation_function|num_experts_per_tok"
)


@dataclass(frozen=True, slots=True)
class Pin:
    key: str
    base: Base
    config: Json
    hashes: dict[str, str] = field(default_factory=dict)  # Of its files, as the Hub gives them.
    tensors: dict[str, str] = field(default_factory=dict)  # A short digest of each.
    tokenizer: dict[str, str] = field(default_factory=dict)  # From `tokenizers.digests`.

    @classmethod
    def of_content(
        cls, base: Base, config: Json, hashes: Json, tensors: Json, tokenizer: Json
    ) -> Self:
        """A base that was read here, or that a manifest describes."""
        parts = [base.fingerprint, base.repository, base.revision, base.path, config, hashes]
        return cls(
            digest_of([*parts, tensors, tokenizer]), base, config, hashes, tensors, tokenizer
        )

    @staticmethod
    def key_on_hub(repository: str, commit: str) -> str:
        """The key of what the Hub itself said of a commit. No manifest can take its place."""
        # Schema 0002's key had only the first two, and its rows have no tokenizer to pass on.
        return digest_of([repository, commit, "tokenizer"])

    def measured(self, fingerprint: str, tensors: dict[str, str]) -> Self:
        return replace(self, base=replace(self.base, fingerprint=fingerprint), tensors=tensors)

    def is_same_as(self, other: "Pin") -> bool:
        same_tensors = self.base.fingerprint and self.base.fingerprint == other.base.fingerprint
        same_files = self.hashes and self.hashes == other.hashes
        return bool(same_tensors or same_files) and not self.conflicts(other.config)

    def conflicts(self, config: Json) -> list[str]:
        return conflicts(self.config, config)

    def tokenizer_conflicts(self, tokenizer: dict[str, str]) -> list[str]:
        """The parts that both have, and that differ."""
        return [part for part, ours in self.tokenizer.items() if tokenizer.get(part, ours) != ours]


def conflicts(pinned: Json, config: Json) -> list[str]:
    """The settings in which ``config`` would make the same weights compute something else."""
    ours, theirs = (dict(_behaviour(found)) for found in (pinned, config))
    return [
        f"{name} is {theirs[name]}, not {value}"
        for name, value in ours.items()
        if theirs.get(name) is not None and value is not None and theirs[name] != value
    ]


def behaviour_of(config: Json, tokenizer: dict[str, str]) -> str:
    """A digest of what, besides its weights, decides a base's answer to a text."""
    settings = dict(_behaviour(config)) | tokenizer
    return digest_of(sorted(found for found in settings.items() if found[1]))[:16]


def _behaviour(config: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """transformers 4 and 5 keep RoPE's settings in different places, so they are brought out."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    rope = rope if isinstance(rope, dict) else {}
    flat = {"rope_type": rope.get("type", "default")} | config | rope
    for name, value in flat.items():
        if isinstance(value, dict) and name.endswith("_config"):
            yield from _behaviour(value, f"{prefix}{name}.")
        elif _BEHAVIOUR.fullmatch(name):
            yield prefix + name, value


def find(connection: Connection, key: str) -> Pin | None:
    row = connection.execute(select(BASES).filter_by(key=key)).first()
    if row is None:
        return None
    base = Base(row.fingerprint, row.repository, row.revision, row.path)
    return Pin(key, base, row.config, row.hashes, row.tensors, row.tokenizer)


def pin_of(connection: Connection, version: VersionRow) -> Pin:
    pin = find(connection, version.base_key)
    if pin is None:
        raise InputError(f"The registry has lost the base of {version.label}.")
    return pin


def save(connection: Connection, pin: Pin) -> None:
    """Add a base, or fill in its fingerprint. Nothing else of a base ever changes."""
    row = connection.execute(select(BASES.c.fingerprint).filter_by(key=pin.key)).first()
    if row is None:
        content = {
            name: getattr(pin, name) for name in ("config", "hashes", "tensors", "tokenizer")
        }
        behaviour = behaviour_of(pin.config, pin.tokenizer)
        rows.add(connection, BASES, key=pin.key, behaviour=behaviour, **asdict(pin.base), **content)
    elif row.fingerprint is None and (fingerprint := pin.base.fingerprint):
        rows.put(connection, BASES, key=pin.key, fingerprint=fingerprint, tensors=pin.tensors)


def copies(connection: Connection, fingerprint: str) -> list[Base]:
    """Every place where these weights have been seen."""
    return rows.read(connection, Base, select(*rows.PLACE).filter_by(fingerprint=fingerprint))
