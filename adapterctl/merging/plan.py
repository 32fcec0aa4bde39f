"""Decide everything about a merge, and find every structural problem, before a byte is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from adapterctl.adapters import checks
from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints import sharding
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.headers import Shaped
from adapterctl.checkpoints.layout import Layout
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.documents import Json
from adapterctl.errors import InputError, some
from adapterctl.merging import companions, configs
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.changes import Contribution
from adapterctl.merging.contributions import Ingredient, contribute
from adapterctl.merging.inventory import Inventory, take_inventory
from adapterctl.merging.quantised import repacking
from adapterctl.merging.quantised.packing import PackedStep
from adapterctl.merging.steps import Step
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class MergePlan:
    trained: TrainedBase
    base: Checkpoint  # The form of it that the steps name, and that an undo gives back.
    ingredients: Sequence[Ingredient]
    dtype: str
    steps: dict[str, Step]  # By output name.
    packed: dict[str, PackedStep]  # Each makes all the tensors of one quantised weight.
    sharding: sharding.Sharding
    config: Json  # The output's.
    files: companions.Files
    prefix: str  # What the output puts before the base's tensor names.
    repairs: list[str]
    notes: list[str]

    @property
    def undo_obstacle(self) -> str | None:
        route, order = self.trained.route, list(FLOAT_NAMES)
        if route.output:
            same = route.packed and route.output == route.trained_on
            return None if same else f"{route.output} is not the format that the base is stored in"
        if order.index(self.dtype) < order.index(self.base.dtype):
            return f"{FLOAT_NAMES[self.dtype]} is narrower than {FLOAT_NAMES[self.base.dtype]}"
        return None


def plan_merge(
    trained: TrainedBase,
    ingredients: Sequence[Ingredient],
    workers: Workers,
    *,
    dtype: str | None = None,
    max_shard_size: int | None = None,
) -> MergePlan:
    layout, route, base = trained.layout, trained.route, trained.weights
    dtype = dtype or base.dtype
    adapters = [ingredient.adapter for ingredient in ingredients]
    inventory, repairs = _inventory(trained, ingredients, dtype, workers)
    saved = next((adapter.model_config for adapter in adapters if adapter.model_config), {})
    untie = inventory.untied and layout.flag_unties
    config = configs.edited_config(base, inventory, dtype, untie, saved)
    steps = inventory.steps
    packed: dict[str, PackedStep] = {}
    if route.output:
        base = trained.stored
        steps, packed = repacking.repack(trained, steps, route.output)
        config[bnb.CONFIG_KEY] = repacking.declaration(trained, inventory.steps, route.output)
    files, file_notes = companions.output_files(base, adapters, config)
    tensors: dict[str, Shaped] = {}
    for name in (*inventory.steps, *steps):  # In the base's order, each weight's parts together.
        tensors |= packed[name].parts if name in packed else {name: steps[name]}
    if max_shard_size is None:
        shards = sharding.like(base, tensors, inventory.prefix)
    else:
        shards = sharding.by_size(base, tensors, max_shard_size)
    notes = [
        *filter(None, [route.note, *map(checks.idle_factors, adapters)]),
        *_notes(base, layout, inventory),
        *file_notes,
    ]
    return MergePlan(
        trained,
        base,
        ingredients,
        dtype,
        steps,
        packed,
        shards,
        config,
        files,
        inventory.prefix,
        repairs,
        notes,
    )


def _inventory(
    trained: TrainedBase, ingredients: Sequence[Ingredient], dtype: str, workers: Workers
) -> tuple[Inventory, list[str]]:
    """The float merge, and the repairs that it took. Raises one error for every problem."""
    base, layout = trained.weights, trained.layout
    problems, repairs, contributions = [], [], []
    for ingredient in ingredients:
        contribution, found = contribute(trained, ingredient, workers)
        which = f"{ingredient.adapter.label}: " if len(ingredients) > 1 else ""
        problems += [which + problem for problem in found]
        repairs += [
            which + note for note in ingredient.adapter.repairs + contribution.binding.repairs
        ]
        contributions.append(contribution)
    inventory = Inventory() if problems else take_inventory(base, layout, contributions, dtype)
    problems += inventory.problems
    steps = inventory.steps.values()
    changes = any(s.is_updated or s.rows or not s.base_name for s in steps)
    if ingredients and not (problems or changes):
        problems.append(checks.IDLE)
    if problems:
        labels = some(ingredient.adapter.label for ingredient in ingredients)
        raise InputError(
            f"Can't merge {labels} into {base.label}.", problems, _hint(layout, contributions)
        )
    return inventory, repairs


def _hint(layout: Layout, contributions: list[Contribution]) -> str:
    if layout.needs_code:
        return "The model's class is in its own code, which runs only with --trust-remote-code."
    if any(contribution.binding.problems for contribution in contributions):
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
