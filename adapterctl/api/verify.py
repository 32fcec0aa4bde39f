"""The ``verify`` verb."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from adapterctl.adapters.folders import is_companion
from adapterctl.api import inputs, references
from adapterctl.api.inquiry import Inquiry
from adapterctl.api.targets import TARGETS
from adapterctl.checkpoints.bitsandbytes import Kind, packed_weights
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.errors import InputError, RefusedError, UsageError, io_errors
from adapterctl.merging.bases import as_trained
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.outputs import loose
from adapterctl.outputs.receipts import RECEIPT, Receipt, audit, read_receipt
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded

if TYPE_CHECKING:
    from adapterctl.runtime.loading import Reference

_LOADED_BY_NAME = (".safetensors", ".bin", ".index.json", "adapter_config.json")


@dataclass(frozen=True, slots=True)
class Verification:
    folder: str
    passed: bool
    files_checked: int  # Against the receipt; 0 for another tool's merge.
    strength: float | None = None  # The share of the adapter's effect that the output shows.
    distance: float | None = None  # From the attached adapter, relative to the adapter's effect.
    floor: float | None = None  # The distance that rounding can explain.
    modules_checked: int = 0
    problems: list[str] = field(default_factory=list)


class VerificationError(RefusedError):
    """The folder is not what it should be. ``result`` has the figures."""

    def __init__(self, result: Verification) -> None:
        super().__init__(f"{result.folder} failed verification.", result.problems)
        self.result = result


def verify(
    folder: Location,
    *,
    quick: bool = False,
    adapters: Location | Sequence[Location] | None = None,
    base: Location | None = None,
    weights: Sequence[float] | None = None,
    initial_adapter: Location | None = None,
    trained_on: Kind | Literal["none"] | None = None,
    block_size: int | None = None,
    double_quant: bool | None = None,
    allow_base_mismatch: bool = False,
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check an output against its receipt, then against its adapters attached to the base.

    With ``adapters``, it judges a merge made by any tool. Raises `VerificationError` on failure.
    """
    path, given = expanded(folder), inputs.as_list(adapters)
    if not given and (weights or initial_adapter):
        raise UsageError("--weights and --initial-adapter go with --adapter.")
    with io_errors(), Workers(threads, progress) as workers, ExitStack() as cleanup:
        if not (path.is_dir() or path.is_file()):
            raise InputError(f"There is no folder {path}.")
        receipt = read_receipt(path) if path.is_dir() else loose.read_receipt(path)
        if receipt is None and path.is_file():
            raise InputError(f"{path} is no folder, and has no {loose.receipt_path(path).name}.")
        if receipt is None and (quick or not given):
            raise InputError(
                f"{path} has no {RECEIPT}, so there are no digests to check.",
                hint="To judge another tool's merge, pass --adapter and --base, without --quick.",
            )
        result = (
            _check_digests(path, receipt, workers) if receipt else Verification(str(path), True, 0)
        )
        if result.passed and not quick and receipt and receipt.target:
            where = path if path.is_dir() else path.parent
            found = Inquiry(
                where, receipt, workers, cleanup, base, given, ignore_fields, trust_remote_code
            )
            findings = TARGETS[receipt.target].check(found)
            result = replace(result, passed=not findings.problems, **asdict(findings))
        elif result.passed and not quick and (given or (receipt and receipt.adapters)):
            output = open_checkpoint(path)
            flags = Quantisation(None, False, trained_on, None, block_size, double_quant)
            if receipt and not (given and base):
                stored, recorded = references.recorded_base(path, receipt, base, workers, cleanup)
                base, flags = stored.folder, flags if trained_on else recorded
            if given:
                ingredients, stored = inputs.open_inputs(
                    given,
                    weights,
                    initial_adapter,
                    base,
                    ignore_fields,
                    workers,
                    allow_base_mismatch,
                )
                flags = _like_output(flags, stored, output)
            else:
                assert receipt is not None
                ingredients = references.recorded_ingredients(path, receipt, workers)
            trained = as_trained(stored, [i.adapter for i in ingredients], flags, trust_remote_code)
            reference = references.reference_for(trained, ingredients, trust_remote_code)
            result = _run(result, reference, output, receipt)
    if not result.passed:
        raise VerificationError(result)
    return result


def _check_digests(folder: Path, receipt: Receipt, workers: Workers) -> Verification:
    if folder.is_dir():
        found = audit(folder, receipt, workers, cached=False)
    else:
        found = loose.audit(folder, receipt)
    strays = [name for name in found.extra if _is_loaded(name, nested=bool(receipt.target))]
    problems = found.faults + [f"{name} was added, and a loader would use it." for name in strays]
    checked = len(receipt.files) + len(receipt.shards)
    return Verification(str(folder), not problems, checked, problems=problems)


def _is_loaded(name: str, nested: bool) -> bool:
    """``nested``: loaders are pointed at its subfolders too, as in an export."""
    parent, _, leaf = name.rpartition("/")
    known = leaf.endswith(_LOADED_BY_NAME) or is_companion(leaf)
    return is_companion(name) or (known and (nested or not parent))


def _like_output(flags: Quantisation, base: Checkpoint, output: Checkpoint) -> Quantisation:
    """With no word on it, a quantised merge of a 16-bit base was trained in its own format."""
    matrix = next(iter(packed_weights(output).values()), None)
    if flags != Quantisation() or matrix is None or packed_weights(base):
        return flags
    return Quantisation.trained_in(matrix.scheme)


def _run(
    checked: Verification, reference: "Reference", output: Checkpoint, receipt: Receipt | None
) -> Verification:
    from adapterctl.runtime.parity import measure

    found = measure(
        reference, output, bool(receipt and receipt.settings.get("rounding") == "unbiased")
    )
    if "adapter_config.json" in output.left_out:
        found.problems.append("It holds adapter_config.json, so loaders attach the adapter again.")
    return replace(
        checked,
        passed=not found.problems,
        strength=found.strength,
        distance=found.distance,
        floor=found.floor,
        modules_checked=found.modules,
        problems=found.problems,
    )
