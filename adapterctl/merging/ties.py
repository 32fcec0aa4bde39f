"""Weights that a model shares between modules, such as its embedding and its head."""

from collections import defaultdict
from collections.abc import Mapping

from adapterctl.adapters.updates import Replacement, Rows
from adapterctl.checkpoints.layout import Layout
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.merging.changes import Change


def groups(layout: Layout, stored: Mapping[str, Tensor]) -> list[list[str]]:
    """The parameters that loading ties. ``stored`` has those that are in the checkpoint.

    transformers leaves two apart when both are stored and they differ, as in FLAN-T5.
    """
    found = defaultdict(list)
    for alias, source in layout.ties.items():
        if not (alias in stored and source in stored) or stored[alias].equals(stored[source]):
            found[source].append(alias)
    return [[source, *aliases] for source, aliases in found.items()]


def share(layout: Layout, tied: list[list[str]], changes: dict[str, list[Change]]) -> None:
    """Give each weight the changes that reached it through another one in training.

    LoRA wraps one module and so changes only that one. A saved base weight is loaded into the
    shared tensor. PEFT carries trained tokens from the embedding to every weight that the class
    declares tied to it, even one that loading left apart.
    """
    own = {name: list(found) for name, found in changes.items()}
    source = layout.ties.get(layout.embedding or "", layout.embedding)
    declared = [n for n in layout.parameters if source in (n, layout.ties.get(n))]
    for giver, given in own.items():
        for change in given:
            update = change.bound.update
            takers = declared if isinstance(update, Rows) and giver == layout.embedding else []
            if isinstance(update, Replacement) and not update.own_copy:
                takers = next((group for group in tied if giver in group), [])
            for taker in takers:
                if taker != giver and not any(_shields(c, change) for c in own.get(taker, ())):
                    changes.setdefault(taker, []).append(change)


def _shields(held: Change, offered: Change) -> bool:
    """Whether a member's own change stands in place of one from a member tied to it."""
    update = held.bound.update
    if held.by is not offered.by or type(update) is not type(offered.bound.update):
        return False
    return isinstance(update, Rows) or (isinstance(update, Replacement) and update.own_copy)
