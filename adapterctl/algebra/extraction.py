"""Turn a fully fine-tuned model into an adapter: factors for its matrices, the rest saved whole."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from adapterctl.adapters.entries import is_saved_module
from adapterctl.adapters.keys import prefixes
from adapterctl.adapters.updates import Replacement
from adapterctl.algebra import comparing
from adapterctl.algebra.fits import Budget, Outcome, Stored
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout, Place, Role, layout_of
from adapterctl.checkpoints.routers import routers
from adapterctl.documents import Json
from adapterctl.errors import InputError, RefusedError, some
from adapterctl.merging.contributions import stored_at
from adapterctl.parallel import Workers

_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
_FACTORED = ("linear", "transposed", "experts", "transposed experts")


def role_fields(model: Checkpoint) -> Json:
    """What an adapter's config says of the class that it goes into."""
    named = model.config.get("architectures")
    name = str(named[0]) if isinstance(named, list) and named else ""
    task = next((task for end, task in _TASKS.items() if name.endswith(end)), None)
    mapping = {"base_model_class": name, "parent_library": "transformers"}
    return {"task_type": task, "auto_mapping": mapping if name and not task else None}


def layouts(model: Checkpoint, base: Checkpoint, role: Role, trust: bool) -> tuple[Layout, Layout]:
    """Of the model and of its base, both in the model's class."""
    unshared = model.tensors.keys() ^ base.tensors.keys()
    own, other = (layout_of(found, role, unshared, trust) for found in (model, base))
    if own.architecture is None:
        raise InputError(
            f"transformers does not know the architecture of {model.label}, so there is no "
            "telling which of its tensors LoRA can update.",
            hint="Pass --trust-remote-code to run its own code." if own.needs_code else "",
        )
    if own.architecture != other.architecture:
        raise RefusedError(
            f"{model.label} is not a fine-tune of {base.label}: "
            f"one is a {own.architecture}, the other a {other.architecture}."
        )
    return own, other


def extract(
    model: Checkpoint,
    base: Checkpoint,
    both: tuple[Layout, Layout],
    has_new_tokens: bool,
    budget: Budget,
    workers: Workers,
) -> Outcome:
    own, layout = both
    after, before, role = stored_at(model, own), stored_at(base, layout), role_fields(model)
    if misfits := list(_misfits(before, after, own, layout)):
        raise RefusedError(f"{model.label} is not a fine-tune of {base.label}.", misfits)
    factored = _factored(before, after, own, layout, role, has_new_tokens)
    rest = [place for place in after if place.parameter not in factored]
    moved = comparing.changed(before, after, rest, workers)
    heads = [place for place in rest if is_saved_module(role, place.parameter)]  # PEFT needs them.
    saved = _saved(after, [*moved, *heads], factored)
    _require_loadable(before, after, saved, layout)
    fits = comparing.factor(before, after, factored, layout, budget, workers)
    outcome = Outcome(fits, [(place.parameter, update) for place, update in saved.items()])
    if not (fits or moved):
        raise InputError(f"{model.label} has the weights of {base.label}, so there is no update.")
    if unplaced := sorted(model.tensors.keys() - own.places.keys() - base.tensors.keys()):
        outcome.notes.append(f"Left out {some(unplaced)}, which {own.architecture} does not load.")
    return outcome


def _misfits(before: Stored, after: Stored, own: Layout, layout: Layout) -> Iterator[str]:
    tuned = {place.parameter for place in after}
    for name in dict.fromkeys(place.parameter for place in before):
        if name not in tuned:
            yield f"It lacks {name}."
    for name, parameter in own.parameters.items():
        if (original := layout.parameters.get(name)) is None:
            yield f"The base has no {name}."
        elif original.shape != parameter.shape and not _is_resized(own, layout, name):
            yield f"{name} is {list(parameter.shape)}, and {list(original.shape)} in the base."
    for place in after.keys() & before.keys():
        shapes = [list(stored[place].shape) for stored in (after, before)]
        implied = [found.parameters[place.parameter].shape for found in (own, layout)]
        if shapes[0] != shapes[1] and implied[0] == implied[1]:
            yield f"{place.parameter} is stored as {shapes[0]}, and as {shapes[1]} in the base."


def _is_resized(own: Layout, layout: Layout, name: str) -> bool:
    """Whether it differs only in its number of tokens or labels."""
    new, old = own.parameters[name], layout.parameters[name]
    rest = [(*p.shape[: new.axis], *p.shape[new.axis + 1 :]) for p in (new, old)]
    return new.sized_by is not None and rest[0] == rest[1]


def _factored(
    before: Stored, after: Stored, own: Layout, layout: Layout, role: Json, has_new_tokens: bool
) -> set[str]:
    """The matrices that PEFT can give LoRA, less those that must be exact.

    Those are routers, heads, and a vocabulary with new tokens. Models reach into their
    convolutions and position tables in ways that PEFT's wrappers don't allow for.
    """
    routing = routers(layout)

    def takes_factors(name: str) -> bool:
        parameter = layout.parameters[name]
        if parameter.shape != own.parameters[name].shape or is_saved_module(role, name):
            return False
        if parameter.experts > 1:  # A class token has three dimensions too.
            return True
        if not name.endswith(".weight") or name in routing:
            return False
        if parameter.sized_by == "vocabulary":
            return not has_new_tokens and parameter.kind in ("embedding", "linear")
        return parameter.kind in _FACTORED and parameter.sized_by is None

    old, new = ({p.parameter for p in stored if not p.unsupported} for stored in (before, after))
    return set(filter(takes_factors, old & new))


def _saved(after: Stored, places: list[Place], factored: set[str]) -> dict[Place, Replacement]:
    """A module is saved whole where PEFT can keep a copy of it; otherwise only the tensor is."""
    members = defaultdict(list)
    for place in after:
        members[place.module].append(place)
    parents = {outer for module in members for outer in prefixes(module)} | {""}
    adapted = {name.rpartition(".")[0] for name in factored}
    saved: dict[Place, Replacement] = {}
    for place in places:
        is_copied = place.module not in parents and place.module not in adapted
        for member in members[place.module] if is_copied else [place]:
            saved[member] = Replacement(after[member], is_copied)
    return saved


def _require_loadable(
    before: Stored, after: Stored, saved: Collection[Place], layout: Layout
) -> None:
    """PEFT's wrapper for LoRA on experts hides their module's other tensors, such as biases."""
    modules = {place.module for place in saved}
    experts = [
        p for p in after if p.module in modules and layout.parameters[p.parameter].experts > 1
    ]
    wrapped = {p.module for p in experts if p not in before or not before[p].equals(after[p])}
    if stuck := {p.parameter for p in saved if not p.is_whole or p.module in wrapped}:
        raise RefusedError(
            "A PEFT adapter can't hold all that changed.",
            [f"{name} is fused with other tensors, and takes no LoRA." for name in sorted(stuck)],
        )


def resized(own: Layout, layout: Layout) -> list[str]:
    """A note for whoever loads the adapter with PEFT alone."""
    if not own.embedding:
        return []
    new, old = (found.parameters[own.embedding].shape[0] for found in (own, layout))
    note = f"It has {new:,} tokens, not {old:,}. Call resize_token_embeddings({new}) before PEFT."
    return [note] if new != old else []
