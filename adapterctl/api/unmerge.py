"""The ``unmerge`` verb."""

from dataclasses import dataclass
from pathlib import Path

from adapterctl.checkpoints.checkpoint import Location, open_checkpoint
from adapterctl.errors import InputError, io_errors
from adapterctl.exporters import original
from adapterctl.outputs.receipts import RECEIPT, read_merge_receipt
from adapterctl.outputs.staging import staged
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded


@dataclass(frozen=True, slots=True)
class UnmergeResult:
    output: str
    fingerprint: str  # Equal to the base's, or nothing would have been written.
    dequantized: bool  # It is the base's decoded weights, which are what was merged into.
    removed: list[str]  # The adapters' digests.
    undo_bytes: int


def unmerge(
    merged: Location,
    output: Location,
    *,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> UnmergeResult:
    """Write the base of a merged folder to ``output``, bit for bit, from that folder alone."""
    folder = expanded(output)
    with io_errors(), Workers(threads, progress) as workers:
        checkpoint = open_checkpoint(Path(merged))
        receipt = read_merge_receipt(checkpoint.folder)
        if receipt is None:
            raise InputError(
                f"{checkpoint.label} is not a merge made by adapterctl, so it can't be undone.",
                hint=f"Unmerging needs {RECEIPT} and the undo data beside it. "
                "Was that hidden folder left behind in a copy?",
            )
        restorer = original.open_undo(checkpoint, receipt, workers)
        needed = original.space_needed(restorer)
        with staged(folder, checkpoint.paths, needed, force) as stage, workers.stopping():
            original.write(restorer, checkpoint, receipt, stage, workers)
        return UnmergeResult(
            output=str(folder),
            fingerprint=receipt.restores or "",
            dequantized=receipt.restores != receipt.base.fingerprint,
            removed=[adapter.digest for adapter in receipt.adapters],
            undo_bytes=receipt.records_size(checkpoint.folder),
        )
