"""The ``verify`` verb."""

import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from adapterctl.adapters import initialisations
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import bind, shared_layout
from adapterctl.adapters.reading import read_adapter
from adapterctl.adapters.records import read_recorded
from adapterctl.api import inputs
from adapterctl.api.unmerge import unmerge
from adapterctl.checkpoints.checkpoint import Checkpoint, Location, open_checkpoint
from adapterctl.checkpoints.fingerprints import fingerprint_of
from adapterctl.errors import InputError, RefusedError, UsageError, some
from adapterctl.merging.plan import Ingredient
from adapterctl.outputs.receipts import RECEIPT, Receipt, audit, read_receipt
from adapterctl.parallel import Progress, Workers

_LOADED_BY_NAME = (".safetensors", ".bin", "adapter_config.json", "chat_template.jinja")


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
    ignore_fields: Collection[str] = (),
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check an output against its receipt, then against its adapters attached to the base.

    With ``adapters``, it judges a merge made by any tool. Raises `VerificationError` on failure.
    """
    path, references = Path(folder).expanduser(), inputs.as_list(adapters)
    if not references and (weights or initial_adapter):
        raise UsageError("--weights and --initial-adapter go with --adapter.")
    with inputs.io_errors(), Workers(threads, progress) as workers, ExitStack() as cleanup:
        if not path.is_dir():
            raise InputError(f"There is no folder {path}.")
        receipt = read_receipt(path)
        if receipt is None and (quick or not references):
            raise InputError(
                f"{path} has no {RECEIPT}, so there are no digests to check.",
                hint="To judge another tool's merge, pass --adapter and --base, without --quick.",
            )
        result = (
            _check_digests(path, receipt, workers) if receipt else Verification(str(path), True, 0)
        )
        if result.passed and not quick and (references or (receipt and receipt.adapters)):
            if receipt and not (references and base):
                checkpoint = _base_of(path, receipt, base, workers, cleanup)
                base = checkpoint.folder
            if references:
                ingredients, checkpoint = inputs.open_inputs(
                    references, weights, initial_adapter, base, ignore_fields, workers
                )
            else:
                assert receipt is not None
                ingredients = _ingredients_of(path, receipt, workers)
            unbiased = bool(receipt and receipt.settings.get("rounding") == "unbiased")
            result = _run(result, checkpoint, ingredients, unbiased, trust_remote_code)
    if not result.passed:
        raise VerificationError(result)
    return result


def _check_digests(folder: Path, receipt: Receipt, workers: Workers) -> Verification:
    found = audit(folder, receipt, workers, cached=False)
    strays = [name for name in found.extra if "/" not in name and name.endswith(_LOADED_BY_NAME)]
    problems = found.faults + [f"{name} was added, and a loader would use it." for name in strays]
    checked = len(receipt.files) + len(receipt.shards)
    return Verification(str(folder), not problems, checked, problems=problems)


def _ingredients_of(folder: Path, receipt: Receipt, workers: Workers) -> list[Ingredient]:
    def find(digest: str) -> Adapter:
        if kept := read_recorded(folder, digest, workers):
            return kept
        if (place := inputs.last_place(digest)) and (
            found := read_adapter(place, workers)
        ).digest == digest:
            return found
        raise InputError(
            f"{folder} was merged with --no-undo, so it does not hold its adapter.",
            hint="Give it with --adapter, or pass --quick.",
        )

    return [
        Ingredient(
            find(record.digest), record.weight, find(record.initial) if record.initial else None
        )
        for record in receipt.adapters
    ]


def _base_of(
    folder: Path, receipt: Receipt, given: Location | None, workers: Workers, cleanup: ExitStack
) -> Checkpoint:
    """The base that the receipt names: where it was last seen, from the undo, or from the Hub."""
    wanted = receipt.base
    if given is None and (place := inputs.last_place(wanted.fingerprint)):
        with suppress(InputError):
            if fingerprint_of(found := open_checkpoint(place), workers) == wanted.fingerprint:
                return found
    if given is None and receipt.settings.get("undo"):
        given = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="adapterctl-")), "base"
        )
        unmerge(folder, given)
    if given is None and not wanted.repository:
        raise InputError(
            f"{folder} has no undo data, and its base has moved.",
            hint="Give it with --base, or pass --quick.",
        )
    found = open_checkpoint(given or f"{wanted.repository}@{wanted.revision}")
    if fingerprint_of(found, workers) != wanted.fingerprint:
        raise RefusedError(f"{found.label} is not the base that {folder} was merged from.")
    return found


def _run(
    checked: Verification,
    base: Checkpoint,
    ingredients: list[Ingredient],
    unbiased: bool,
    trust: bool,
) -> Verification:
    output = open_checkpoint(Path(checked.folder))
    layout = shared_layout(base, [ingredient.adapter for ingredient in ingredients], trust)
    bindings = [bind(ingredient.adapter, layout) for ingredient in ingredients]
    problems = []
    for binding, ingredient in zip(bindings, ingredients, strict=True):
        adapter = ingredient.adapter
        problems += [*adapter.obstacles, *adapter.problems, *binding.problems]
        problems += initialisations.problems(adapter, ingredient.initial)
    if problems:
        labels = some(ingredient.adapter.label for ingredient in ingredients)
        raise InputError(f"Can't attach {labels} to {base.label}.", problems)
    from adapterctl.runtime.attaching import Attachment
    from adapterctl.runtime.parity import measure

    attachments = [
        Attachment(b, i.weight, i.initial) for b, i in zip(bindings, ingredients, strict=True)
    ]
    found = measure(base, attachments, output, unbiased, trust)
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
