"""Judge an exported folder against its adapters, attached to the base. See docs/onnx.md."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from adapterctl.errors import RefusedError
from adapterctl.exporters.onnx.builder import building
from adapterctl.exporters.onnx.checks.expecting import Expected, expect
from adapterctl.exporters.onnx.checks.rounding import Rounded
from adapterctl.exporters.onnx.checks.running import PAST_THE_WINDOW, Arrays, Runner, read_graphs
from adapterctl.exporters.onnx.editing import QUANTISED
from adapterctl.exporters.onnx.folders import Job
from adapterctl.exporters.onnx.weights.recipes import Array
from adapterctl.runtime.loading import Reference

_TOLERANCE = {"F32": 1e-3, "F16": 2e-2}
_SHARE_OF_LARGEST = {"F32": 2e-5, "F16": 2e-2}  # The tolerance, where outputs are large.
# A made-up cache magnifies rounding tenfold. `_has_another_window` sees what this lets through.
_SHARE_PAST_THE_WINDOW = {"F32": 2e-3, "F16": 0.25}
_TELLING = 0.01  # A wrong window must move logits by this share of their size to show in them.
_STRENGTH_MARGIN = 0.25
_INT8_ARITHMETIC = 0.25  # How far it may move the outputs, as a share of their size.


@dataclass(frozen=True, slots=True)
class Parity:
    difference: float  # The largest, of any output for any text, image or sound.
    strength: float | None  # The share of the adapter's effect that the graph shows.
    distance: float | None  # From the attached adapter, relative to that effect.
    problems: list[str]


def check(folder: Path, job: Job, references: Sequence[Reference], threads: int) -> list[Parity]:
    """One for each of the job's adapters, or for its model; then one for a swappable's base."""
    names: list[str | None] = list(job.names) if job.swappable and job.names else [None]
    if job.swappable and job.names and not job.base.blank:
        names, references = [*names, None], [*references, replace(references[0], attachments=[])]
    graphs = read_graphs(folder)
    first = next(iter(graphs.values()))
    quantised = " ".join(
        p.value for g in graphs.values() for p in g.metadata_props if p.key == QUANTISED
    )
    rounded = None
    if job.bits:
        rounded = Rounded(sorted(set(quantised.split())), job.bits, job.dtype, job.base, job.stored)
    padding = job.stored.config.get("pad_token_id")
    # Each model is gone before the next is loaded, and the last before ONNX Runtime's.
    expected = [expect(reference, first.graph, padding, rounded) for reference in references]
    pads_left = first.producer_name != building.EXPORTER
    with _refusing(folder, list(graphs)):
        runner = Runner(folder, pads_left, threads, exact=True)
        found = [_judge(runner, *each, job.dtype) for each in zip(names, expected, strict=True)]
        if not job.bits:
            return found
        del runner
        runner = Runner(folder, pads_left, threads, exact=False)
        return [_as_shipped(runner, *each) for each in zip(names, expected, found, strict=True)]


@contextmanager
def _refusing(folder: Path, graphs: list[str]) -> Iterator[None]:
    try:
        for name in graphs:
            onnx.checker.check_model(folder / name)
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        problem = f"{type(error).__name__}: {error}"
        raise RefusedError("The graph does not run in ONNX Runtime.", [problem]) from error


def _flat(rows: Sequence[Arrays], like: Sequence[Arrays], names: Sequence[str]) -> Array:
    """The values of as many rows as ``like`` has, in one line, without any padding."""
    kept = (
        np.atleast_1d(row[name])[: len(np.atleast_1d(wanted[name]))]
        for row, wanted in zip(rows, like, strict=False)
        for name in names
    )
    return np.concatenate([values.ravel() for values in kept], dtype=np.float64)


def _judge(runner: Runner, adapter: str | None, expected: Expected, dtype: str) -> Parity:
    runner.activate(adapter)
    cases = list(runner.cases(expected.probe))
    names = list(cases[0][2][0])
    differences = {}
    for case, chosen, outputs in cases:
        rows = [expected.rounded[row] for row in chosen]
        gap = _flat(outputs, rows, names) - _flat(rows, rows, names)
        differences[case] = float(np.abs(gap).max())
    every = (cases[0][2], expected.rounded, expected.rounded_base)
    found, wanted, base = (_flat(rows, expected.base[: len(every[0])], names) for rows in every)
    largest = float(np.abs(wanted).max())
    allowed = dict.fromkeys(differences, max(_TOLERANCE[dtype], _SHARE_OF_LARGEST[dtype] * largest))
    allowed[PAST_THE_WINDOW] = _SHARE_PAST_THE_WINDOW[dtype] * largest
    problems = [
        f"On {case}, its outputs are up to {difference:.3g} from the model's in PyTorch, "
        f"and {allowed[case]:.3g} is allowed."
        for case, difference in differences.items()
        if not difference <= allowed[case]
    ]
    if any(_has_another_window(rows[0], expected) for c, _, rows in cases if c == PAST_THE_WINDOW):
        problems.append(f"On {PAST_THE_WINDOW}, it behaves as if the window had another size.")
    differences.pop(PAST_THE_WINDOW, None)  # It is no text's.
    # However small the effect is beside the tolerance, a graph without it fails here.
    strength, distance = _share(found - base, wanted - base), _size(found - wanted, wanted - base)
    if strength is not None and not abs(strength - 1) <= _STRENGTH_MARGIN:
        problems.append(f"It shows {strength:.0%} of the adapter's effect.")
    return Parity(max(differences.values()), strength, distance, problems)


def _has_another_window(row: Arrays, expected: Expected) -> bool:
    """Whether it goes over halfway to a window that is off by one. Rounding has no such aim."""
    wanted = expected.rounded[-1]["logits"].ravel()
    error, moves = row["logits"].ravel() - wanted, (move.ravel() for move in expected.off_by_one)
    return any((_share(error, m) or 0) > 0.5 for m in moves if (_size(m, wanted) or 0) > _TELLING)


def _as_shipped(runner: Runner, adapter: str | None, expected: Expected, exact: Parity) -> Parity:
    """The figures of a quantised graph: what it keeps of the effect that the float model has."""
    runner.activate(adapter)
    *_, outputs = next(runner.cases(expected.probe))
    every = (outputs, expected.base, expected.attached, expected.rounded_base, expected.rounded)
    lines = [_flat(rows, expected.base[: len(outputs)], list(outputs[0])) for rows in every]
    if expected.generates:  # Much of the noise moves all of a position's logits, and so no token.
        tables = (line.reshape(-1, outputs[0]["logits"].shape[-1]) for line in lines)
        lines = [(table - table.mean(1, keepdims=True)).ravel() for table in tables]
    found, base, attached, rounded_base, wanted = lines
    problems = list(exact.problems)
    if not (moved := _size(found - wanted, wanted) or 0) <= _INT8_ARITHMETIC:
        problems.append(f"Its 8-bit arithmetic moves its outputs by {moved:.0%} of their size.")
    effect = attached - base
    strength, distance = _share(wanted - rounded_base, effect), _size(found - attached, effect)
    return replace(exact, strength=strength, distance=distance, problems=problems)


def _share(change: Array, effect: Array) -> float | None:
    return float(change @ effect / (effect @ effect)) if effect.any() else None


def _size(change: Array, effect: Array) -> float | None:
    return float(np.linalg.norm(change) / np.linalg.norm(effect)) if effect.any() else None
