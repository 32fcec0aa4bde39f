"""Decide everything about a merge, and find every structural problem, before a byte is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adapterctl.adapters import initialisations, methods
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound, bind, shared_layout
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints import sharding
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout
from adapterctl.checkpoints.tensors import FLOAT_NAMES, Float32Array
from adapterctl.errors import InputError, some
from adapterctl.merging import companions, terms
from adapterctl.merging.changes import Contribution
from adapterctl.merging.inventory import Inventory, take_inventory
from adapterctl.merging.steps import Step
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class Ingredient:
    adapter: Adapter
    weight: float = 1.0
    initial: Adapter | None = None  # The adapter before training, where that altered the base.


@dataclass(frozen=True, slots=True)
class MergePlan:
    base: Checkpoint
    ingredients: Sequence[Ingredient]
    dtype: str
    steps: dict[str, Step]  # By output name.
    sharding: sharding.Sharding
    files: companions.Files
    prefix: str  # What the output puts before the base's tensor names.
    repairs: list[str]
    notes: list[str]


def plan_merge(
    base: Checkpoint,
    ingredients: Sequence[Ingredient],
    workers: Workers,
    *,
    dtype: str | None = None,
    max_shard_size: int | None = None,
    trust_remote_code: bool = False,
) -> MergePlan:
    dtype = dtype or base.dtype
    adapters = [ingredient.adapter for ingredient in ingredients]
    layout = shared_layout(base, adapters, trust_remote_code)
    problems, repairs, contributions = _quantisation(base), [], []
    for ingredient in ingredients:
        contribution, found = _contribute(base, layout, ingredient, workers, sound=not problems)
        which = f"{ingredient.adapter.label}: " if len(ingredients) > 1 else ""
        problems += [which + problem for problem in found]
        repairs += [
            which + note for note in ingredient.adapter.repairs + contribution.binding.repairs
        ]
        contributions.append(contribution)
    inventory = Inventory() if problems else take_inventory(base, layout, contributions, dtype)
    problems += inventory.problems
    steps = inventory.steps
    if not problems and not any(s.is_updated or s.rows or not s.base_name for s in steps.values()):
        problems.append("It changes nothing: the tensors that it saved equal the base's.")
    if problems:
        labels = some(adapter.label for adapter in adapters)
        raise InputError(
            f"Can't merge {labels} into {base.label}.", problems, _hint(layout, problems)
        )
    labels_saved = next((adapter.labels for adapter in adapters if adapter.labels), None)
    untie = inventory.untied and layout.flag_unties
    config = companions.edited_config(base, inventory, dtype, untie, labels_saved)
    files, file_notes = companions.output_files(base, adapters, config)
    if max_shard_size is None:
        shards = sharding.like(base, steps, inventory.prefix)
    else:
        shards = sharding.by_size(base, steps, max_shard_size)
    notes = _notes(base, layout, inventory) + file_notes
    return MergePlan(
        base, ingredients, dtype, steps, shards, files, inventory.prefix, repairs, notes
    )


def _quantisation(base: Checkpoint) -> list[str]:
    sections = (base.config, base.config.get("text_config") or {})
    keys = ("quantization_config", "quantization")  # transformers', and mlx-lm's
    found = next((s[key] for s in sections for key in keys if isinstance(s.get(key), dict)), None)
    if found is None:
        return []
    return [
        f"The base is quantised ({found.get('quant_method', 'mlx')}), and nothing can be added to "
        "packed weights. Give the 16-bit model that it was made from as --base."
    ]


def _contribute(
    base: Checkpoint, layout: Layout, ingredient: Ingredient, workers: Workers, sound: bool
) -> tuple[Contribution, list[str]]:
    adapter = ingredient.adapter
    binding = bind(adapter, layout) if sound else Binding(adapter, layout, [])
    problems = [*adapter.obstacles, *adapter.problems, *binding.problems]
    problems += initialisations.problems(adapter, ingredient.initial)
    problems += _blind_ties(base, binding)
    layers = None
    if sound and not problems and adapter.method in methods.THROUGH_PEFT:
        from adapterctl.adapters import peft_layers

        problems += peft_layers.unknown_fields(adapter.config)
        layers = peft_layers.PeftLayers(binding)
    if sound and not problems and initialisations.alters_base(adapter):
        binding = _as_plain(base, binding, ingredient.initial, workers)
    return Contribution(binding, ingredient.weight, layers), problems


def _blind_ties(base: Checkpoint, binding: Binding) -> list[str]:
    """Without the model's class, there is no telling what else changes with the vocabulary."""
    if binding.layout.architecture or base.config.get("tie_word_embeddings") is False:
        return []
    rows = base.config.get("vocab_size")
    return [
        f"{name} may be tied to another weight, which only the model's class can tell."
        for name in dict.fromkeys(bound.place.parameter for bound in binding.bound)
        if base.tensors[name].shape[:1] == (rows,)
    ]


def _as_plain(
    base: Checkpoint, binding: Binding, initial: Adapter | None, workers: Workers
) -> Binding:
    adapter, layout = binding.adapter, binding.layout
    stored = {layout.places[name]: t for name, t in base.tensors.items() if name in layout.places}
    for alias, source in layout.ties.items():
        if (place := layout.place(alias)) and (origin := layout.place(source)) in stored:
            stored.setdefault(place, stored[origin])

    def convert(bound: Bound) -> Bound:
        update = bound.update
        if not isinstance(update, LowRank) or update.on_embedding:  # Embeddings start at zero.
            return bound

        def weight() -> Float32Array:
            if bound.place not in stored:
                raise InputError(f"Can't recompute how {bound.entry.module} started: it is fused.")
            values = stored[bound.place].values()
            matrix = values.reshape(len(values), -1)
            parameter = binding.parameter(bound.place.parameter)
            return matrix.T if terms.is_transposed(adapter, update, parameter) else matrix

        return replace(bound, update=initialisations.as_plain(adapter, update, initial, weight))

    note = f"Converted it from {adapter.initialisation} to plain LoRA of twice the rank."
    bound = list(workers.map(convert, binding.bound))
    return replace(binding, bound=bound, repairs=[*binding.repairs, note])


def _hint(layout: Layout, problems: list[str]) -> str:
    if layout.needs_code:
        return "The model's class is in its own code, which runs only with --trust-remote-code."
    if any("in the base" in problem for problem in problems):
        return "If it was trained on another model, give that one as --base."
    return ""


def _notes(base: Checkpoint, layout: Layout, inventory: Inventory) -> list[str]:
    notes = []
    if inventory.architecture:
        notes.append(f"The output is a {inventory.architecture}.")
    if inventory.untied:
        notes.append("Wrote tied weights apart, because the adapter changes them differently.")
    if inventory.untied and not layout.flag_unties:
        notes.append("This family's config can't say so. transformers 5 sees it; others may not.")
    if inventory.prefix:
        notes.append(f"Put {inventory.prefix!r} before the base's tensor names, as its head needs.")
    if layout.architecture is None:
        notes.append("transformers does not know this architecture, so names were matched exactly.")
    if base.left_out:
        notes.append(f"Left out the base's {some(base.left_out)}.")
    return notes


def is_narrowing(plan: MergePlan) -> bool:
    """Whether the output has fewer bits of precision than the base, so that no undo can exist."""
    order = list(FLOAT_NAMES)
    return order.index(plan.dtype) < order.index(plan.base.dtype)
