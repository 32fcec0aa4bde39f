"""Refuse an ONNX export that can't succeed, before the base's weights are downloaded or read."""

from collections.abc import Callable
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.api import inputs, outlines
from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.configs import saved_class
from adapterctl.checkpoints.layout import Role
from adapterctl.errors import InputError, UsageError
from adapterctl.exporters.onnx import folders, obstacles, rehearsals
from adapterctl.merging.bases import TrainedBase, as_trained
from adapterctl.merging.quantised.route import Quantisation


@dataclass(frozen=True, slots=True)
class Form:
    dtype: str
    bits: int | None
    swappable: bool


def foresee(
    base: Location | None,
    flags: Quantisation,
    form: Form,
    announce: Callable[[str], None],
    adapters: list[Adapter],
) -> None:
    """Judge the base by its outline, and try the exporter on a shallow copy of it."""
    named = [base] if base else inputs.named_bases(adapters)
    if len(named) != 1:
        return
    [location] = named
    try:
        found = (
            outlines.outline(location) if isinstance(location, str) else open_checkpoint(location)
        )
        trained = trained_base(found, adapters, flags)
    except (InputError, UsageError):  # Opening it in earnest says what is wrong, or gets further.
        return
    problems = of_form(trained, adapters, flags, form)
    folders.refuse(trained, adapters, problems or rehearsals.obstacles(trained, announce))


def trained_base(base: Checkpoint, adapters: list[Adapter], flags: Quantisation) -> TrainedBase:
    return as_trained(base, adapters, flags, False, Role(model_class=saved_class(base.config)))


def of_form(
    trained: TrainedBase, adapters: list[Adapter], flags: Quantisation, form: Form
) -> list[str]:
    """The obstacles that configs and headers show."""
    guessing_base = flags.trained_on is None and CONFIG_KEY not in trained.stored.config
    unshared = obstacles.of_sharing(adapters, guessing_base) if form.swappable else []
    return obstacles.of_export(trained, adapters, form.swappable, bool(form.bits)) + unshared
