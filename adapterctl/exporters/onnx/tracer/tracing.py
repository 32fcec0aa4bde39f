"""Make a model's graphs with torch.onnx, where onnxruntime-genai's builder lacks its family."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from adapterctl.documents import Json
from adapterctl.exporters.onnx import genai
from adapterctl.exporters.onnx.editing import replace_node
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.templates import DECODER, MODEL, WITH_PAST
from adapterctl.exporters.onnx.tracer import interfaces, whisper
from adapterctl.exporters.onnx.tracer.interfaces import Interface
from adapterctl.exporters.onnx.weights.recipes import Array, Recipe

EXPORTER = "torch.onnx"

Traced = tuple[ir.Model, dict[str, Recipe]]

_OPSET = 20
_HOLDER = "model."  # Before each parameter's name, in a graph traced through `_Flat`.


class _Flat(torch.nn.Module):
    def __init__(self, model: Any, interface: Interface) -> None:
        super().__init__()
        self.model, self.interface = model, interface

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.interface.examples, tensors, strict=True))
        return tuple(self.interface.call(inputs).values())


def trace(
    model: Any, source: Source, parameters: Mapping[str, Array]
) -> tuple[dict[str, Traced], Json | None]:
    """The graphs by file name, and their part of genai_config.json if it can run them."""
    found = interfaces.of(model, source.image_size)
    # A model that can't take these inputs says so here, in seconds.
    outputs = {file: list(each.call(each.examples)) for file, each in found.items()}
    with _quiet():
        made = {n: _trace(model, each, outputs[n], parameters) for n, each in found.items()}
    if whisper.is_whisper(model):
        return made | {WITH_PAST: whisper.with_past(*made[DECODER])}, whisper.settings(model.config)
    inputs = found[MODEL].examples if MODEL in found else {}
    keys = [tensor.shape for name, tensor in inputs.items() if name.endswith((".key", ".value"))]
    if not keys or keys[::2] != keys[1::2]:  # It takes layers that differ, but not keys and values.
        return made, None
    return made, genai.for_traced(
        model.config.get_text_config(), len(keys) // 2, keys[0][1], keys[0][3]
    )


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _trace(
    model: Any, interface: Interface, outputs: list[str], parameters: Mapping[str, Array]
) -> Traced:
    examples, dynamic = interface.examples, torch.export.Dim.DYNAMIC
    program = torch.export.export(
        _Flat(model, interface).eval(),
        tuple(examples.values()),
        dynamic_shapes=(tuple(dict.fromkeys(interface.axes[name], dynamic) for name in examples),),
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    exported = torch.onnx.export(
        program,
        input_names=list(examples),
        output_names=outputs,
        opset_version=_OPSET,
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    traced, graph = exported.model, exported.model.graph
    names = {name: name.removeprefix(_HOLDER) for name in graph.initializers}
    own = [graph.initializers[name] for name, key in names.items() if key in parameters]
    _optimise(traced, own)
    weights = {}
    for value in (value for value in own if value.uses()):
        parameter = names[str(value.name)]
        value.name = parameter if parameter not in graph.initializers else value.name
        weights[str(value.name)] = _as_used(value, Recipe.whole(parameter, parameters[parameter]))
    _name_axes(graph, interface)
    # The metadata has stack traces, with this machine's paths in them.
    passes.ClearMetadataAndDocStringPass()(traced)
    passes.RemoveUnusedNodesPass()(traced)
    return traced, weights


def _optimise(model: ir.Model, weights: list[ir.Value]) -> None:
    """The optimiser sees the weights as inputs, so nothing that it does rests on their values."""
    graph, count = model.graph, len(model.graph.inputs)
    tensors = [weight.const_value for weight in weights]
    for weight in weights:
        graph.initializers.pop(str(weight.name)).const_value = None
        graph.inputs.append(weight)
    onnxscript.optimizer.optimize_ir(model)
    while len(graph.inputs) > count:
        graph.inputs.pop()
    for weight, tensor in zip(weights, tensors, strict=True):
        weight.const_value = tensor
        graph.register_initializer(weight)


def _as_used(weight: ir.Value, recipe: Recipe) -> Recipe:
    """Restate a linear layer as ``MatMul(x, weight)``, the one form that later edits look for."""
    if len(recipe.shape) != 2:
        return recipe
    for node in weight.consumers():
        _split_gemm(node)
    turns = weight.consumers()
    if not all(n.op_type == "Transpose" and n.attributes.get_ints("perm") != (0, 1) for n in turns):
        return recipe
    assert weight.const_value is not None
    recipe = replace(recipe, transposed=True)
    weight.const_value = ir.Tensor(weight.const_value.numpy().T, name=weight.name)
    weight.shape = ir.Shape(recipe.shape)
    for turn in turns:
        turn.outputs[0].replace_all_uses_with(weight)
    for node in weight.consumers():
        _split_gemm(node)
    return recipe


def _split_gemm(node: ir.Node) -> None:
    """ONNX Runtime fuses the pieces again when it loads the graph."""
    settings = node.attributes
    scales = (settings.get_float("alpha", 1.0), settings.get_float("beta", 1.0))
    if node.op_type != "Gemm" or settings.get_int("transA") or scales != (1, 1):
        return
    left, right, *bias = filter(None, node.inputs)
    nodes = []
    if settings.get_int("transB"):
        nodes.append(ir.node("Transpose", [right], {"perm": [1, 0]}))
        right = nodes[-1].outputs[0]
    nodes.append(ir.node("MatMul", [left, right]))
    nodes += [ir.node("Add", [*nodes[-1].outputs, value]) for value in bias]
    replace_node(node, *nodes)


def _name_axes(graph: ir.Graph, interface: Interface) -> None:
    """Inner shapes go: torch worked them out for sizes from 2 up, and a cache starts empty."""
    names: dict[object, str] = {}
    for value in (*graph.inputs, *graph.outputs):
        assert value.shape is not None
        dimensions: list[Any] = list(value.shape)
        for axis, size in enumerate(dimensions):
            if name := interface.axes.get(str(value.name), {}).get(axis):
                names.setdefault(size, name)
            dimensions[axis] = name or (size if isinstance(size, int) else names.get(size))
        value.shape = ir.Shape(dimensions)
    for value in (value for node in graph for value in node.outputs):
        if not value.is_graph_output():
            value.shape = value.type = None
