"""Which of a model's linear layers a new adapter goes on."""

from collections.abc import Collection, Iterable

from adapterctl.errors import some

ALL_LINEAR = "all-linear"

Targets = str | Iterable[str]


def select(layers: Collection[str], targets: Targets, head: str | None) -> list[str]:
    """The layers whose dotted names end in a target. `ALL_LINEAR` is each one but the ``head``.

    Raises ValueError for a target that matches nothing, since that is usually a slip.
    """
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        if target == ALL_LINEAR:
            found = {name for name in layers if name != head}
        else:
            found = {name for name in layers if f".{name}".endswith(f".{target}")}
        if not found:
            known = some(leaves(layers), 20) or "none"
            raise ValueError(f"No linear layer matches {target!r}. The model has {known}.")
        chosen |= found
    if not chosen:
        raise ValueError("Name at least one layer to adapt.")
    return [name for name in layers if name in chosen]


def leaves(layers: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in layers})
