"""Write a few nodes as a formula."""

from typing import Any

import onnx_ir as ir


class Tape(ir.tape.Tape):
    def __call__(self, kind: str, *operands: Any, name: str | None = None, **settings: Any) -> Any:
        """Add a node. An operand that is no value of the graph's becomes a constant."""
        inputs = [
            each if isinstance(each, ir.Value) else self("Constant", value=ir.tensor(each))
            for each in operands
        ]
        return self.op(kind, inputs, settings, name=name)

    def branch(self, name: str) -> ir.Graph:
        """The nodes as a branch of an If, which gives the last one's outputs."""
        for index, node in enumerate(self.nodes):  # Left to itself, it would repeat outer names.
            node.name = node.outputs[0].name = f"{name}.{index}"
        return ir.Graph([], self.nodes[-1].outputs, nodes=self.nodes, name=name)
