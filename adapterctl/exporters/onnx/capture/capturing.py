"""Have an exporter make a model's graphs, and keep all of them but the weights. Slow to import."""

import contextlib
import io

import torch

from adapterctl.checkpoints.architectures import quietly
from adapterctl.documents import Json
from adapterctl.errors import AdapterctlError, InputError
from adapterctl.exporters.onnx import editing
from adapterctl.exporters.onnx.builder import building
from adapterctl.exporters.onnx.capture import mapping, standins
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.templates import MODEL, Template
from adapterctl.parallel import Workers

_NO_MEMORY = "DefaultCPUAllocator"  # torch says so in a plain RuntimeError.


def capture(source: Source, dtype: str, workers: Workers) -> Template:
    chatter = io.StringIO()  # The builder prints each layer, and torch any graph that it gives up.
    try:
        with (
            quietly(),
            contextlib.redirect_stdout(chatter),
            contextlib.redirect_stderr(chatter),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            return _capture(source, dtype, workers)
    except (AdapterctlError, MemoryError, OSError):
        raise
    except Exception as error:  # A model's own code, and either exporter, can raise anything.
        cause = error.__cause__ or error
        if isinstance(cause, MemoryError) or _NO_MEMORY in str(cause):  # No fault of the model's.
            raise MemoryError from error
        raise InputError(
            f"{source.architecture} can't be traced to ONNX.",
            [f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"],
            "`adapterctl merge` writes it as a checkpoint.",
        ) from error


def _capture(source: Source, dtype: str, workers: Workers) -> Template:
    model = standins.build(source, dtype)
    parameters = standins.values_of(model, source)
    genai: Json | None
    if (gap := building.gap(model)) is None:
        exporter, (built, genai) = building.EXPORTER, building.build(model, dtype)
        made = {MODEL: (built, mapping.discover(built.graph, parameters, source.experts))}
    elif source.experts:
        raise InputError(f"{source.architecture} is a mixture of experts, and {gap}.")
    else:
        from adapterctl.exporters.onnx.tracer import tracing

        exporter, (made, genai) = tracing.EXPORTER, tracing.trace(model, source, parameters)
    for built, weights in made.values():
        mapping.prove(built.graph, weights, parameters, workers)
        mapping.enlarge(built.graph, weights, source.shapes)
    return Template(
        exporter, {n: editing.without_weights(*each) for n, each in made.items()}, genai
    )
