"""Whether an adapter was trained on a quantised base. PEFT's config does not say; trainers do."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY, Kind, Scheme
from adapterctl.documents import Json, read_document, read_object
from adapterctl.errors import InputError, UsageError, some

OWN_FILE = "adapterctl.json"
"""Holds ``{"trained_on": {"kind": "nf4", "block_size": 64, "double": true}}``, or null there."""

_CARD = "README.md"
# A line of a model card's list, or of YAML. A commented one does not match.
_SETTING = re.compile(r"(?<![^\r\n])[ \t]*(?:- )?(\w+):([^\r\n#]*)")
_PREQUANTISED = re.compile(r"(-unsloth)?-bnb-4bit$", re.IGNORECASE)
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_NULLS = ("none", "null", "~", "")
_DEFAULT_SKIPS = ("none", "null", "[lm_head]")
_LLAMA_FACTORY = {"finetuning_type", "quantization_bit"}


@dataclass(frozen=True, slots=True)
class Training:
    scheme: Scheme | None  # None for a base that was not quantised.
    source: str
    skips: bool = False  # It left other modules unquantised than transformers does by default.
    plain_prompts: bool = False  # Its prompts did not go through a chat template.
    doubt: str | None = None  # Why the records can't be followed. `scheme` then means nothing.

    def __str__(self) -> str:
        return "unknown" if self.doubt else str(self.scheme or "none")

    def require_certain(self, label: str) -> None:
        if self.doubt:
            raise InputError(
                f"Can't tell which weights {label} was trained on.",
                [self.doubt],
                "Say which with --trained-on: nf4, fp4, int8, or none for 16-bit weights.",
            )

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
        skips, plain = (bool(found.get(name)) for name in ("skips_modules", "plain_prompts"))
        return cls(scheme, source, skips, plain)


def is_evidence(name: str) -> bool:
    return name in (OWN_FILE, _CARD) or _is_yaml(name)


def _is_yaml(name: str) -> bool:
    return name.endswith((".yml", ".yaml")) and not name.startswith("._")  # macOS's attributes.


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
    configs = sorted(path for path in folder.iterdir() if _is_yaml(path.name))
    records = [record for path in configs if (record := _read(path))]
    if doubtful := next((record for record in records if record.doubt), None):
        return doubtful
    if len({(record.scheme, record.skips) for record in records}) > 1:
        claims = (f"{r.source} says {r}{' with modules skipped' * r.skips}" for r in records)
        doubt = f"Its trainer configs disagree about quantisation: {some(claims, 10)}."
        return Training(None, "its trainer configs", doubt=doubt)
    return records[0] if records else _read(folder / _CARD)


def _read(path: Path) -> Training | None:
    if not path.is_file():
        return None
    # The settings are ASCII, so a stray byte in the prose around them does no harm.
    text = read_document(path).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        doubt = f"Its {path.name} may record a quantisation, but is not UTF-8. Save it as UTF-8."
        return Training(None, path.name, doubt=doubt)
    return from_settings(dict(_SETTING.findall(text)), path.name)


def from_settings(settings: Json, source: str) -> Training | None:
    values = {name: re.sub(r"[\s\"']", "", str(value)).lower() for name, value in settings.items()}
    flags = {name: _FLAGS[value] for name, value in values.items() if value in _FLAGS}
    # LLaMA-Factory's configs for chat and export have the same fields, but for do_train.
    if flags.get("do_train") and _LLAMA_FACTORY & values.keys():
        return _from_llama_factory(values, flags, source)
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


def _from_llama_factory(values: dict[str, str], flags: dict[str, bool], source: str) -> Training:
    bits, method = values.get("quantization_bit", ""), values.get("quantization_method", "bnb")
    if bits in _NULLS:
        return Training(None, source)
    if method not in ("bnb", "bitsandbytes") or bits not in ("4", "8"):
        doubt = f"Its {source} says {bits[:9]}-bit {method[:20]}, which adapterctl can't redo."
        return Training(None, source, doubt=doubt)
    if bits == "8":
        return Training(Scheme("int8"), source)
    kind: Kind = "fp4" if values.get("quantization_type") == "fp4" else "nf4"
    return Training(Scheme(kind, double=flags.get("double_quantization", True)), source)
