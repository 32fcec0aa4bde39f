"""Whether an output may be written where the user asked, decided before any work."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from adapterctl.errors import InputError, size, some
from adapterctl.outputs.receipts import audit, read_receipt
from adapterctl.parallel import Workers


def check_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is, holds or lies inside an input, through whatever links."""
    target = _lineage(output)
    for path in inputs:
        source = _lineage(path)
        if source[0] == target[0]:
            relation = "is"
        elif source[0] in target:
            relation = "lies inside"
        elif target[0] in source:
            relation = "holds"
        else:
            continue
        raise InputError(
            f"The output {output} {relation} the input {path}.",
            hint="Inputs are never written to, even with --force. Choose another output.",
        )


def _lineage(path: Path) -> list[object]:
    """A path and its parents, by inode where they exist: a file can have several spellings."""
    real = Path(os.path.realpath(path))
    stats = {step: step.stat() if step.exists() else None for step in (real, *real.parents)}
    # Some of Windows' network drives give every file the inode 0.
    return [(s.st_dev, s.st_ino) if s and s.st_ino else step for step, s in stats.items()]


def check_movable(output: Path) -> None:
    """Refuse a folder that another can't be renamed over, or not without stranding the user."""
    if os.path.ismount(os.path.realpath(output)):
        raise InputError(f"{output} is a mount point. Choose a folder inside it.")
    if output.exists() and _lineage(output)[0] in _lineage(Path()):
        raise InputError(
            f"The output {output} is or holds the current folder, which would be replaced.",
            hint="Run this from outside it, or choose a folder inside it.",
        )


def check_replaceable(output: Path, force: bool) -> None:
    """Refuse to replace anything that could not be made again from its receipt's inputs."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    receipt = read_receipt(output) if output.is_dir() else None
    if receipt is None:
        raise InputError(
            f"{output} exists and is not an output of adapterctl.",
            hint="Not even --force replaces it. Choose another output, or remove it yourself.",
        )
    if not force:
        raise InputError(f"{output} exists.", hint="Pass --force to replace it.")
    with Workers() as workers:
        found = audit(output, receipt, workers, cached=True)
    faults = {"Added": found.extra, "Changed": found.changed}
    if problems := [f"{fault}: {some(names)}." for fault, names in faults.items() if names]:
        raise InputError(
            f"{output} holds more than its receipt lists, so --force leaves it alone.",
            problems,
            "Choose another output, or remove it yourself.",
        )


def check_space(output: Path, needed: int) -> None:
    real = Path(os.path.realpath(output))
    free = shutil.disk_usage(next(parent for parent in real.parents if parent.exists())).free
    if needed > free:
        raise InputError(f"{output} needs {size(needed)}, and its disk has {size(free)} free.")
