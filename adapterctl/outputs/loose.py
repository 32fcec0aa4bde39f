"""An output that is a file, not a folder. Its companions and its receipt lie beside it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adapterctl.documents import digest_of_file
from adapterctl.errors import InputError, some
from adapterctl.outputs.destinations import check_apart
from adapterctl.outputs.disk import sync
from adapterctl.outputs.receipts import FORMAT, RECEIPT, Audit, Receipt, check_names, read_record
from adapterctl.outputs.staging import Stage, staged


def receipt_path(file: Path) -> Path:
    return file.with_name(f"{file.name}.receipt.json")


def read_receipt(file: Path) -> Receipt | None:
    if not (path := receipt_path(file)).is_file():
        return None
    receipt = read_record(path, Receipt, FORMAT)
    check_names(receipt.files, str(path))
    if file.name not in receipt.files or any(
        Path(name).name != name or not name.startswith(file.name) for name in receipt.files
    ):
        raise InputError(f"{path} is not the receipt of {file.name}: it lists other files.")
    return receipt


def audit(file: Path, receipt: Receipt) -> Audit:
    found = {n: digest_of_file(p) for n in receipt.files if (p := file.with_name(n)).is_file()}
    changed = [name for name, digest in found.items() if digest != receipt.files[name]]
    return Audit([name for name in receipt.files if name not in found], changed, [])


@contextmanager
def staged_file(output: Path, inputs: list[Path], needed: int, force: bool) -> Iterator[Stage]:
    """As `staged`. The name of each file that is put must start with that of ``output``."""
    check_apart(output, inputs)
    _replaced(output, [output.name], force)
    work = output.with_name(f".{output.name}.adapterctl")

    def publish() -> None:
        names = [path.name for path in stage.folder.iterdir() if path.is_file()]
        for name in _replaced(output, names, force).difference(names):
            output.with_name(name).unlink(missing_ok=True)
        (stage.folder / RECEIPT).replace(receipt_path(output))
        for name in sorted(names, reverse=True):  # The file itself last, in one step.
            (stage.folder / name).replace(output.with_name(name))
        shutil.rmtree((stage.folder / RECEIPT).parent)
        sync(output.parent)

    with staged(work, inputs, needed, force) as stage:
        stage.when_synced.append(publish)
        yield stage
    work.rmdir()


def _replaced(output: Path, names: list[str], force: bool) -> set[str]:
    """The files of an earlier output. Refuses to write ``names`` over any others."""
    receipt = read_receipt(output)
    own = set(receipt.files if receipt else ())
    if strangers := [str(p) for n in names if n not in own and (p := output.with_name(n)).exists()]:
        raise InputError(
            f"{some(strangers)} exists, and no receipt of adapterctl lists it.",
            hint="Not even --force replaces it. Choose another output, or remove it yourself.",
        )
    if output.exists() and not force:
        raise InputError(f"{output} exists.", hint="Pass --force to replace it.")
    if receipt and (changed := audit(output, receipt).changed):
        raise InputError(
            f"{some(changed)} has changed since it was written, so it is left alone.",
            hint="Choose another output, or remove it yourself.",
        )
    return own
