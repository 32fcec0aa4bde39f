"""Find what an adapter's config says was trained, and its file lacks.

PEFT warns of a missing LoRA module and runs without it, so a part of an adapter passes for all.
"""

import re
from collections.abc import Iterator

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.entries import is_saved_module
from adapterctl.adapters.naming import by_depth
from adapterctl.adapters.patterns import Names
from adapterctl.adapters.updates import Gain, LowRank, Replacement, ThroughPeft
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.documents import Json
from adapterctl.errors import count, some

_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def problems(adapter: Adapter, layout: Layout, places: dict[str, Place]) -> list[str]:
    """``places`` has the place of each of the adapter's targets that trained."""
    found = []
    if modules := sorted(_unadapted(adapter, layout, places), key=by_depth):
        found.append(
            f"Its config targets {count(len(modules), 'module')} that it has no tensors for: "
            f"{some(modules)}. The save is incomplete, as one rank's share of a pipeline is, or "
            "this base has more layers than its own. If they were left out on purpose, say so in "
            "its config, with exclude_modules or layers_to_transform."
        )
    if modules := list(_unsaved(adapter, layout, places)):
        found.append(
            f"Its modules_to_save has {some(modules)}, but it has no tensors for that, so a part "
            "of its training is lost. Save it again, or take that name out of its config."
        )
    return found


def _stack(name: str) -> str | None:
    """What comes before the number of its block."""
    return name[: found.start()] if (found := _NUMBER.search(name)) else None


def _unadapted(adapter: Adapter, layout: Layout, places: dict[str, Place]) -> Iterator[str]:
    """Only in stacks of blocks that it adapts: its own model may have had no vision tower."""
    config = adapter.config
    targets, excluded = Names(config.get("target_modules")), Names(config.get("exclude_modules"))
    adapted = [
        e.target for e in adapter.entries if isinstance(e.update, LowRank | Gain | ThroughPeft)
    ]
    stacks = {
        _stack(places[target].parameter): _stack(target) for target in adapted if target in places
    }
    for name, place in _without_tensors(layout, set(places.values())):
        if (stack := stacks.get(_stack(place.parameter))) is None or (own := _stack(name)) is None:
            continue
        module = Place(name).module
        spellings = (module, stack + module.removeprefix(own))
        if (
            all(spelt in targets and spelt not in excluded for spelt in spellings)
            and _in_chosen_layer(config, name)
            and not is_saved_module(config, name)
        ):
            yield spellings[1]


def _without_tensors(layout: Layout, held: set[Place]) -> Iterator[tuple[str, Place]]:
    """The layers that nothing updates, and the experts whose siblings alone have updates."""
    spoken_for = {*(place.parameter for place in held), *layout.ties, *layout.ties.values()}
    for name, parameter in layout.parameters.items():
        if parameter.kind in ("linear", "transposed") and name not in spoken_for:
            yield name, Place(name)
    by_expert = {place.parameter for place in held if place.expert is not None}
    for name, place in layout.places.items():
        if place.expert is not None and place.parameter in by_expert and place not in held:
            yield name, place


def _in_chosen_layer(config: Json, name: str) -> bool:
    """PEFT's versions differ on which number of a name is the layer's, so all must be chosen."""
    chosen = config.get("layers_to_transform")
    numbers = {int(number) for number in _NUMBER.findall(name)}
    return chosen in (None, []) or numbers <= set(chosen if isinstance(chosen, list) else [chosen])


def _unsaved(adapter: Adapter, layout: Layout, places: dict[str, Place]) -> Iterator[str]:
    """A head that the base lacks too is left to the merge, which knows what the output needs."""
    saved = {e.target for e in adapter.entries if isinstance(e.update, Replacement)}
    saved |= {places[target].parameter for target in saved}
    saved |= {name for tie in layout.ties.items() if saved & set(tie) for name in tie}
    for module in adapter.config.get("modules_to_save") or ():
        in_base = any(f".{module}." in f".{name}" for name in (*layout.places, *layout.ties))
        if in_base and not any(f"{module}." in name for name in saved):
            yield module
