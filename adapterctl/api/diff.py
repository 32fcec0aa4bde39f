"""The ``diff`` verb."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from adapterctl.adapters import initialisations, summary
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.checks import IDLE
from adapterctl.algebra import likeness, unbound
from adapterctl.algebra.likeness import ModuleDifference
from adapterctl.api import kinship, sources
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.documents import Json
from adapterctl.errors import InputError, io_errors
from adapterctl.parallel import Workers

_LEFT_OUT = ("base_model_name_or_path", "revision", "peft_version", "inference_mode")
_DEFAULTS = {"init_lora_weights": True, "bias": "none"}
_DEFAULTS |= {"megatron_core": "megatron.core", "qalora_group_size": 16}


@dataclass(frozen=True, slots=True)
class Score:
    task: str
    metric: str
    values: list[float | None]


@dataclass(frozen=True, slots=True)
class Difference:
    """A list of two has the first adapter's value, then the second's."""

    adapters: list[str]
    digests: list[str]
    identical: bool  # They behave alike on one base: their digests are equal.
    bases: list[str | None]
    same_base: bool | None  # None when that can't be told.
    settings: dict[str, list[Any]]  # Those that differ.
    files: list[str]  # Of the tokenizer and templates, those that differ.
    scores: list[Score]
    norms: list[float]
    cosine: float | None
    modules: list[ModuleDifference]
    notes: list[str]


def diff(first: Location, second: Location, *, ignore_fields: Collection[str] = ()) -> Difference:
    """Compare two adapters: settings, base, scores, and each update's size and direction."""
    with io_errors(), Workers() as workers:
        one, other = pair = [sources.read(r, workers, ignore_fields) for r in (first, second)]
        if faults := [f"{a.label}: {p}" for a in pair for p in a.problems if p != IDLE]:
            raise InputError("Can't compare a broken save.", faults)
        same_base = kinship.same_base(pair, workers) if one.base and other.base else None
        scores = _scores(one), _scores(other)
    modules = likeness.compare(one, other)
    norms, cosine = likeness.overall(modules)
    notes = [
        f"{a.label} is {summary.kind_of(a)}, so factors don't show its whole update."
        for a in pair
        if not unbound.is_lora(a) or initialisations.alters_base(a)
    ]
    if not likeness.are_comparable(one, other):
        cosine = None
        notes.append("One updates single experts, and one a stack. `export peft` stacks them.")
    return Difference(
        adapters=[one.label, other.label],
        digests=[one.digest, other.digest],
        identical=one.digest == other.digest,
        bases=[one.base, other.base],
        same_base=same_base,
        settings=_differing(_settings(one), _settings(other)),
        files=list(_differing(one.files, other.files)),
        scores=[
            Score(*key, [side.get(key) for side in scores]) for key in sorted(scores[0] | scores[1])
        ],
        norms=norms,
        cosine=cosine,
        modules=modules,
        notes=notes,
    )


def _differing(one: Json, other: Json) -> dict[str, list[Any]]:
    pairs = {name: [one.get(name), other.get(name)] for name in sorted(one | other)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _settings(adapter: Adapter) -> Json:
    """Each release of PEFT writes more fields, so one at its default counts as absent."""
    found = {
        name: sorted(value, key=str) if isinstance(value, list) and "modules" in name else value
        for name, value in adapter.config.items()
        if name not in _LEFT_OUT and not _is_default(name, value)
    }
    if training := adapter.training:
        found["trained_on"] = str(training)
    return found


def _is_default(name: str, value: object) -> bool:
    if name in _DEFAULTS:
        return value == _DEFAULTS[name]
    return not value and (name, value) != ("layers_to_transform", 0)


def _scores(adapter: Adapter) -> dict[tuple[str, str], float]:
    """Only a version says which base and quantisation its scores are on."""
    if adapter.version is None:
        return {}
    from adapterctl.api.registry import Registry

    results = Registry().show(adapter.version).results
    ranked = sorted(results, key=lambda result: not result.imported)  # Our own come last, and win.
    return {(r.task, metric): value for r in ranked for metric, value in r.metrics.items()}
