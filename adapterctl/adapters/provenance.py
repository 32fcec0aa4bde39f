"""Whether an adapter was trained on a quantised base. PEFT's config does not say; trainers do."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY, Kind, Scheme
from adapterctl.documents import Json, read_document, read_object
from adapterctl.errors import InputError, UsageError

OWN_FILE = "adapterctl.json"
"""Holds ``{"trained_on": {"kind": "nf4", "block_size": 64, "double": true}}``, or null there."""

# A line of a model card's list, or of YAML. A commented one does not match.
_SETTING = re.compile(r"^[ \t]*(?:- )?(\w+):([^\n#]*)", re.MULTILINE)
_PREQUANTISED = re.compile(r"(-unsloth)?-bnb-4bit$", re.IGNORECASE)
_LINES = bytes.maketrans(b"\r", b"\n")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_DEFAULT_SKIPS = ("none", "null", "[lm_head]")


@dataclass(frozen=True, slots=True)
class Training:
    scheme: Scheme | None  # None for a base that was not quantised.
    source: str
    skips: bool = False  # It left other modules unquantised than transformers does by default.
    plain_prompts: bool = False  # Its prompts did not go through a chat template.

    def as_json(self) -> Json:
        """As `OWN_FILE` has it."""
        scheme = {"trained_on": asdict(self.scheme) if self.scheme else None}
        flags = {"skips_modules": self.skips, "plain_prompts": self.plain_prompts}
        return scheme | {name: True for name, is_set in flags.items() if is_set}

    @classmethod
    def from_json(cls, found: Json, source: str) -> "Training | None":
        if "trained_on" not in found:
            return None
        try:
            scheme = None if found["trained_on"] is None else Scheme(**found["trained_on"])
        except (TypeError, UsageError) as error:
            raise InputError(f"{source} has an invalid trained_on.", [str(error)]) from error
        flags = (bool(found.get(name)) for name in ("skips_modules", "plain_prompts"))
        return cls(scheme, source, *flags)


def is_evidence(name: str) -> bool:
    return name in (OWN_FILE, "README.md") or name.endswith((".yml", ".yaml"))


def find(folder: Path, digest: str, model_config: Json, base: str | None) -> Training | None:
    own = read_object(folder / OWN_FILE) if (folder / OWN_FILE).is_file() else {}
    # One that names a digest may have outlived the adapter that it was written for.
    if own.get("digest", digest) == digest and (found := Training.from_json(own, OWN_FILE)):
        return found
    if base and (named := _PREQUANTISED.search(base)):
        # Unsloth's dynamic models leave layers of their own choosing unquantised.
        return Training(Scheme(), "its base's name", skips=bool(named[1]))
    declared = model_config.get(CONFIG_KEY)
    if isinstance(declared, dict) and (found := from_settings(declared, "config.json")):
        return found
    for path in (*sorted(folder.glob("*.y*ml")), folder / "README.md"):
        if is_evidence(path.name) and path.is_file():
            # The settings are ASCII, in whichever encoding the prose around them is.
            text = read_document(path).translate(_LINES, b"\0").decode("ascii", errors="ignore")
            if found := from_settings(dict(_SETTING.findall(text)), path.name):
                return found
    return None


def from_settings(settings: Json, source: str) -> Training | None:
    values = {name: re.sub(r"[\s\"']", "", str(value)).lower() for name, value in settings.items()}
    flags = {name: _FLAGS[value] for name, value in values.items() if value in _FLAGS}
    axolotl = "base_model" in values and values.get("adapter") in ("lora", "qlora")
    if not (axolotl or {"load_in_4bit", "load_in_8bit"} & flags.keys()):
        return None
    skips = values.get("llm_int8_skip_modules", "none") not in _DEFAULT_SKIPS
    if flags.get("load_in_8bit"):
        return Training(Scheme("int8"), source, skips)
    if not flags.get("load_in_4bit", values.get("adapter") == "qlora"):
        return Training(None, source)
    # transformers always writes the type out. Trainers that leave it out default to NF4.
    kind: Kind = "fp4" if values.get("bnb_4bit_quant_type") == "fp4" else "nf4"
    double = flags.get("bnb_4bit_use_double_quant", flags.get("use_bnb_nested_quant", axolotl))
    return Training(Scheme(kind, double=double), source, skips)
