"""The ``export`` verb, for the targets that take adapters apart from their base."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from adapterctl import privacy
from adapterctl.adapters import provenance
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding
from adapterctl.adapters.provenance import Training
from adapterctl.api import bundling, expectations, inputs, selection, sources
from adapterctl.api.bundling import Bundler, Written
from adapterctl.api.exporting import Draft, exporting
from adapterctl.api.preparing import Obstacles, Preparer
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.checkpoints.tensors import FLOAT_NAMES
from adapterctl.documents import digest_of, render
from adapterctl.errors import RefusedError, UsageError, io_errors, some
from adapterctl.exporters import gguf, peft, tokenizers
from adapterctl.exporters.vllm import bundle, launching, rules
from adapterctl.exporters.vllm.bundle import Lock, Served
from adapterctl.merging.quantised.route import Route
from adapterctl.outputs.receipts import ExportCommand
from adapterctl.parallel import Progress, Workers
from adapterctl.paths import expanded

if TYPE_CHECKING:
    from adapterctl.api.choices import ModelOptions

_STOP = "Stop on it in each request."


@dataclass(frozen=True, slots=True)
class Exported:
    adapter: str  # As it was given, or its version.
    digest: str
    names: list[str]  # That a bundle serves it under.
    path: str  # Within the output.
    rank: int
    dtype: str


@dataclass(frozen=True, slots=True)
class Export:
    output: str
    target: str
    fingerprint: str
    base_fingerprint: str
    trained_on: str | None
    adapters: list[Exported]
    notes: list[str]


def export_peft(
    adapter: Location,
    output: Location,
    *,
    force: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    **options: "Unpack[ModelOptions]",
) -> Export:
    """Write an adapter as plain LoRA, with its scales folded in and its names repaired."""
    if Path(output).suffix == Path(peft.WEIGHTS).suffix:
        raise UsageError(f"{output} names a file, and PEFT reads a folder. Give a folder's name.")
    with io_errors(), Workers(threads) as workers:
        preparer = Preparer(workers, trust_remote_code, **options)
        with _one("export peft", adapter, output, preparer, peft.obstacles, force) as started:
            draft, binding = started
            source, clean = binding.adapter, peft.clean(binding, peft.base_fields(draft.base))
            texts = dict(source.files)
            if source.model_config:  # A classifier's labels.
                texts[files.CONFIG] = render(source.model_config)
            texts = {name: privacy.settings_file(name, data) for name, data in texts.items()}
            if source.training or preparer.trained_on:
                known = source.training or Training(None, "")
                skips = known.skips and not preparer.trained_on
                training = replace(known, scheme=draft.trained_on, skips=skips)
                texts[provenance.OWN_FILE] = render(training.as_json())
            for name, content in (texts | clean.files()).items():
                draft.stage.put(name, content)
        made = Exported(source.label, source.digest, [], ".", clean.rank, FLOAT_NAMES[clean.dtype])
        return _result(output, draft, [made])


def export_gguf(
    adapter: Location,
    output: Location,
    *,
    ollama_base: str = gguf.DEFAULT_FROM,
    force: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    **options: "Unpack[ModelOptions]",
) -> Export:
    """Write a LoRA file for llama.cpp, and a Modelfile for Ollama.

    An ``output`` that ends in .gguf is that file, with the rest beside it. Any other is a folder.
    """
    as_file = gguf.is_file(given := Path(output).name)
    file, prefix = (given, f"{given}.") if as_file else (gguf.FILE, "")
    modelfile = gguf.modelfile(ollama_base, file)
    gguf.library()
    with io_errors(), Workers(threads) as workers:
        preparer = Preparer(workers, trust_remote_code, **options)
        with _one(
            "export gguf", adapter, output, preparer, gguf.obstacles, force, as_file
        ) as started:
            draft, binding = started
            source = binding.adapter
            tokenizer = tokenizers.difference(draft.base, source)
            if found := gguf.base_obstacles(source, draft.trained_on, tokenizer):
                raise RefusedError(f"Can't export {source.label}.", found)
            rank = gguf.write(draft.stage.path(file), binding, draft.base.config)
            draft.stage.put(prefix + gguf.MODELFILE, modelfile)
            draft.notes += [f"Its Modelfile is {prefix}{gguf.MODELFILE}, beside it."] * as_file
            draft.notes += [f"{tokenizer.about_stops} {_STOP}"] if tokenizer.stops else []
            draft.notes += _about_prompts(source)
            if (template := tokenizer.template) is not None:
                draft.stage.put(name := f"{prefix}chat_template.jinja", template.encode())
                draft.notes.append(
                    f"Its chat template is not the base's. Pass --chat-template-file {name} to "
                    "llama-server. Ollama needs it restated as a TEMPLATE."
                )
        made = Exported(source.label, source.digest, [], file, rank, "float32")
        return _result(output, draft, [made])


@contextmanager
def _one(
    command: ExportCommand,
    reference: Location,
    output: Location,
    preparer: Preparer,
    obstacles: Obstacles,
    force: bool,
    as_file: bool = False,
) -> Iterator[tuple[Draft, Binding]]:
    preparer.admit(adapter := sources.read(reference, preparer.workers, preparer.ignore_fields))
    ingredient = preparer.ingredient(adapter)
    binding = preparer.binding(ingredient, obstacles)
    base, scheme = preparer.checkpoint(adapter), preparer.route(adapter).trained_on
    paths = [*adapter.paths, *(ingredient.initial.paths if ingredient.initial else ())]
    needed = 2 * sum(tensor.nbytes for tensor in adapter.tensors.values())
    folder = expanded(output)
    with exporting(
        command, folder, base, scheme, paths, needed, force, preparer.workers, as_file=as_file
    ) as draft:
        draft.include(ingredient)
        draft.notes += [*adapter.repairs, *binding.repairs]
        yield draft, binding


def _result(output: Location, draft: Draft, adapters: list[Exported]) -> Export:
    receipt = draft.receipt
    return Export(
        output=str(expanded(output)),
        target=str(receipt.target),
        fingerprint=receipt.fingerprint,
        base_fingerprint=str(receipt.base.fingerprint),
        trained_on=str(receipt.trained_on) if receipt.trained_on else None,
        adapters=adapters,
        notes=list(dict.fromkeys(draft.notes)),
    )


def export_vllm(
    adapters: Location | Sequence[Location] | None,
    output: Location,
    *,
    alias: str | None = None,
    tags: Mapping[str, str] | None = None,
    stable_names: bool = False,
    include_base: bool = False,
    with_probes: bool = False,
    max_loras: int | None = None,
    allow_mixed_templates: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: "Unpack[ModelOptions]",
) -> Export:
    """Bundle adapters of one base with a config for ``vllm serve``, a script and a lock file.

    ``alias`` and ``tags`` add versions from the registry. Raises `RefusedError`, having written
    nothing, when vLLM would serve any of them wrongly. ``progress`` counts adapters.
    """
    given, folder = inputs.as_list(adapters), expanded(output)
    if not (given or alias or tags):
        raise UsageError("Give at least one adapter, or choose some with --alias or --tag.")
    if max_loras is not None and max_loras < 1:
        raise UsageError(f"--max-loras must be at least 1, not {max_loras}.")
    with io_errors(), Workers(threads) as workers, bundling.Inline() as inline:
        preparer = Preparer(inline, trust_remote_code, **options)
        versions, notes = selection.matching(alias, tags or {}, preparer.base, workers)
        chosen = selection.candidates(given, versions)
        if preparer.initial_adapter is not None and len(chosen) > 1:
            raise UsageError("--initial-adapter goes with one adapter. Use `export peft` first.")
        first = chosen[0].read(inline, preparer.ignore_fields)
        base, route = preparer.checkpoint(first), preparer.route(first)
        del first
        copied = bundle.base_files(base) if include_base else {}
        sizes = [candidate.nbytes for candidate in chosen]
        needed = sum(sizes) + sum(path.stat().st_size for path in copied.values())
        paths = [path for candidate in chosen for path in candidate.paths]
        with exporting(
            "export vllm", folder, base, route.trained_on, paths, needed, force, workers
        ) as draft:
            bundler = Bundler(preparer, draft.stage, bundle.base_fields(base, include_base))
            written = bundler.write(chosen, workers, progress)
            uniform = bundling.have_one_format(written, allow_mixed_templates)
            served = [_served(item, stable_names, draft) for item in written]
            bundle.check_names([candidate.label for candidate in chosen], served, base)
            bundler.name(written, [entry.folder for entry in served])
            list(workers.map(lambda name: draft.stage.put(name, copied[name]), copied))
            stops = sorted(written[0].tokenizer.stops) if uniform else []
            lock = Lock(
                base=draft.base_record, trained_on=route.trained_on, adapters=served, stops=stops
            )
            draft.stage.put(bundle.LOCK, lock.render())
            launching.Launch(lock, base, include_base, max(sizes), max_loras).write(draft.stage)
            if with_probes:
                staged = draft.stage.folder
                expected = expectations.compute(staged, lock, base, trust_remote_code, workers)
                draft.stage.put(bundle.PROBES, expected.render())
            draft.settings |= {"stable_names": stable_names, "include_base": include_base}
            draft.notes += [*notes, *_about_adapters(written, served, uniform)]
            draft.notes += _about_base(route, bool(include_base or base.repository))
    each = [
        Exported(w.candidate.label, s.digest, s.names, s.folder, s.rank, FLOAT_NAMES[w.dtype])
        for w, s in zip(written, served, strict=True)
    ]
    return _result(output, draft, each)


def _served(item: Written, stable_names: bool, draft: Draft) -> Served:
    draft.include(item.ingredient)
    adapter, bare, file = item.ingredient.adapter, bundle.bare_name(item.candidate.name), None
    if (template := item.tokenizer.template) is not None:
        file = f"{bundle.TEMPLATES}/{digest_of(template)[:12]}.jinja"
        if file not in draft.stage.digests:
            draft.stage.put(file, template.encode())
    name, stable = bundle.served_name(bare, adapter), bare if stable_names else None
    return Served(name, stable, adapter.version, adapter.digest, item.rank, file)


def _about_adapters(written: list[Written], served: list[Served], uniform: bool) -> Iterator[str]:
    """Each note once, with the adapters that it is about."""
    shared = len({entry.chat_template for entry in served}) == 1
    about: dict[str, list[str]] = {}
    for item, entry in zip(written, served, strict=True):
        notes = [*item.notes, *_about_prompts(item.ingredient.adapter)]
        if item.tokenizer.stops:
            outcome = "The server is set to stop there, for the base too." if uniform else _STOP
            notes.append(f"{item.tokenizer.about_stops} {outcome}")
        if entry.chat_template:
            outcome = (
                "The server is set to use it."
                if shared
                else "A server has only one, so apply it in the client and call /v1/completions."
            )
            notes.append(f"The chat template, {entry.chat_template}, is not the base's. {outcome}")
        for note in notes:
            about.setdefault(note, []).append(item.candidate.label)
    yield from (f"{some(labels)}: {note}" for note, labels in about.items())


def _about_prompts(adapter: Adapter) -> Iterator[str]:
    if adapter.plain_prompts:
        yield "It was trained with no chat template. Send it plain text, at /v1/completions."


def _about_base(route: Route, is_portable: bool) -> Iterator[str]:
    if not is_portable:
        yield (
            f"{launching.CONFIG} names the base by its path here. Elsewhere, give the base to "
            f"{launching.SCRIPT} as its first argument, or export with --include-base."
        )
    if route.trained_on:
        yield "The base is served through bitsandbytes. vLLM 0.31 needs vllm-bnb-plugin for that."
    if route.quantises_base and route.trained_on != rules.ON_LOADING:
        yield f"vLLM quantises the scales too, and training did not: it used {route.trained_on}."
