"""Find the parameter that each of an adapter's updates belongs to, and check that it fits."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from adapterctl.adapters import checks, completeness, experts, naming
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.entries import unnested
from adapterctl.adapters.updates import (
    Entry,
    Gain,
    LowRank,
    OnParameter,
    Replacement,
    Rows,
    Shift,
    ThroughPeft,
    Update,
)
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout, Parameter, Place, Role, layout_of
from adapterctl.errors import InputError, count

_HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HINTED = 3  # Finding the nearest name is slow, and a few show the pattern.
_FUSED = "is part of a fused tensor, which only LoRA, DoRA and IA3 can update"
_UNMERGEABLE_KINDS = {
    "grouped": "is a grouped convolution, whose weights can't hold the update",
    "attention": "belongs to a torch.nn.MultiheadAttention, which adapterctl does not merge",
    "other": "is not a matrix",
}


@dataclass(frozen=True, slots=True)
class Bound:
    entry: Entry
    place: Place
    update: Update  # The entry's own, or one expert's share of it.


@dataclass(frozen=True, slots=True)
class Binding:
    adapter: Adapter
    layout: Layout
    bound: list[Bound]
    resized: dict[str, int] = field(default_factory=dict)  # The vocabulary, or the label count.
    repairs: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # The problems that show no misfit.

    def parameter(self, name: str) -> Parameter:
        """A parameter, in the shape that it had in training."""
        parameter = self.layout.parameters[name]
        if parameter.sized_by not in self.resized:
            return parameter
        shape = list(parameter.shape)
        shape[parameter.axis] = self.resized[parameter.sized_by]
        return replace(parameter, shape=tuple(shape))


def leader_of(adapters: list[Adapter]) -> Adapter:
    """Of several, one that brings a head says what the task is."""
    return max(adapters, key=lambda a: any(isinstance(e.update, Replacement) for e in a.entries))


def shared_layout(base: Checkpoint, adapters: list[Adapter], trust_remote_code: bool) -> Layout:
    """The base's layout in the class that the adapters were trained in."""
    if not adapters:
        return layout_of(base, Role("CAUSAL_LM"), (), trust_remote_code)
    names = {entry.target for adapter in adapters for entry in adapter.entries}
    leader = leader_of(adapters)
    layout = layout_of(base, leader.role, names, trust_remote_code)

    def fits(layout: Layout) -> bool:
        return not any(_places(adapter, layout)[1] for adapter in adapters)

    if leader.role.model_class or layout.architecture is None or fits(layout):
        return layout
    # Early configs name no class, and people give a task that has no head to keep theirs.
    fitting: dict[str | None, tuple[str, Layout]] = {}
    for task in (None, *_HEAD_TASKS):
        if fits(other := layout_of(base, Role(task), names, trust_remote_code)):
            if task is None:
                return other
            fitting.setdefault(other.architecture, (task, other))
    if len(fitting) > 1:
        raise InputError(
            f"The head of {leader.label} fits {' and '.join(map(str, fitting))}.",
            hint=f"Set task_type in its config to {' or '.join(t for t, _ in fitting.values())}.",
        )
    return next((other for _, other in fitting.values()), layout)


def bind(adapter: Adapter, layout: Layout) -> Binding:
    places, strangers = _places(adapter, layout)
    binding = Binding(adapter, layout, [], repairs=list(_respelt(places)))
    binding.problems.extend(_unplaced(strangers, layout))
    idle = [entry.module for entry in adapter.entries if entry.target not in places]
    if idle and not strangers:
        binding.repairs.append(
            f"Left out {count(len(idle), 'module')} that the model lacks and that never trained, "
            f"such as {idle[0]}."
        )
    for counted, number in _saved_sizes(adapter, layout, places):
        binding.resized.setdefault(counted, number)
    for entry in adapter.entries:
        if place := places.get(entry.target):
            try:
                binding.bound.extend(_bind_entry(binding, entry, place))
            except ValueError as fault:
                binding.problems.append(problem := f"{entry.target} {fault}.")
                if place.unsupported or str(fault) in (*_UNMERGEABLE_KINDS.values(), _FUSED):
                    binding.obstacles.append(problem)
    doubled = Counter((b.place, type(b.update)) for b in binding.bound)
    binding.problems.extend(
        f"{place.parameter} is updated under two names."
        for (place, _), n in doubled.items()
        if n > 1
    )
    if adapter.entries and not (adapter.problems or binding.problems):
        binding.problems.extend(completeness.problems(adapter, layout, places))
    return binding


def _saved_sizes(
    adapter: Adapter, layout: Layout, places: dict[str, Place]
) -> Iterator[tuple[str, int]]:
    """The vocabulary or the label count, by each tensor that it saved whole."""
    # Llama 3.2 Vision's embedding has more rows than its head, so neither stands for both.
    rows = {p.shape[p.axis] for p in layout.parameters.values() if p.sized_by == "vocabulary"}
    for entry in adapter.entries:
        if isinstance(entry.update, Replacement) and (place := places.get(entry.target)):
            parameter, shape = layout.parameters[place.parameter], entry.update.tensor.shape
            is_uneven = parameter.sized_by == "vocabulary" and len(rows) > 1
            if parameter.sized_by and len(shape) == len(parameter.shape) and not is_uneven:
                yield parameter.sized_by, shape[parameter.axis]


