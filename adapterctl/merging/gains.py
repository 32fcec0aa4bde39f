"""DoRA's gains, ``magnitude / |W + scale * up @ down|``, which take a pass of their own."""

from dataclasses import replace

import numpy as np

from adapterctl.merging.kernels.native import kernel
from adapterctl.merging.steps import Step, Term
from adapterctl.merging.tiles import walk


def resolve(step: Step) -> Step:
    """The step with each magnitude turned into a gain."""
    return replace(step, terms=tuple(_resolve(step, term) for term in step.terms))


def _resolve(step: Step, term: Term) -> Term:
    if term.magnitude is None:
        return term
    square = kernel("weights.square", step.source.dtype)
    rows, columns = len(term.up), step.columns
    by_row, by_column = np.empty(rows, np.float32), np.zeros(columns, np.float64)
    with step.source.reader() as reader:
        for tile in walk([replace(term, weight=1.0)], range(rows), columns):
            base, part = tile.read(reader, "base", step.source.dtype), np.zeros(columns, np.float32)
            width = tile.product.shape[1]
            square(base, tile.product, tile.rows, columns, width, by_row[tile.row :], part)
            by_column += part
    norms = np.sqrt(by_row if term.per == "row" else by_column, dtype=np.float64)
    with np.errstate(all="ignore"):  # A zero norm gives NaN, in PEFT too; the merge reports it.
        return replace(term, gain=(term.magnitude / norms).astype(np.float32), magnitude=None)
