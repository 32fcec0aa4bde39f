"""Whether an adapter was trained on a quantised base. PEFT's config does not say; trainers do."""

import re
from dataclasses import dataclass
from pathlib import Path

from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY, Scheme
from adapterctl.documents import Json, read_document, read_object
from adapterctl.errors import InputError, UsageError

OWN_FILE = "adapterctl.json"
"""Holds ``{"trained_on": {"kind": "nf4", "block_size": 64, "double": true}}``, or null there."""

# A line of a model card's list, or of YAML. A commented one does not match.
_SETTING = re.compile(r"^[ \t]*(?:- )?(\w+):[ \t]*[\"']?([^\s#\"']*)", re.MULTILINE)
_UNSLOTH = re.compile(r"(?<!unsloth)-bnb-4bit$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Training:
    scheme: Scheme | None  # None for a base that was not quantised.
    source: str
    skips: bool = False  # It left other modules unquantised than transformers does by default.


def is_evidence(name: str) -> bool:
    return name in (OWN_FILE, "README.md") or name.endswith((".yml", ".yaml"))


def find(folder: Path, model_config: Json, base: str | None) -> Training | None:
    if (folder / OWN_FILE).is_file():
        return _own(folder / OWN_FILE)
    declared = model_config.get(CONFIG_KEY)
    if isinstance(declared, dict) and (found := _from_settings(declared, "config.json")):
        return found
    texts = [*sorted(folder.glob("*.y*ml")), folder / "README.md"]
    for path in (path for path in texts if is_evidence(path.name) and path.is_file()):
        text = read_document(path).decode("utf-8-sig", errors="replace")
        if found := _from_settings(dict(_SETTING.findall(text.replace("\r", "\n"))), path.name):
            return found
    if base and _UNSLOTH.search(base):
        return Training(Scheme(), "its base's name")
    return None


def _own(path: Path) -> Training | None:
    found = read_object(path)
    if "trained_on" not in found:
        return None
    try:
        return Training(Scheme(**found["trained_on"]) if found["trained_on"] else None, OWN_FILE)
    except (TypeError, UsageError) as error:
        raise InputError(f"{path} has an invalid trained_on.", [str(error)]) from error


def _from_settings(settings: Json, source: str) -> Training | None:
    def text(name: str, default: str = "") -> str:
        return str(settings.get(name, default)).lower()

    def flag(name: str, default: bool = False) -> bool:
        return text(name, str(default)) in ("true", "yes")

    axolotl = "adapter" in settings and "base_model" in settings
    if not (axolotl or {"load_in_4bit", "load_in_8bit"} & settings.keys()):
        return None
    skips = text("llm_int8_skip_modules", "none") not in ("none", "null")
    if flag("load_in_8bit"):
        return Training(Scheme("int8"), source, skips)
    if not flag("load_in_4bit"):
        return Training(None, source)
    # Axolotl's defaults are not transformers'.
    kind = text("bnb_4bit_quant_type", "nf4" if axolotl else "fp4")
    double = flag("bnb_4bit_use_double_quant", axolotl)
    return Training(Scheme("fp4" if kind == "fp4" else "nf4", double=double), source, skips)