def _places(adapter: Adapter, layout: Layout) -> tuple[dict[str, Place], dict[str, list[str]]]:
    """The targets that have a place; and the others, each with the names that it could mean.

    The others don't count if none of them trained. transformers once built layers that it never
    ran, such as the keys and values of Gemma 3n's last blocks, and PEFT wrapped those too.
    """
    targeted = defaultdict(list)  # By module, in the order that PEFT wraps them.
    for name in layout.parameters if adapter.config.get("target_parameters") else ():
        if experts.targeted(adapter.config, name):
            targeted[name.rpartition(".")[0]].append(name)

    def resolve(target: str) -> Place | None:
        if not target.endswith(".*"):
            return layout.place(target)
        module, depth = unnested(target.removesuffix(".*"))
        return Place(targeted[module][-1 - depth]) if depth < len(targeted[module]) else None

    found = {entry.target: resolve(entry.target) for entry in adapter.entries}
    strangers = [target for target, place in found.items() if place is None]
    ways = naming.shift(strangers, layout.names, resolve) if strangers else []
    if len(ways) == 1:
        found |= {target: resolve(moved) for target, moved in ways[0].items()}
    places = {target: place for target, place in found.items() if place}
    unplaced = (entry for entry in adapter.entries if entry.target not in places)
    if places and not any(map(checks.changes_something, unplaced)):
        return places, {}
    return places, {t: [way[t] for way in ways] for t in strangers if t not in places}


def _unplaced(strangers: dict[str, list[str]], layout: Layout) -> Iterator[str]:
    for number, (target, meanings) in enumerate(strangers.items()):
        if meanings:
            yield f"{target} is not in the base, and could mean {' or '.join(meanings)}."
            return
        hint = naming.nearest(target, layout.names) if number < _HINTED else ""
        yield f"{target} is not in the base.{hint}"


def _respelt(places: dict[str, Place]) -> Iterator[str]:
    renamed = [t for t, place in places.items() if t != place.parameter and place.is_whole]
    if renamed := [target for target in renamed if not target.endswith(".*")]:
        yield (
            f"Matched {len(renamed)} tensor names that the model spells differently, "
            f"such as {renamed[0]} to {places[renamed[0]].parameter}."
        )


def _bind_entry(binding: Binding, entry: Entry, place: Place) -> Iterator[Bound]:
    """Raises ValueError, with the reason, for an update that does not fit."""
    update, parameter = entry.update, binding.parameter(place.parameter)
    place.require_supported()
    if isinstance(update, Replacement | Shift | Rows):
        _check_values(update, parameter, place)
        yield Bound(entry, place, update)
        return
    if reason := _UNMERGEABLE_KINDS.get(parameter.kind):
        raise ValueError(reason)
    if isinstance(update, OnParameter):
        shares = experts.split(update, place.parameter, parameter, binding.adapter.config)
        for expert, share in enumerate(shares):
            _check_factors(share, parameter, place)
            yield Bound(entry, replace(place, expert=expert if parameter.experts else None), share)
        return
    if parameter.experts and place.expert is None:
        raise ValueError(f"holds {parameter.experts} experts, and the update does not say which")
    if place.expert is not None and place.expert >= parameter.experts:
        raise ValueError(f"is for expert {place.expert}, and the base has {parameter.experts}")
    if isinstance(update, LowRank | Gain):
        _check_factors(update, parameter, place)
    elif not place.is_whole:
        raise ValueError(_FUSED)
    yield Bound(entry, place, update)
    bias = place.parameter.removesuffix("weight") + "bias"
    scales_outputs = isinstance(update, Gain) and update.side == "out"
    if bias in binding.layout.parameters and (scales_outputs or isinstance(update, ThroughPeft)):
        yield Bound(entry, replace(place, parameter=bias), update)


def _check_values(update: Replacement | Shift | Rows, parameter: Parameter, place: Place) -> None:
    wanted = replace(place, flipped=False).shape_within(parameter.shape)
    if isinstance(update, Rows):
        if not all(0 <= index < wanted[0] for index in update.indices):
            raise ValueError(
                f"has {wanted[0]} rows, and token {max(update.indices)} was trained. "
                "Save the adapter with save_embedding_layers=True"
            )
        shape = (wanted[0], *update.values.shape[1:])
    else:
        shape = update.tensor.shape if isinstance(update, Replacement) else update.values.shape
    # Without the model's class there is no telling which shapes may change, so none may.
    if shape != wanted:
        raise ValueError(
            f"has the shape {list(shape)} in the adapter and {list(wanted)} in the base"
        )


def _check_factors(update: LowRank | Gain, parameter: Parameter, place: Place) -> None:
    outputs, inputs = parameter.matrix_shape
    outputs //= place.parts
    if isinstance(update, Gain):
        wanted = outputs if update.side == "out" else inputs
        if len(update.factors) != wanted and parameter.kind != "unknown":
            raise ValueError(
                f"has {len(update.factors)} IA3 factors for {wanted} {update.side}puts"
            )
        if parameter.kind == "unknown" and len(update.factors) not in parameter.shape:
            raise ValueError(f"has {len(update.factors)} IA3 factors for {list(parameter.shape)}")
        return
    if parameter.kind != "unknown" and update.on_embedding != (parameter.kind == "embedding"):
        raise ValueError("is an embedding in only one of the adapter and the base")
    found = (len(update.up), update.down.shape[1])
    if found != (outputs, inputs) and (parameter.kind != "unknown" or found != (inputs, outputs)):
        raise ValueError(
            f"has the shape {list(found)} in the adapter and {[outputs, inputs]} in the base"
        )
