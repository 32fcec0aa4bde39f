"""Have the builder's graphs take a padded batch rightly, or not at all."""

import onnx_ir as ir

from adapterctl.exporters.onnx.builder.taping import Tape


def mind(graph: ir.Graph) -> None:
    """It leaves the graph unsorted."""
    tape, ports = Tape(), {value.name: value for value in graph.inputs}
    mask = ports["attention_mask"]
    _refuse_left(tape, mask)
    start = tape("Neg", tape("Shape", ports["input_ids"], start=1))
    real = tape("Slice", mask, start, tape("Shape", mask, start=1), [1])  # Of the new tokens.
    real = tape("Unsqueeze", real, [2])
    count = tape("ReduceSum", real, [1])
    padded = tape("Equal", tape("ReduceMin", real, keepdims=0), 0)
    for node in graph:
        if node.op_type == "CausalConvWithState":
            _keep_last_real(tape, node, count, padded)
        elif node.op_type == "LinearAttention":
            _hold_state(tape, node, real)
    graph.extend(tape.nodes)


def _refuse_left(tape: Tape, mask: ir.Value) -> None:
    """Attention only counts the mask's ones, so padding on the left would go unseen.

    The mask reaches that count through a look-up, which is out of range if a row starts with 0.
    """
    count = next(node for node in mask.consumers() if node.op_type == "ReduceSum")
    least = tape("ReduceMin", tape("Gather", mask, 0, axis=1), keepdims=0)
    operands = tape("Unsqueeze", mask, [0]), tape("Sub", 1, least)
    count.replace_input_with(0, tape("Gather", *operands, name="pad_on_the_right_not_the_left"))


def _keep_last_real(tape: Tape, convolution: ir.Node, count: ir.Value, padded: ir.Value) -> None:
    """Its state is a row's last inputs, which for a short row are padding.

    Picking others is slow beside one token's work, so it is done only where there is padding.
    """
    (new, _, _, past), present, graph = (
        convolution.inputs,
        convolution.outputs[1],
        convolution.graph,
    )
    assert graph is not None
    assert present.shape is not None
    _, channels, width = present.shape
    assert isinstance(width, int)
    pick, keep = Tape(), Tape()
    places = pick("Expand", pick("Add", count, list(range(width))), [1, channels, 1])
    pick("GatherElements", pick("Concat", past, new, axis=2), places, axis=2)
    keep("Identity", present)
    then, otherwise = pick.branch(f"{present.name}.pick"), keep.branch(f"{present.name}.keep")
    kept = tape("If", padded, then_branch=then, else_branch=otherwise)
    kept.name, kept.type, kept.shape = present.name, present.type, present.shape
    graph.outputs[graph.outputs.index(present)] = kept
    present.name = f"{kept.name}.padded"


def _hold_state(tape: Tape, attention: ir.Node, real: ir.Value) -> None:
    """With no decay and a step of zero, a token of padding leaves the state as it was."""
    for index in (4, 5):
        rate = attention.inputs[index]
        attention.replace_input_with(index, tape("Mul", rate, tape("CastLike", real, rate)))
