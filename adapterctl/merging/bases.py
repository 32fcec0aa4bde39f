"""The base as the adapters were trained on it: its layout, and its weights as floats."""

from collections.abc import Sequence
from dataclasses import dataclass

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import shared_layout
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Layout, Role, layout_of
from adapterctl.merging.quantised import views
from adapterctl.merging.quantised.route import Quantisation, Route, choose


@dataclass(frozen=True, slots=True)
class TrainedBase:
    stored: Checkpoint
    weights: Checkpoint  # `stored` itself, unless training saw it quantised.
    layout: Layout
    route: Route
    grids: dict[str, views.Grid]  # The weights that are quantised, in training or in the output.


def as_trained(
    stored: Checkpoint,
    adapters: Sequence[Adapter],
    flags: Quantisation,
    trust_remote_code: bool,
    role: Role | None = None,
) -> TrainedBase:
    """``role`` picks the model's class, where there is no adapter to."""
    route = choose(stored, adapters, flags)
    # The layout needs the weights' names, and which way round they go needs the layout.
    named = views.view(stored, views.stored_grids(route.packed, None)) if route.packed else stored
    if role and not adapters:
        layout = layout_of(named, role, (), trust_remote_code)
    else:
        layout = shared_layout(named, list(adapters), trust_remote_code)
    grids = views.stored_grids(route.packed, layout)
    if not route.packed and (scheme := route.trained_on or route.output):
        grids = {
            name: views.computed_grid(name, stored.tensors[name], scheme, layout.is_conv1d(name))
            for name in views.quantisable(stored, layout)
        }
    weights = views.view(stored, grids) if route.trained_on else stored
    return TrainedBase(stored, weights, layout, route, grids)
