"""Edit a traced graph: add LoRA inputs, quantise, share tied weights, and point at the data."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from adapterctl.checkpoints.tensors import Shape, byte_count
from adapterctl.exporters.onnx.swapping import SEAL, factor_names
from adapterctl.exporters.onnx.templates import Edits, Graph
from adapterctl.exporters.onnx.weights.quantising import DELICATE
from adapterctl.exporters.onnx.weights.recipes import BLOCK_SIZE, DATA, Recipe, offsets

QUANTISED = "adapterctl.quantized"
"""The key, in a graph's metadata, of the parameters that were quantised."""

_TYPES = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "U8": ir.DataType.UINT8}
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy_level, as onnxruntime-genai sets it for processors.


def apply(graphs: dict[str, Graph], edits: Edits) -> dict[str, Graph]:
    made = {}
    for file, graph in graphs.items():
        model = ir.from_proto(onnx.ModelProto.FromString(graph.model))
        weights = dict(graph.weights)
        if edits.seal:
            model.graph.inputs.append(_declare(model.graph, edits.seal, "F32", SEAL.shape))
            for site in graph.sites:
                _add_factors(model.graph, site, weights[site])
        inputs = [name for name in edits.inputs if name in weights]
        model.graph.inputs.extend(model.graph.initializers[name] for name in inputs)
        if edits.bits:
            _quantise(model, weights, [s for s in graph.sites if s not in inputs], edits.bits)
        weights = {name: recipe.under(edits.ties) for name, recipe in weights.items()}
        _share(model.graph, weights, inputs)
        made[file] = model, weights
    starts = offsets(recipe for _, weights in made.values() for recipe in weights.values())
    return {file: without_weights(*each, starts) for file, each in made.items()}


def without_weights(
    model: ir.Model, weights: dict[str, Recipe], starts: dict[Recipe, int] | None = None
) -> Graph:
    """Serialise a model, with each weight as a place in the data file."""
    for name, recipe in weights.items():
        at = starts[recipe] if starts else 0
        for key, (dtype, shape) in zip(_stored_names(name, recipe), recipe.tensors, strict=True):
            length = byte_count(dtype, shape)
            model.graph.initializers[key].const_value = ir.ExternalTensor(
                DATA, at, length, _TYPES[dtype], shape=ir.Shape(shape), name=key
            )
            at += length
    sites = [name for name in weights if _is_site(model.graph.initializers[name])]
    return Graph(ir.to_proto(model).SerializeToString(), weights, sites)


def replace_node(old: ir.Node, *new: ir.Node) -> None:
    """The last new node's outputs take the place, and the names, of the old one's."""
    assert old.graph is not None
    ir.convenience.replace_nodes_and_values(
        old.graph, old, [old], new, old.outputs, new[-1].outputs
    )


def _stored_names(name: str, recipe: Recipe) -> list[str]:
    return [name, f"{name}.scales"] if recipe.bits else [name]


def _is_site(weight: ir.Value) -> bool:
    """Whether all that it does is multiply from the right, or give rows to look up."""
    roles = {(n.op_type, index, n.attributes.get_int("axis", 0)) for n, index in weight.uses()}
    is_matrix = weight.shape is not None and len(weight.shape) == 2
    return is_matrix and roles in ({("MatMul", 1, 0)}, {("Gather", 0, 0)})


def _declare(graph: ir.Graph, name: str, dtype: str, shape: Shape) -> ir.Value:
    """An initialiser that is empty, or whose bytes `without_weights` will point at."""
    tensor = ir.Tensor(np.broadcast_to(np.zeros((), _TYPES[dtype].numpy()), shape), name=name)
    graph.register_initializer(value := ir.val(name, _TYPES[dtype], shape, const_value=tensor))
    return value


def _add_factors(graph: ir.Graph, site: str, recipe: Recipe) -> None:
    """``x @ W + x @ A @ B``. An input with an initialiser is optional, and rank 0 adds zeros."""
    weight, (inputs, outputs), rank = graph.initializers[site], recipe.shape, f"{site}.rank"
    name_a, name_b = factor_names(site)
    a = _declare(graph, name_a, recipe.dtype, (inputs, 0))
    b = _declare(graph, name_b, recipe.dtype, (0, outputs))
    a.shape, b.shape = ir.Shape([inputs, rank]), ir.Shape([rank, outputs])
    graph.inputs.extend([a, b])
    for node in weight.consumers():
        plain = ir.node(node.op_type, node.inputs, name=node.name)
        down = ir.node(node.op_type, [a if value is weight else value for value in node.inputs])
        up = ir.node("MatMul", [*down.outputs, b])
        replace_node(node, plain, down, up, ir.node("Add", [*plain.outputs, *up.outputs]))


def _quantise(model: ir.Model, weights: dict[str, Recipe], sites: list[str], bits: int) -> None:
    graph = model.graph
    for site in sites:
        nodes, (inputs, outputs) = graph.initializers[site].consumers(), weights[site].shape
        # A table stays as it is. So does a head with a few labels, where there is nothing to save.
        if (
            nodes[0].op_type != "MatMul"
            or min(inputs, outputs) < BLOCK_SIZE
            or DELICATE.search(site)
        ):
            continue
        values = _pack(graph, weights, site, bits)
        settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": BLOCK_SIZE}
        settings["accuracy_level"] = _INT8_ARITHMETIC
        for node in nodes:
            operands = [node.inputs[0], *values]
            replace_node(node, ir.node("MatMulNBits", operands, settings, domain="com.microsoft"))
    for node in [node for node in graph if node.op_type == "MoE"]:
        rows, router, first, first_bias, second, second_bias, *_ = *node.inputs, None
        up, down = (_pack(graph, weights, str(v and v.name), bits) for v in (first, second))
        options: dict[str, Any] = {
            "expert_weight_bits": bits,
            "block_size": BLOCK_SIZE,
            **node.attributes,
        }
        options["accuracy_level"] = _INT8_ARITHMETIC
        operands = [rows, router, *up, first_bias, *down, second_bias]
        replace_node(node, ir.node("QMoE", operands, options, domain="com.microsoft"))
    done = (part.parameter for recipe in weights.values() if recipe.bits for part in recipe.parts)
    graph.opset_imports["com.microsoft"] = 1
    model.metadata_props[QUANTISED] = " ".join(dict.fromkeys(done))


def _pack(graph: ir.Graph, weights: dict[str, Recipe], name: str, bits: int) -> list[ir.Value]:
    """Put a weight's codes and scales in its place."""
    weights[name] = recipe = replace(weights[name], bits=bits)
    del graph.initializers[name]
    stored = zip(_stored_names(name, recipe), recipe.tensors, strict=True)
    return [_declare(graph, key, *tensor) for key, tensor in stored]


def _share(graph: ir.Graph, weights: dict[str, Recipe], inputs: list[str]) -> None:
    """Store a tied head once, as the embedding. The runtime transposes it on loading."""
    fixed = {recipe: name for name, recipe in weights.items() if name not in inputs}
    for name, recipe in list(weights.items()):
        table = fixed.get(replace(recipe, transposed=False))
        if table and recipe.transposed and not recipe.bits and name not in inputs:
            turn = ir.node("Transpose", [graph.initializers[table]], {"perm": [1, 0]})
            graph.insert_before(graph[0], turn)
            graph.initializers.pop(name).replace_all_uses_with(turn.outputs[0])
            del weights[name]
