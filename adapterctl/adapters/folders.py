"""Find an adapter's files, from whatever the user pointed at."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from adapterctl import hub
from adapterctl.adapters.provenance import is_evidence
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import Location
from adapterctl.errors import InputError, some

CONFIG = "adapter_config.json"
WEIGHTS = (
    *("adapter_model.safetensors", "adapter_model.bin"),  # PEFT
    "adapters.safetensors",  # mlx-lm
    *("adapter.safetensors", "pytorch_adapter.bin"),  # AdapterHub
)
TEMPLATES = ("chat_template.jinja", "chat_template.json")
TEMPLATE_FOLDER = "additional_chat_templates"
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"),
    *("sentencepiece.bpe.model", "spm.model", "tekken.json"),
)
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_COMPANIONS = (
    *(*TEMPLATES, *VOCABULARIES, *TOKENIZER_SETTINGS, "merges.txt", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    "generation_config.json",
)


@dataclass(frozen=True, slots=True)
class Found:
    config: Path
    weights: Path
    companions: dict[str, Path]  # What was saved with it that a merged model should use.


def is_companion(name: str) -> bool:
    return name in _COMPANIONS or name.startswith(f"{TEMPLATE_FOLDER}/")


def locate(reference: Location) -> Found:
    label = os.fspath(reference)
    path = _download(label) if label.startswith(hub.SCHEME) else Path(label).expanduser()
    if not path.exists():
        on_hub = re.fullmatch(r"[\w-]+/[\w.-]+", label)
        hint = f"For a repository on the Hub, write {hub.SCHEME}{label}." if on_hub else ""
        raise InputError(f"There is no adapter at {label}.", hint=hint)
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).is_file():
        raise _no_config(folder, label)
    weights = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
    if path.is_file() and path.name != CONFIG:
        weights = path
    if weights is None:
        raise InputError(f"{label} has {CONFIG} but no {WEIGHTS[0]} or {WEIGHTS[1]}.")
    names = [
        *_COMPANIONS,
        *(f"{TEMPLATE_FOLDER}/{p.name}" for p in folder.glob(f"{TEMPLATE_FOLDER}/*")),
    ]
    companions = {name: folder / name for name in sorted(names) if (folder / name).is_file()}
    return Found(folder / CONFIG, weights, companions)


def _no_config(folder: Path, label: str) -> InputError:
    inside = [p.parent for depth in ("*", "*/*") for p in folder.glob(f"{depth}/{CONFIG}")]
    if inside:
        # By length first, so that checkpoint-1000 comes after checkpoint-500.
        names = sorted((str(p.relative_to(folder)) for p in inside), key=lambda n: (len(n), n))
        return InputError(
            f"{label} is not an adapter, but it holds {some(names, 20)}.",
            hint=f"Name one of them, such as {folder / names[-1]}.",
        )
    if (folder / files.CONFIG).is_file():
        return InputError(f"{label} is a whole model, not an adapter: it has no {CONFIG}.")
    return InputError(f"{folder} has no {CONFIG}, which says how to scale the adapter's tensors.")


def _download(label: str) -> Path:
    repository = hub.parse(label)
    if repository is None:
        raise InputError(f"{label} is not of the form {hub.SCHEME}org/name or org/name@revision.")

    def choose(names: list[str], fetch: Callable[[str], Path]) -> list[str]:
        if CONFIG not in names:
            raise InputError(f"{label} is not an adapter: it has no {CONFIG}.")
        weights = [name for name in WEIGHTS if name in names][:1]
        return [
            CONFIG,
            files.CONFIG,
            *weights,
            *filter(is_companion, names),
            *filter(is_evidence, names),
        ]

    return hub.download(repository, choose)[0]
