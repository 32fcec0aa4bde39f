"""Model cards. People's prose and metadata are kept; our own part is written afresh each time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from adapterctl import privacy
from adapterctl.documents import Json, read_document
from adapterctl.errors import InputError
from adapterctl.registry.values import Result

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_START, _END = "<!-- adapterctl: rewritten by each push -->", "<!-- /adapterctl -->"
_OURS = re.compile(rf"{_START}.*?{_END}", re.DOTALL)
_SOURCE = "adapterctl"


@dataclass(frozen=True, slots=True)
class Card:
    metadata: Json = field(default_factory=dict)
    prose: str = ""


@dataclass(frozen=True, slots=True)
class Facts:
    library: str
    base: str | None  # Its Hub id.
    relation: str
    rows: Mapping[str, object]  # For its table. Empty ones are left out.
    results: list[Result] = field(default_factory=list)


class _WithoutAnchors(yaml.SafeLoader):
    """A few lines of aliases can stand for gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it uses aliases")
        return super().compose_node(parent, index)


def read(path: Path | None, private: list[str | None] | None = None) -> Card:
    """With a list of ``private`` paths, those and any others are taken out."""
    if path is None or not path.is_file():
        return Card()
    try:
        text = read_document(path).decode("utf-8-sig").replace("\r\n", "\n")
        text = text if private is None else privacy.prose(text, private)
        found = _FRONT_MATTER.match(text)
        metadata = (yaml.load(found[1], _WithoutAnchors) if found else None) or {}
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"The card {path} can't be read: {' '.join(str(error).split())}"
        ) from error
    if not isinstance(metadata, dict):
        return Card({}, text)
    return Card(metadata, text[found.end() :] if found else text)


def write(card: Card, repository: str, facts: Facts) -> bytes:
    tags = card.metadata.get("tags")
    tags = tags if isinstance(tags, list) else [tags] * bool(tags)
    results = [r for r in _stated(card) if _part(r, "source").get("name") != _SOURCE]
    results += [_as_stated(result, repository) for result in facts.results]
    name = repository.rpartition("/")[2]
    ours = {
        "library_name": facts.library,
        "base_model": facts.base,
        "base_model_relation": facts.base and facts.relation,
        "tags": [tag for tag in tags if not str(tag).startswith("base_model:")],
        "model-index": results and [{"name": name, "results": results}],
    }
    metadata = {k: v for k, v in (card.metadata | ours).items() if v or k not in ours}
    section = "\n".join([_START, *_section(facts), _END])
    prose, replaced = _OURS.subn(lambda _: section, card.prose, count=1)
    if not replaced:
        prose = f"{prose.rstrip() or '# ' + _plain(name)}\n\n{section}\n"
    front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    return f"---\n{front}---\n{prose}".encode()


def results_in(path: Path) -> list[Result]:
    """The results that a card states. One that can't be read states none, and stops no pull."""
    try:
        stated = _stated(read(path))
    except InputError:
        return []
    found: dict[str, Result] = {}
    for result in stated:
        dataset, metrics = _part(result, "dataset"), result.get("metrics")
        task = str(dataset.get("name") or dataset.get("type") or "unnamed")
        for metric in metrics if isinstance(metrics, list) else ():
            match metric:
                case {"type": str(name), "value": int(value) | float(value)} if abs(value) < 1e300:
                    found.setdefault(task, Result(task, {}, source="card")).metrics[name] = value
    return list(found.values())


def _part(found: Json, name: str) -> Json:
    return part if isinstance(part := found.get(name), dict) else {}


def _stated(card: Card) -> list[Json]:
    match card.metadata.get("model-index"):
        case [{"results": list(results)}, *_]:
            return [result for result in results if isinstance(result, dict)]
    return []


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
