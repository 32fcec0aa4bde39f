"""Model cards. What people wrote is kept as they wrote it; our own part is written afresh."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from adapterctl.documents import Json, read_document
from adapterctl.registry.values import Result

RESULTS = "model-index"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_START, _END = "<!-- adapterctl: rewritten by each push -->", "<!-- /adapterctl -->"
_OURS = re.compile(rf"{_START}.*?{_END}", re.DOTALL)
_SOURCE = "adapterctl"


class _WithoutAnchors(yaml.SafeLoader):
    """A few lines of aliases can stand for gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses aliases")
        return super().compose_node(parent, index)


@dataclass(frozen=True, slots=True)
class Card:
    # Each key's own lines. Loading and dumping them would turn the language `no` into `false`.
    entries: dict[str, str] = field(default_factory=dict)
    prose: str = ""

    def value(self, key: str) -> Any:
        """None for one that is absent, or can't be read."""
        with suppress(Exception):  # Each of YAML's tags fails in its own way.
            return yaml.load(self.entries[key], _WithoutAnchors)[key]
        return None

    def without(self, keys: Collection[str]) -> Self:
        return replace(self, entries={k: v for k, v in self.entries.items() if k not in keys})

    def over(self, other: "Card") -> "Card":
        return Card(other.entries | self.entries, self.prose if self.prose.strip() else other.prose)


@dataclass(frozen=True, slots=True)
class Facts:
    library: str
    base: str | None  # Its Hub id.
    relation: str
    rows: Mapping[str, object]  # For its table. Empty ones are left out.
    results: list[Result] = field(default_factory=list)


def text_of(path: Path | None) -> str:
    data = read_document(path) if path and path.is_file() else b""
    return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", errors="replace"))


def parse(text: str) -> Card:
    """Metadata that is not a block of YAML keys counts as prose, so no card stops a command."""
    found = _FRONT_MATTER.match(text)
    try:
        root = yaml.compose(found[1], yaml.SafeLoader) if found else None
    except (yaml.YAMLError, RecursionError):
        return Card({}, text)
    if found and root is None:
        return Card({}, text[found.end() :])
    keys = [key for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
    if not (found and keys) or any(k.start_mark.column or k.id != "scalar" for k in keys):
        return Card({}, text)
    starts = [0, *(key.start_mark.index for key in keys[1:])]
    spans = zip(keys, starts, [*starts[1:], None], strict=True)
    return Card({key.value: found[1][a:b] for key, a, b in spans}, text[found.end() :])


def write(card: Card, repository: str, facts: Facts) -> bytes:
    name, (stated, variants) = repository.rpartition("/")[2], _index(card)
    results = [result for result in stated if _part(result, "source").get("name") != _SOURCE]
    results += [_as_stated(result, repository) for result in facts.results]
    ours: Json = {"library_name": facts.library}
    if facts.base:
        ours |= {"base_model": facts.base, "base_model_relation": facts.relation}
    if isinstance(tags := card.value("tags"), list):
        ours["tags"] = [tag for tag in tags if not str(tag).startswith("base_model:")]
    if results != stated:
        ours[RESULTS] = [{"name": name, "results": results}] * bool(results) + variants
    front = card.entries | {
        key: yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True) if value else ""
        for key, value in ours.items()
        if value != card.value(key)
    }
    section = "\n".join([_START, *_section(facts), _END])
    prose, replaced = _OURS.subn(lambda _: section, card.prose, count=1)
    if not replaced:
        prose = f"{prose.rstrip() or '# ' + _plain(name)}\n\n{section}\n"
    return f"---\n{''.join(front.values())}---\n{prose}".encode()


def results_in(card: Card) -> list[Result]:
    found: dict[str, Result] = {}
    for result in _index(card)[0]:
        dataset, metrics = _part(result, "dataset"), result.get("metrics")
        parts = [dataset.get("name") or dataset.get("type") or "unnamed"]
        parts += filter(None, (dataset.get("config"), dataset.get("split")))
        task = " ".join(map(str, parts))
        for metric in metrics if isinstance(metrics, list) else ():
            with suppress(TypeError, KeyError, ValueError):
                value = float(str(metric["value"]))  # As text, so that `true` is no score of 1.
                name = str(metric["type"])
                found.setdefault(task, Result(task, {}, source="card")).metrics[name] = value
    return list(found.values())


def _part(found: Json, name: str) -> Json:
    return part if isinstance(part := found.get(name), dict) else {}


def _index(card: Card) -> tuple[list[Json], list[Any]]:
    """The results that it states of its first model, and its entries for any others."""
    match card.value(RESULTS):
        case [{"results": list(results)}, *others]:
            return [result for result in results if isinstance(result, dict)], others
    return [], []


def _as_stated(result: Result, repository: str) -> Json:
    return {
        "task": {"type": "other"},
        "dataset": {"name": result.task, "type": re.sub(r"[^\w.-]", "-", result.task, flags=re.A)},
        "metrics": [{"type": name, "value": value} for name, value in result.metrics.items()],
        "source": {"name": _SOURCE, "url": f"https://huggingface.co/{repository}"},
    }


def _section(facts: Facts) -> Iterator[str]:
    yield from ("## Provenance", "", "| | |", "|---|---|")
    yield from (f"| {name} | {_plain(str(value))} |" for name, value in facts.rows.items() if value)
    if facts.results:
        yield from ("", "## Results", "", "| Task | Metric | Value | Items |", "|---|---|---|---|")
    for result in facts.results:
        for name, value in result.metrics.items():
            yield f"| {_plain(result.task)} | {_plain(name)} | {value:.4g} | {result.items or ''} |"


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", " ".join(text.split()))
