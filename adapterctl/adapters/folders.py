"""Find an adapter's files, from whatever the user pointed at."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from adapterctl import hub
from adapterctl.adapters.provenance import is_evidence
from adapterctl.checkpoints import files
from adapterctl.checkpoints.checkpoint import PICKLED, Location
from adapterctl.errors import InputError, some
from adapterctl.paths import expanded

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
    *("head_config.json", "model_head.safetensors", "pytorch_model_head.bin"),  # AdapterHub
)
RARE_TOKENIZER_OR_LICENCE = re.compile(
    r"[^/]*\.(model|spm|tiktoken|bpe)|bpe\.codes|tokenization\w*\.py"
    r"|(?i:licen[cs]e|notice|copying|use_policy)([._-][\w.-]*)?"
)
CARD = "README.md"
_DESCRIPTIONS = (files.CONFIG, CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")


@dataclass(frozen=True, slots=True)
class Found:
    """The files that are worth keeping. Optimiser state and training arguments are not."""

    files: dict[str, Path]  # By the names that they have in an adapter's folder.
    folder: Path | None = None  # None for files that lie in the registry's store.

    @property
    def weights(self) -> str:
        return next(name for name in WEIGHTS if name in self.files)

    @property
    def companions(self) -> dict[str, Path]:
        """What was saved with it that a merged model should use."""
        return {name: path for name, path in sorted(self.files.items()) if is_companion(name)}


def is_companion(name: str) -> bool:
    return name in _COMPANIONS or name.startswith(f"{TEMPLATE_FOLDER}/")


def is_kept(name: str) -> bool:
    return name in (CONFIG, *WEIGHTS, *_DESCRIPTIONS) or is_companion(name)


def locate(reference: Location) -> Found:
    label = os.fspath(reference)
    path = expanded(label)
    if label.startswith(hub.SCHEME):
        path = download(parse_repository(label))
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
    templates = (f"{TEMPLATE_FOLDER}/{p.name}" for p in folder.glob(f"{TEMPLATE_FOLDER}/*"))
    names = (CONFIG, *_DESCRIPTIONS, *_COMPANIONS, *templates)
    kept = {name: folder / name for name in names if (folder / name).is_file()}
    usual = WEIGHTS[1] if weights.suffix in PICKLED else WEIGHTS[0]
    return Found(kept | {weights.name if weights.name in WEIGHTS else usual: weights}, folder)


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


def parse_repository(label: str) -> hub.Repository:
    if repository := hub.parse(label):
        return repository
    raise InputError(f"{label} is not of the form {hub.SCHEME}org/name or org/name@revision.")


def download(repository: hub.Repository, subfolder: str = "") -> Path:
    """An adapter's folder from the Hub, with each file checked against its hash."""
    prefix = f"{subfolder}/" if subfolder else ""

    def choose(everything: list[str], fetch: Callable[[str], Path]) -> list[str]:
        names = [name.removeprefix(prefix) for name in everything if name.startswith(prefix)]
        if CONFIG not in names:
            inside = [n.removesuffix(f"/{CONFIG}") for n in everything if n.endswith(f"/{CONFIG}")]
            hint = f"`adapterctl pull --subfolder` takes one of {some(inside, 20)}."
            raise InputError(
                f"{repository} is not an adapter: it has no {prefix}{CONFIG}.",
                hint=hint if inside else "",
            )
        others = [name for name in WEIGHTS if name in names][1:]  # Copies of the weights.
        return [prefix + n for n in names if (is_kept(n) or is_evidence(n)) and n not in others]

    return hub.download(repository, choose, checked=True)[0] / subfolder
