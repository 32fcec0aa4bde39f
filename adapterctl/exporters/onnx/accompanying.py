"""The files that go with a graph: configs, and the tokenizer or processor."""

from adapterctl.adapters.folders import RARE_TOKENIZER_OR_LICENCE, is_companion
from adapterctl.checkpoints.files import CONFIG
from adapterctl.documents import Json, render
from adapterctl.errors import some
from adapterctl.exporters.onnx import genai
from adapterctl.exporters.onnx.sources import Source
from adapterctl.exporters.onnx.swapping import FOLDER
from adapterctl.merging.companions import Files, output_files
from adapterctl.merging.plan import MergePlan

_NOT_FOR_GENAI = (
    "onnxruntime-genai would ignore Whisper's active adapter, so there is no genai_config.json. "
    "Use ONNX Runtime itself, or export it merged."
)


def gather(
    adapters: dict[str, tuple[MergePlan, Source]], fixed: Json | None, swappable: bool
) -> tuple[Files, list[str]]:
    """The files, and notes. ``fixed`` is the graph's part of genai_config.json.

    Where swappable adapters disagree, the top of the folder speaks for none of them.
    """
    own = {name: _needed(plan.files) for name, (plan, _) in adapters.items()}
    configs = {name: source.config for name, (_, source) in adapters.items()}
    first = next(iter(adapters))
    shared, config = own[first], configs[first]
    if any(found != shared for found in own.values()):
        shared = _needed(output_files(adapters[first][0].base, [], config)[0])
    if any(_labels(found) != _labels(config) for found in configs.values()):
        config = _unlabelled(config)
    apart = {
        name: found | {CONFIG: render(configs[name])}
        for name, found in own.items()
        if (found, _labels(configs[name])) != (shared, _labels(config))
    }
    files = shared | {CONFIG: render(config)}
    notes, is_speech = [], bool(fixed and fixed["model"]["type"] == "whisper")
    if is_speech and swappable:
        notes.append(_NOT_FOR_GENAI)
    elif fixed:
        settings = genai.completed(fixed, config, shared, apart.values(), swappable)
        files[genai.CONFIG] = render(settings)
        files |= {genai.AUDIO: render(genai.audio_steps(config))} if is_speech else {}
    for name, found in apart.items():
        files |= {f"{FOLDER}/{name}/{file}": content for file, content in found.items()}
    places = some(f"{FOLDER}/{name}/" for name in apart)
    note = f"The adapters differ in tokenizer, template or labels. Load those from {places}."
    return files, [*notes, note] if apart else notes


def _needed(files: Files) -> Files:
    """A base's folder may be a training run's, with its data and logs, and exports get shared."""
    return {
        name: content
        for name, content in files.items()
        if is_companion(name) or RARE_TOKENIZER_OR_LICENCE.fullmatch(name)
    }


def _labels(config: Json) -> tuple[object, object]:
    return config.get("id2label"), config.get("problem_type")


def _unlabelled(config: Json) -> Json:
    names = [f"LABEL_{index}" for index in range(len(config.get("id2label") or ()))]
    kept = {k: v for k, v in config.items() if k not in ("id2label", "label2id", "problem_type")}
    return kept | {"id2label": dict(enumerate(names))} if names else kept
