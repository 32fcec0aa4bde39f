"""`verify` for exported adapters: read each back, attach it, and compare it with its source."""

import itertools
from collections.abc import Callable

from adapterctl.adapters import settings
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.reading import assemble, read_adapter
from adapterctl.api.inquiry import Findings, Inquiry
from adapterctl.checkpoints.layout import Layout
from adapterctl.errors import InputError
from adapterctl.exporters import gguf
from adapterctl.exporters.vllm import bundle
from adapterctl.merging.contributions import Ingredient


def check_peft(inquiry: Inquiry) -> Findings:
    return _compare(inquiry, lambda n, layout: read_adapter(inquiry.folder, inquiry.workers))


def check_vllm(inquiry: Inquiry) -> Findings:
    lock = bundle.own_lock(inquiry.folder, inquiry.receipt)
    folders = [inquiry.folder / served.folder for served in lock.adapters]
    return _compare(inquiry, lambda n, layout: read_adapter(folders[n], inquiry.workers))


def check_gguf(inquiry: Inquiry) -> Findings:
    def read(number: int, layout: Layout) -> Adapter:
        path = inquiry.folder / next(filter(gguf.is_file, inquiry.receipt.files), gguf.FILE)
        config, tensors = gguf.read(path, layout, inquiry.base[0].config)
        settings.validate(config, str(path))
        return assemble(str(path), config, tensors, {}, inquiry.workers)

    return _compare(inquiry, read)


def _compare(inquiry: Inquiry, read: Callable[[int, Layout], Adapter]) -> Findings:
    """``read`` gives the export of the receipt's adapter with that index."""
    sources = (inquiry.reference([ingredient]) for ingredient in inquiry.ingredients())
    first = next(sources)
    from adapterctl.runtime import loading, twins

    found, problems = [], []
    with loading.running(first):
        models = twins.Twins(first)
        for number, source in enumerate(itertools.chain([first], sources)):
            copy = read(number, source.layout)
            if copy.problems:
                raise InputError(f"{copy.label} is a broken adapter.", copy.problems)
            found.append(likeness := models.compare(source, inquiry.reference([Ingredient(copy)])))
            if not likeness.distance <= likeness.floor:
                label = source.attachments[0].binding.adapter.label
                problems.append(f"{copy.label} does not do what {label} does.")
    worst = max(found, key=lambda likeness: likeness.distance / likeness.floor)
    modules = sum(likeness.modules for likeness in found)
    return Findings(worst.strength, worst.distance, worst.floor, modules, problems)
