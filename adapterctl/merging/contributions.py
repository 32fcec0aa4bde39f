"""Prepare each adapter for the merge, and find what stands in its way."""

from dataclasses import dataclass, replace

from adapterctl.adapters import initialisations, methods
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound, bind
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout, Place
from adapterctl.checkpoints.tensors import Float32Array, Tensor
from adapterctl.errors import InputError
from adapterctl.merging import terms
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.changes import Contribution
from adapterctl.outputs.receipts import AdapterRecord
from adapterctl.parallel import Workers


@dataclass(frozen=True, slots=True)
class Ingredient:
    adapter: Adapter
    weight: float = 1.0
    initial: Adapter | None = None  # The adapter before training, where that altered the base.
    mismatch: str | None = (
        None  # How the base differs from its registered one, if that was allowed.
    )

    @property
    def record(self) -> AdapterRecord:
        adapter, initial = self.adapter, self.initial.digest if self.initial else None
        return AdapterRecord(
            adapter.digest,
            adapter.fingerprint,
            self.weight,
            adapter.method,
            initial,
            adapter.version,
        )


def check(base: TrainedBase, ingredient: Ingredient) -> tuple[Binding, list[str]]:
    adapter = ingredient.adapter
    binding = bind(adapter, base.layout)
    problems = [*adapter.obstacles, *adapter.problems, *binding.problems]
    problems += initialisations.problems(adapter, ingredient.initial)
    problems += _blind_ties(base.weights, binding)
    if base.route.trained_on and initialisations.alters_base(adapter):
        problems.append(
            f"{adapter.initialisation} altered the base and it was then quantised, which can't be "
            "redone. Give that saved model as --base, and set init_lora_weights to true."
        )
    return binding, problems


def contribute(
    base: TrainedBase, ingredient: Ingredient, workers: Workers
) -> tuple[Contribution, list[str]]:
    adapter = ingredient.adapter
    binding, problems = check(base, ingredient)
    layers = None
    if not problems and adapter.method in methods.THROUGH_PEFT:
        from adapterctl.adapters import peft_layers

        problems += peft_layers.unknown_fields(adapter.config)
        layers = peft_layers.PeftLayers(binding)
    if not problems:
        binding = as_plain(base.weights, binding, ingredient.initial, workers)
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


def stored_at(base: Checkpoint, layout: Layout) -> dict[Place, Tensor]:
    """The base's tensors by their places, a tied one under each of its names."""
    stored = {layout.places[name]: t for name, t in base.tensors.items() if name in layout.places}
    for alias, source in layout.ties.items():
        if (place := layout.place(alias)) and (origin := layout.place(source)) in stored:
            stored.setdefault(place, stored[origin])
    return stored


def as_plain(
    base: Checkpoint, binding: Binding, initial: Adapter | None, workers: Workers
) -> Binding:
    """The same adapter as updates of the original base, where training altered that."""
    adapter = binding.adapter
    if not initialisations.alters_base(adapter):
        return binding
    stored = stored_at(base, binding.layout)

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
