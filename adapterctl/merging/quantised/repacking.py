"""Turn the steps of a float merge into those of a quantised output."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from adapterctl.checkpoints import bitsandbytes as bnb
from adapterctl.checkpoints.bitsandbytes import Packed, Scheme
from adapterctl.checkpoints.tensors import Float32Array
from adapterctl.documents import Json
from adapterctl.merging import terms
from adapterctl.merging.bases import TrainedBase
from adapterctl.merging.quantised import decoding
from adapterctl.merging.quantised.packing import PackedStep, named
from adapterctl.merging.steps import Step

_SKIPS = "llm_int8_skip_modules"


def repack(
    trained: TrainedBase, steps: Mapping[str, Step], scheme: Scheme
) -> tuple[dict[str, Step], dict[str, PackedStep]]:
    """A weight that an adapter saved whole, such as a head, stays a float."""
    plain, packed = {}, {}
    for name, step in steps.items():
        grid = trained.grids.get(step.base_name or "")
        if grid is None or step.base_name is None:
            plain[name] = step
            continue
        same = trained.route.trained_on is not None and grid.like.scheme == scheme
        if same and step.is_copy and not grid.like.is_outline:
            parts = zip(
                named(name, grid.like).items(), named(step.base_name, grid.like), strict=True
            )
            plain |= {new: Step(new, tensor.dtype, tensor, old) for (new, tensor), old in parts}
            continue
        like = grid.like if same else Packed.outline(scheme, grid.like.shape, grid.like.dtype)
        turned = _transposed(step) if grid.transposed else step
        packed[name] = PackedStep(turned, like, grid if same else None, trained.route.fresh_scales)
    return plain, packed


def _transposed(step: Step) -> Step:
    def turned(
        function: Callable[[Float32Array], Float32Array],
    ) -> Callable[[Float32Array], Float32Array]:
        return lambda values: function(values.T).T

    return replace(
        step,
        source=decoding.transposed(step.source),
        terms=tuple(map(terms.transpose, step.terms)),
        rewrites=tuple(replace(r, function=turned(r.function)) for r in step.rewrites),
    )


def declaration(trained: TrainedBase, steps: Mapping[str, Step], scheme: Scheme) -> Json:
    """The output's quantization_config, given the steps of the float merge."""
    layout, found = trained.layout, trained.stored.config.get(bnb.CONFIG_KEY)
    before: Json = found if isinstance(found, dict) else {}
    same = before and scheme == trained.route.trained_on
    config = dict(before) if same else scheme.as_config(trained.weights.dtype)
    bases = {step.base_name for step in steps.values()}
    quantised = {
        place.parameter for n in trained.grids.keys() & bases if (place := layout.place(n))
    }
    floats = [name for name in layout.parameters if name not in quantised]
    linear = [name for name in floats if layout.parameters[name].kind in ("linear", "transposed")]
    modules = [name.removesuffix(".weight") for name in linear]
    # A list replaces transformers' own, so it has to be complete. Some are regular expressions.
    if isinstance(skips := before.get(_SKIPS), list):
        new = [m for m in modules if not any(_covers(str(skip), m) for skip in skips)]
        config[_SKIPS] = [*skips, *new]
    elif any(layout.parameters[name].quantised for name in linear):
        config[_SKIPS] = modules
    return config


def _covers(skip: str, module: str) -> bool:
    """As transformers reads a plain name: "layers.1" covers "layers.1.mlp", not "layers.11.mlp"."""
    return module.startswith(f"{skip}.") or module.endswith(skip)
