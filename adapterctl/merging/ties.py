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


def share(group: list[str], changes: dict[str, list[Change]], embedding: str | None) -> None:
    """Give each member the changes that reached it through the shared tensor in training.

    LoRA wraps one module and so changes only that one. A saved base weight is loaded into the
    shared tensor, and PEFT carries trained tokens from the embedding to whatever is tied to it.
    """
    own = {member: list(changes.get(member, ())) for member in group}
    for giver in group:
        for change in own[giver]:
            if not _spreads(change, from_embedding=giver == embedding):
                continue
            for taker in group:
                if taker != giver and not any(_shields(c, change) for c in own[taker]):
                    changes.setdefault(taker, []).append(change)


def _spreads(change: Change, from_embedding: bool) -> bool:
    update = change.bound.update
    if isinstance(update, Replacement):
        return not update.own_copy
    return isinstance(update, Rows) and from_embedding


def _shields(held: Change, offered: Change) -> bool:
    """Whether a member's own change stands in place of one from a member tied to it."""
    update = held.bound.update
    if held.by is not offered.by or type(update) is not type(offered.bound.update):
        return False
    return isinstance(update, Rows) or (isinstance(update, Replacement) and update.own_copy)
