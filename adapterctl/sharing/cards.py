"""Model cards. What people wrote is kept as they wrote it; our own part is written afresh."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from adapterctl.documents import Json, decode, read_document
from adapterctl.errors import InputError, size
from adapterctl.registry.values import Result

RESULTS = "model-index"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_START, _END = "<!-- adapterctl: rewritten by each push -->", "<!-- /adapterctl -->"
_SOURCE = "adapterctl"
_MOST_BYTES = 2_000_000  # A card with a thousand results has a fifth of this.
_MOST_DEPTH, _MOST_DIGITS = 30, 100


class _Bounded(yaml.SafeLoader):
    """Refuses what would take long to load or to write: aliases can stand for gigabytes."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self.check_event(yaml.AliasEvent) or self._depth > _MOST_DEPTH:
            raise yaml.YAMLError
        node: Any = super().compose_node(parent, index)
        if node.tag.endswith((":int", ":float")) and len(node.value) > _MOST_DIGITS:
            raise yaml.YAMLError
        self._depth -= 1
        return node


@dataclass(frozen=True, slots=True)
class Card:
    # Each key's own lines. Loading and dumping them would turn the language `no` into `false`.
    entries: dict[str, str] = field(default_factory=dict)
    prose: str = ""

    def value(self, key: str) -> Any:
        """None for one that is absent, or can't be read."""
        with suppress(Exception):  # Each of YAML's tags fails in its own way.
            return yaml.load(self.entries[key], _Bounded)[key]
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
    if path is None or not path.is_file():
        return ""
    if len(data := read_document(path)) > _MOST_BYTES:
        raise InputError(f"{path} is {size(len(data))}; a card's limit is {size(_MOST_BYTES)}.")
    return decode(data, path)


def parse(text: str) -> Card:
    """Metadata that is not a block of YAML keys counts as prose."""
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
    name, index = repository.rpartition("/")[2], card.value(RESULTS)
    stated, variants = _split(index)
    results = [result for result in stated if _part(result, "source").get("name") != _SOURCE]
    results += [_as_stated(result, repository) for result in facts.results]
    ours: Json = {"library_name": facts.library}
    if facts.base:
        ours |= {"base_model": facts.base, "base_model_relation": facts.relation}
    if isinstance(tags := card.value("tags"), list):
        ours["tags"] = [tag for tag in tags if not str(tag).startswith("base_model:")]
    is_unreadable = RESULTS in card.entries and index is None
    if results != stated and not is_unreadable:  # What can't be read can't be written back.
        ours[RESULTS] = [{"name": name, "results": results}] * bool(results) + variants
    front = card.entries | {
        key: yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True) if value else ""
        for key, value in ours.items()
        if value != (index if key == RESULTS else card.value(key))
    }
    section = "\n".join([_START, *_section(facts), _END])
    before, start, rest = card.prose.rpartition(_START)
    _, end, after = rest.partition(_END)
    if not (start and end):
        before, after = f"{card.prose.rstrip() or '# ' + _plain(name)}\n\n", "\n"
    return f"---\n{''.join(front.values())}---\n{before}{section}{after}".encode(errors="replace")


def results_in(card: Card) -> list[Result]:
    found: dict[str, Result] = {}
    for result in _split(card.value(RESULTS))[0]:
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


def _split(index: Any) -> tuple[list[Json], list[Any]]:
    """The results that a card states of its first model, and its entries for any others."""
    match index:
        case [{"results": list(results)}, *others]:
            return [result for result in results if isinstance(result, dict)], others
        case list(others):
            return [], others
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
